"""What may depend on what. A leak here would raise every training figure and teach the agent nothing."""

from dataclasses import replace

import pytest
import torch
from small_model import COLOURS, LOOKUP, random_episode, random_frames, small_config, small_model
from torch.testing import assert_close

from lasar.model import NO_ACTION, Episode, Features, Question, Stream

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=[{}, LOOKUP | {"action_token": False}], ids=["tokens", "lookup"])
def model(request):
    return small_model(small_config(**request.param))


def asking(episode, *questions):
    return replace(episode, questions=questions)


def differ(first, second):
    return (first - second).abs().max() > 1e-3


def test_a_step_ignores_later_frames_its_own_action_and_other_episodes(model):
    episode = asking(random_episode(model, 12), Question(4, "which room?", "living room"))
    frames, actions = random_frames(12), episode.actions.clone()
    frames[5:], actions[4:] = random_frames(7, seed=9), (actions[4:] + 1) % 4
    other_future = replace(episode, features=model.encode(frames), actions=actions)
    before, after = model([episode]), model([other_future, random_episode(model, 15, seed=3)])

    assert_close(after.action_logits[:5], before.action_logits[:5])
    assert_close(after.cognitive_maps[:5], before.cognitive_maps[:5])
    assert_close(after.answer_logits[:3], before.answer_logits, atol=2e-5, rtol=1e-4)
    assert differ(after.action_logits[5], before.action_logits[5])


def test_the_next_step_sees_the_action_taken_and_not_the_target(model):
    episode = random_episode(model, 6)
    logits = model([episode]).action_logits
    assert differ(model([replace(episode, actions=(episode.actions + 1) % 4)]).action_logits[1], logits[1])
    retargeted = torch.where(episode.targets == NO_ACTION, NO_ACTION, 3 - episode.targets)
    assert_close(model([replace(episode, targets=retargeted)]).action_logits, logits)


def test_map_token_sees_the_question_but_not_the_answer(model):
    questions = [
        Question(3, "which room?", "living room"),
        Question(3, "which room?", "kitchen"),
        Question(3, "what colour?", "living room"),
    ]
    same, other_answer, other_question = model([asking(random_episode(model, 5), *questions)]).activated_maps
    assert_close(other_answer, same)
    assert differ(other_question, same)


def test_cognitive_map_depends_on_frames_alone_and_on_their_order(model):
    episode = random_episode(model, 6)
    maps = model([episode]).cognitive_maps
    video = Episode(episode.features, *torch.full((2, 6), NO_ACTION))
    assert torch.equal(model([video]).cognitive_maps, maps)
    backwards = replace(video, features=model.encode(random_frames(6).flip(0)))
    assert differ(model([backwards]).cognitive_maps[-1], maps[-1])


def test_questions_change_no_action_and_no_other_answer(model):
    episode, last = random_episode(model, 9), Question(8, "which room?", "kitchen")
    alone, among = model([asking(episode, last)]), model([asking(episode, last, *episode.questions)])
    assert_close(among.action_logits, alone.action_logits)
    assert_close(among.answer_logits[:2], alone.answer_logits, atol=2e-5, rtol=1e-4)


def test_privileged_labels_never_reach_the_network(model):
    episode = random_episode(model, 5)
    relabelled = [replace(question, key="kitchen", template="stop", region="red") for question in episode.questions]
    assert torch.equal(model([asking(episode, *relabelled)]).answer_logits, model([episode]).answer_logits)


def test_without_recall_an_answer_owes_nothing_to_the_stored_frames(model):
    stream = Stream(model)
    stream.reset(0, "go to the kitchen")
    for frame in random_frames(6):
        stream.step(frame[None], [1])

    def scores():
        return [stream.score(0, "what colour was the sofa?", COLOURS, recall=recall) for recall in (True, False)]

    before = scores()
    stream._recall.normal_()
    after = scores()
    assert differ(after[0], before[0])
    assert torch.equal(after[1], before[1])


@pytest.mark.parametrize(
    ("switch", "unseen"),
    [({}, ()), ({"uses_geometry": False}, ("geometric",)), ({"blind": True}, ("semantic", "geometric"))],
)
def test_a_switch_hides_just_the_features_that_it_names(switch, unseen):
    model = small_model(small_config(**LOOKUP, **switch))
    episode = random_episode(model, 6)
    before = model([episode])
    for name, part in episode.features._asdict().items():
        after = model([replace(episode, features=episode.features._replace(**{name: torch.randn_like(part)}))])
        assert torch.equal(after.action_logits, before.action_logits) == (name in unseen)
        assert torch.equal(after.answer_logits, before.answer_logits) == (name in unseen)


def test_without_a_map_its_token_is_one_learned_embedding():
    model = small_model(small_config(uses_map=False))
    outputs = model([random_episode(model, 6)])
    assert outputs.atlas_fit is None
    assert_close(model.embed_maps(outputs.cognitive_maps), model.map_projection.bias.expand(6, -1))


def test_float16_features_from_a_cache_serve_a_bfloat16_model():
    model = small_model(small_config(**LOOKUP, dtype="bfloat16"))
    episodes = [random_episode(model, 5, seed) for seed in range(2)]
    cached = [replace(one, features=Features(*(part.half() for part in one.features))) for one in episodes]
    assert_close(model(cached).answer_logits, model(episodes).answer_logits, atol=0.05, rtol=0)


def test_a_long_episode_is_encoded_a_few_frames_at_a_time(model):
    frames, sizes = random_frames(40), []
    with model.semantic.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        features = model.encode_episode(frames.numpy())
    assert sizes == [16, 16, 8]
    assert_close(features, model.encode(frames))


def test_bad_episodes_are_refused_by_name(model):
    episode = random_episode(model, 4)
    with pytest.raises(ValueError, match="4 frames has 3 actions"):
        replace(episode, actions=episode.actions[:3])
    with pytest.raises(ValueError, match="step 4 of 4"):
        asking(episode, Question(4, "which room?", "kitchen"))
    with pytest.raises(ValueError, match="not among the options"):
        Question(0, "which room?", "kitchen", ["red"])
    with pytest.raises(ValueError, match="targets must be NO_ACTION or ids below 4, got 5"):
        model([replace(episode, targets=torch.full((4,), 5))])
    with pytest.raises(ValueError, match="instruction has 13 tokens"):
        model([replace(episode, instruction="go " * 13)])
