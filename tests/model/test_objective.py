from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from small_model import COLOURS, random_episode, random_frames, small_config, small_model
from torch.testing import assert_close

from lasar.model import NO_ACTION, Episode, Objective, Question, Stream
from lasar_kernels import grouped_info_nce

THROUGH_THE_REASONER = {"fusion", "memory.time", "memory.pool", "memory.atlas", "projector", "map_projection"}
THROUGH_THE_REASONER |= {"action_embedding", "reasoner"}


def batch(model):
    return [random_episode(model, 6 + seed, seed) for seed in range(3)]


def moved_by(loss, model):
    model.zero_grad()
    loss.backward()
    names = [name.split(".") for name, value in model.named_parameters() if value.grad is not None and value.grad.any()]
    return {".".join(name[: 2 if name[0] == "memory" else 1]) for name in names}


@pytest.mark.parametrize(
    ("term", "parts"),
    [
        ("action", THROUGH_THE_REASONER | {"action_head"}),
        ("qa", THROUGH_THE_REASONER),
        ("crl", THROUGH_THE_REASONER),
        ("semantic", {"memory.atlas"}),
        ("episodic", {"fusion", "episode_head"}),
    ],
)
def test_each_term_moves_its_parameters_and_no_others(term, parts):
    model = small_model().train()
    assert moved_by(Objective(model)(model(batch(model))).terms[term], model) == parts
    assert (model.memory.atlas.codes.grad is not None) == ("memory.atlas" in parts)


def test_the_total_is_the_papers():
    model = small_model()
    outputs = model(batch(model))
    total, terms, _ = Objective(model)(outputs)
    frames, decisions, questions, anchors = 21, 18, 9, 9
    per_step = decisions * terms["action"] + questions * terms["qa"] + 0.1 * anchors * terms["crl"]
    assert_close(total, per_step / frames + 0.2 * terms["semantic"] + 0.1 * terms["episodic"])
    assert_close(terms["semantic"], outputs.atlas_fit.codebook - 0.1 * outputs.atlas_fit.entropy)
    assert all(term.abs() > 1e-3 for term in terms.values())
    assert torch.autograd.grad(outputs.atlas_fit.entropy, model.memory.atlas.codes)[0].any()


def test_st_crl_contrasts_what_the_labels_say():
    labels = [
        ("sofa", "red", "colour", "a"),  # 0 and 1 are each other's positive; no other question has one
        ("sofa", "red", "colour", "b"),
        ("sofa", "blue", "colour", "c"),  # a spatial negative of both
        ("bed", "blue", "colour", "a"),  # a semantic negative of 0, and no distractor for 1, whose template it has
        ("room", "kitchen", "room", "c"),  # a distractor for both
        ("bed", "red", "colour", "a"),  # nothing to either
    ]
    questions = [
        Question(step, "what colour?", answer, key=key, template=template, region=region)
        for step, (key, answer, template, region) in enumerate(labels)
    ]
    model = small_model()
    outputs = model([replace(random_episode(model, 6), questions=questions)])
    _, terms, figures = Objective(model)(outputs)

    maps = F.normalize(outputs.activated_maps)
    logits = maps @ maps.T / 0.07
    first, second = logits[0, [1, 2, 3, 4]], logits[1, [0, 2, 4]]
    assert_close(terms["crl"], -(first.log_softmax(0)[0] + second.log_softmax(0)[0]) / 2)
    assert figures["crl_positive_fill"] == pytest.approx(2 / 6)


def test_answers_weigh_alike_and_frames_group_by_episode():
    model = small_model()
    outputs = model(batch(model))
    terms = Objective(model)(outputs).terms

    token_losses = F.cross_entropy(outputs.answer_logits, outputs.answer_targets, reduction="none")
    answers = token_losses.split(outputs.answer_lengths.tolist())
    assert len({len(answer) for answer in answers}) > 1
    assert_close(terms["qa"], torch.stack([answer.mean() for answer in answers]).mean())
    episodes = torch.tensor([0] * 6 + [1] * 7 + [2] * 8)
    assert_close(terms["episodic"], grouped_info_nce(outputs.frame_embeddings, episodes, temperature=0.07))


def test_the_queue_supplies_what_one_batch_lacks_and_survives_a_restart():
    model = small_model().train()
    objective = Objective(model)
    red, blue = (random_episode(model, 4, seed) for seed in range(2))
    red, blue = (replace(episode, questions=episode.questions[:1]) for episode in (red, blue))
    assert objective(model([red])).figures["crl_positive_fill"] == 0
    assert objective(model([blue])).figures["crl_spatial_fill"] == 1 / 8

    resumed = Objective(model)
    resumed.load_state_dict(objective.state_dict())
    _, terms, figures = resumed(model([red]))
    assert (figures["crl_positive_fill"], figures["crl_spatial_fill"], figures["crl_semantic_fill"]) == (1, 1 / 8, 0)
    assert terms["crl"] > 0
    resumed.eval()(model([red]))
    assert resumed.queued == 3


def test_perplexity_shows_a_collapse_that_soft_usage_hides():
    model = small_model()
    model.memory.atlas.set_codes(torch.zeros(8, model.width))
    outputs = model(batch(model))
    assert_close(outputs.atlas_fit.entropy.exp(), torch.tensor(8.0))
    assert Objective(model)(outputs).figures["atlas_perplexity"] == 1


def test_spread_shows_a_constant_map_that_perplexity_hides():
    model = small_model(small_config(map_projections=True))
    before = Objective(model)(model(batch(model))).figures
    model.memory.atlas.projections.output_bias.data += 1e4
    after = Objective(model)(model(batch(model))).figures
    assert after["atlas_perplexity"] == before["atlas_perplexity"]
    assert after["map_spread"] < 0.002 < 0.01 < before["map_spread"]


def test_a_lone_video_without_questions_still_gives_every_parameter_a_gradient():
    model = small_model().train()
    video = Episode(model.encode(random_frames(1)), *torch.full((2, 1), NO_ACTION))
    Objective(model)(model([video])).total.backward()
    assert all(value.grad.isfinite().all() for value in model.parameters() if value.requires_grad)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_learned_in_one_pass_is_recalled_when_streaming(dtype):
    model = small_model(small_config(dtype=dtype)).train()
    objective, optimizer = Objective(model), torch.optim.Adam(model.parameters(), 3e-3)
    episodes = [random_episode(model, 4, seed) for seed in range(2)]
    for _ in range(60):
        optimizer.zero_grad()
        objective(model(episodes)).total.backward()
        optimizer.step()

    stream = Stream(model)
    for seed, episode in enumerate(episodes):
        stream.reset(0, episode.instruction)
        for step, frame in enumerate(random_frames(4, seed)):
            action = stream.step(frame[None], [episode.actions[step - 1]]).argmax()
            assert episode.targets[step] in (action, NO_ACTION)
            for question in episode.questions:
                if question.step == step:
                    assert stream.ask(0, question.text, question.options) == question.answer
        assert stream.ask(0, "what colour was the sofa?", COLOURS) == COLOURS[seed]
