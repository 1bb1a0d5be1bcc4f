from itertools import islice
from random import Random

import pytest
import torch

from lasar import Action
from lasar.mindcraft import generate_episode, generate_task, vocabulary_texts
from lasar.model import NO_ACTION, Lasar, tiny
from lasar.training.collection import dagger_samples
from lasar.training.loop import Trainer
from lasar.training.recipe import EMBODIMENT
from lasar.training.samples import Sample, batches
from lasar.training.teaching import CLASS_COUNTS, FRAME_STRIDE, label_pictures, teach_encoders


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Lasar(tiny(vocabulary_texts(), EMBODIMENT))


@pytest.fixture(scope="module")
def episodes():
    return [generate_episode("train", index, EMBODIMENT, questions=16, labels=True) for index in range(4)]


@pytest.fixture
def samples(model, episodes):
    return [Sample.of(episode, model.encode(torch.from_numpy(episode.frames))) for episode in episodes]


def test_a_strip_is_labelled_with_the_objects_in_its_own_columns(episodes):
    episode = episodes[0]
    categories = label_pictures(episode, strips=8).classes[..., : CLASS_COUNTS[0]]
    for frame, strips in zip(episode.labels.category[::FRAME_STRIDE], categories, strict=True):
        for index, shares in enumerate(strips):
            assert set(shares.nonzero()[:, 0].tolist()) == {0, *frame[:, 8 * index : 8 * index + 8].ravel().tolist()}


def test_encoders_learn_and_then_stay_frozen(model, episodes, samples):
    first, *_, last = teach_encoders(model, label_pictures(episodes[0], strips=8), steps=20, batch_size=16)
    assert all(last[name] < 0.7 * first[name] for name in first)

    before = {key: value.clone() for key, value in model.state_dict().items()}
    Trainer(model, steps=1, learning_rate=1e-3).step(next(batches(samples, 2, Random(0))))
    model.encode(torch.from_numpy(episodes[1].frames))
    changed = {key.split(".")[0] for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert changed == dict(model.named_children()).keys() - {"semantic", "geometric"}


def test_draws_include_videos_and_multiple_choice_and_keep_the_labels(samples):
    sample, random = samples[0], Random(0)
    drawn = [sample.draw(random) for _ in range(200)]
    videos = [episode for episode in drawn if episode.instruction is None]
    assert videos
    for video in videos:
        assert (video.actions == NO_ACTION).all() and (video.targets == NO_ACTION).all()
        assert "landmark" not in {question.template for question in video.questions}  # only an instruction tells it
    for episode in (episode for episode in drawn if episode.instruction):
        assert ((episode.targets == sample.advice) | (episode.targets == NO_ACTION)).all()
        assert episode.targets[-1] == Action.STOP

    questions = [question for episode in drawn for question in episode.questions]
    assert {question.options is None for question in questions} == {True, False}
    held_out = {phrasing for query in sample.queries for phrasing in query.held_out_phrasings}
    assert held_out.isdisjoint(question.text for question in questions)


def test_training_lowers_the_losses_and_fills_every_class_of_st_crl(model, samples):
    trainer = Trainer(model, steps=20, learning_rate=5e-3)
    first, *_, last = map(trainer.step, islice(batches(samples, 2, Random(0)), 20))
    assert last["action_loss"] < 0.8 * first["action_loss"] and last["qa_loss"] < 0.8 * first["qa_loss"]
    assert all(last[f"crl_{name}_fill"] > 0 for name in ("positive", "spatial", "semantic", "distractor"))


def test_training_leaves_the_cognitive_map_varied(model, samples):
    trainer = Trainer(model, steps=30, learning_rate=2e-2)  # learned projections make it constant within these steps
    *_, last = map(trainer.step, islice(batches(samples, 2, Random(0)), 30))
    assert last["map_spread"] > 0.01


def test_a_spoiled_episode_never_reaches_the_weights(model, samples):
    trainer, drawn = Trainer(model, steps=5, learning_rate=5e-3), batches(samples, 4, Random(0))
    kept = samples[0].features.semantic.clone()
    samples[0].features.semantic[0] = torch.nan
    assert trainer.step(next(drawn)) == {}
    samples[0].features.semantic.copy_(kept)
    assert trainer.step(next(drawn))
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_dagger_pairs_each_step_with_its_own_frame_and_advice(model, monkeypatch):
    monkeypatch.setattr("lasar.training.collection.STREAM_ROWS", 2)  # so that a row is used twice
    monkeypatch.setattr("lasar.training.collection.MAX_DAGGER_STEPS", 12)
    model.action_head.bias.data[Action.LEFT] = 10
    tasks = [generate_task("train", index, EMBODIMENT) for index in range(3)]
    walked = {sample.instruction: sample for sample in dagger_samples(model, range(3), Random(0))}
    for simulator, task in tasks:
        sample, pose = walked[task.instruction], task.start
        assert not sample.actions.equal(sample.advice)
        for action, advice, seen in zip(sample.actions.tolist(), sample.advice, sample.features.semantic, strict=True):
            assert advice == simulator.advise(pose, task.goal)
            expected = model.encode(torch.from_numpy(simulator.render(pose).rgb)[None]).semantic[0]
            torch.testing.assert_close(seen.float(), expected, rtol=2e-3, atol=1e-4)
            pose = simulator.move(pose, Action(action))
