"""The training pass against two oracles: a dense mask under Transformers' own attention, and streaming."""

from dataclasses import replace

import pytest
import torch
from small_model import COLOURS, LOOKUP, random_episode, random_frames, small_config, small_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lasar.model import NO_ACTION, Question, Stream, answering

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def dense_pass(model, episode):
    """One episode token by token, written from the description of the layout and sharing none of its code."""
    config, embed = model.config, lambda ids: list(model.reasoner.embed(ids, "cpu"))
    frames = model.memory.stamp(model.fusion(episode.features), torch.arange(len(episode)))
    views, maps = model.projector(frames), model.embed_maps(model.memory(frames[None])[0][0])
    tokens, positions, sees = [], [], []

    def append(run, context, position):
        start = len(tokens)
        for offset, token in enumerate(run):
            tokens.append(token)
            positions.append(position + offset)
            sees.append([*context, *range(start, len(tokens))])
        return list(range(start, len(tokens)))

    instruction = append(embed(model.text.instruction(episode.instruction)), [], 0)
    steps, decisions, answers, position = [], [], {}, len(instruction)
    for t in range(len(episode)):
        context = instruction + [index for step in steps[max(0, t + 1 - config.trunk_steps) :] for index in step]
        action = model.embed_actions(episode.actions[t - 1] if t else torch.tensor(NO_ACTION))
        steps.append(append([action, *views.summary[t]], context, position))
        context, position = context + steps[t], position + len(steps[t])
        if episode.targets[t] != NO_ACTION:
            decisions.append(append([*views.detail[t], maps[t]], context, position)[-1])
        stride = next(2**n for n in range(20) if len(range(0, t + 1, 2**n)) <= config.recall_frames)
        for number, question in enumerate(episode.questions):
            if question.step == t:
                answer = model.text.answer(question.answer)
                text = embed(model.text.question(question.text, question.options))
                run = [*views.recall[0:t:stride].flatten(0, 1), *views.detail[t], *text, maps[t], *embed(answer[:-1])]
                answers[number] = append(run, context, position)[-len(answer) :]

    mask = torch.full((len(tokens), len(tokens)), -torch.inf)
    for query, keys in enumerate(sees):
        mask[query, keys] = 0
    model.reasoner.lm.set_attn_implementation("eager")
    hidden = model.reasoner.lm.base_model(
        inputs_embeds=torch.stack(tokens)[None], attention_mask=mask[None, None], position_ids=torch.tensor([positions])
    ).last_hidden_state[0]
    labelled = [index for number in sorted(answers) for index in answers[number]]
    return model.action_head(hidden[decisions]), model.reasoner.logits(hidden[labelled])


def two_episodes(model):
    """The second is long enough for its trunk to take three rows."""
    return [random_episode(model, 4, seed=1, instruction=None), random_episode(model, 37, seed=0)]


def gradients(model, *logits):
    sum(part.sin().sum() for part in logits).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize(
    ("family", "budget", "checkpointing"),
    [("qwen2", 10_000, False), ("qwen2", 1, False), ("qwen2", 200, True), ("llama", 200, False)],
)
def test_tree_matches_the_dense_mask_in_logits_and_gradients(family, budget, checkpointing):
    config = small_config(reasoner={"model_type": family}, tokens_per_pass=budget)
    model, oracle = small_model(config), small_model(config)
    if checkpointing:
        model.reasoner.enable_gradient_checkpointing()
        model.reasoner.train()
    episodes = two_episodes(model)
    outputs = model(episodes)
    expected = [torch.cat(parts) for parts in zip(*(dense_pass(oracle, one) for one in episodes), strict=True)]
    assert_close([outputs.action_logits, outputs.answer_logits], expected, **CLOSE)
    actual = gradients(model, outputs.action_logits, outputs.answer_logits)
    assert_close(actual, gradients(oracle, *expected), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [{"recall_frames": 3}, {}, LOOKUP | {"action_token": False}, {"uses_geometry": False, "uses_map": False}],
    ids=str,
)
@torch.no_grad()
def test_streaming_gives_the_training_pass(changes):
    model = small_model(small_config(**changes))
    episode, frames = random_episode(model, 19), random_frames(19)
    every_step = [replace(episode.questions[0], step=step, answer=COLOURS[step % 3]) for step in range(19)]
    outputs = model([replace(episode, questions=every_step)])

    stream = Stream(model)
    stream.reset(0, "stop and go to the living room and stop")  # an earlier episode must leave no trace
    for frame in random_frames(7, seed=5):
        stream.step(frame[None], [1])
    stream.reset(0, episode.instruction)
    logits, maps, scores = [], [], []
    for step, frame in enumerate(frames):
        previous = [episode.actions[step - 1]]
        if episode.targets[step] == NO_ACTION:
            stream.observe(frame[None], previous)
        else:
            logits.append(stream.step(frame[None], previous)[0])
        maps.append(stream.cognitive_maps[0].clone())
        scores.append(stream.score(0, every_step[step].text, COLOURS)[step % 3])

    assert_close(torch.stack(logits), outputs.action_logits, **CLOSE)
    assert_close(torch.stack(maps), outputs.cognitive_maps, **CLOSE)
    words = outputs.answer_logits.log_softmax(1).gather(1, outputs.answer_targets[:, None])
    assert_close(scores, [answer.sum() for answer in words.split(outputs.answer_lengths.tolist())], **CLOSE)


@torch.no_grad()
def test_rows_of_a_stream_are_separate_episodes():
    model = small_model()
    frames = torch.stack([random_frames(12, seed) for seed in range(2)], dim=1)
    both, alone = Stream(model, 2), Stream(model)
    both.reset(0, "go to the kitchen")
    for pair in frames[:3]:
        both.step(pair, [1, 2])
    both.reset(1, "stop")
    alone.reset(0, "stop")
    for pair in frames[3:]:
        assert_close(both.step(pair, [1, 3])[1], alone.step(pair[1:], [3])[0], **CLOSE)
    assert_close(both.score(1, "which room?", COLOURS), alone.score(0, "which room?", COLOURS), **CLOSE)


def talkative_model(**changes):
    """Its answers vary with all that it reads, and some run to the limit."""
    model = small_model(small_config(reasoner={"initializer_range": 0.4}, **changes))
    model.reasoner.lm.lm_head.weight.data[model.text.unknown] = 0
    return model


@pytest.mark.parametrize("changes", [{}, LOOKUP], ids=["tokens", "lookup"])
@pytest.mark.parametrize("at_once", [512, 20])
def test_questions_answered_together_and_later_are_answered_as_each_alone(changes, at_once, monkeypatch):
    monkeypatch.setattr(answering, "TOKENS_AT_ONCE", at_once)
    questions = [("which room?", None), ("what colour was the sofa?", COLOURS), ("red?", None), ("go", ["red", "stop"])]
    stream, alone = Stream(talkative_model(**changes), 2), []
    for step, frames in enumerate(random_frames(18).unflatten(0, (9, 2))):  # past the trunk's five steps
        stream.step(frames, [step % 4, 1])
        stream.ask_later(0, questions[:1])
        if step == 1:
            stream.reset(0, "stop")
        for recall in (True, False) if step % 2 == 0 else ():
            stream.ask_later(1, questions, recall=recall)
            alone += [stream.ask(1, *asked, recall=recall) for asked in questions]
    assert stream.answers(1) == alone and len(set(alone)) > 5
    assert stream.answers(1) == [] and len(stream.answers(0)) == 7


@torch.no_grad()
def test_a_free_answer_is_the_training_passes_likeliest_words():
    model = talkative_model()
    episode, stream, questions = random_episode(model, 4), Stream(model), []
    stream.reset(0, episode.instruction)
    for step, frame in enumerate(random_frames(4)):
        stream.step(frame[None], [episode.actions[step - 1]])
        questions += [(step, text) for text in ("which room is this?", "what colour?")]
        stream.ask_later(0, [(text, None) for _, text in questions[-2:]])
    asked = [Question(*question, answer) for question, answer in zip(questions, stream.answers(0), strict=True)]
    outputs = model([replace(episode, questions=asked)])
    likeliest = outputs.answer_logits.argmax(1).split(outputs.answer_lengths.tolist())
    limit = model.config.max_answer_tokens
    for question, words in zip(asked, likeliest, strict=True):
        assert words.tolist()[:limit] == model.text.answer(question.answer)[:limit]
    assert outputs.answer_lengths.max() == limit + 1


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@torch.no_grad()
def test_no_tensor_spans_all_pairs_of_tokens():
    model = small_model(small_config(feature_grid=(14, 14), detail_grid=(14, 14)))
    episode = random_episode(model, 30)
    with LargestTensor() as largest:
        model([episode])
    assert largest.elements < (30 * 197) ** 2 / 5


@torch.no_grad()
def test_memory_grows_no_faster_than_the_episode():
    model, sizes = small_model(), []
    for steps in (50, 500):
        episode = random_episode(model, steps)
        with LargestTensor() as largest:
            model([episode])
        sizes.append(largest.elements)
    assert sizes[1] < 11 * sizes[0]
