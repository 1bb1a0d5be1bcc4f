"""What each of two processes checks, when test_train_processes.py starts them with torchrun."""

import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from model.small_model import random_episode, small_config, small_model
from small_run import Killed, killed_after, settings, weights
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from lasar.model import NO_ACTION, LossConfig
from lasar.training.loop import Trainer
from lasar.training.optimizer import whole
from lasar.training.processes import Processes
from lasar.training.run import train

# Rank 0 gets three times the frames, and more tokens than one pass takes.
LENGTHS = (9, 6, 3, 2)
LOOKUP = {"recall": "lookup", "recall_grid": (4, 4), "action_token": False}
CASES = {  # changes to the model, and how many episodes keep their questions and their decisions
    "questions everywhere": ({}, 4, 4),
    "no question in rank 1": ({"lora_rank": 2}, 2, 4),
    "nothing to learn in rank 1": (LOOKUP, 2, 2),
    "no question at all": ({"blind": True}, 0, 4),
    "parts switched off": ({"uses_geometry": False, "uses_map": False, "loss": LossConfig(0, episodic_weight=0)}, 4, 4),
}


def prepared(case, **options):
    changes, asked, decided = CASES[case]
    model = small_model(small_config(tokens_per_pass=150, **changes))
    model.reasoner.enable_gradient_checkpointing()
    model.memory.atlas.set_codes(model.memory.atlas.codes)
    episodes = [random_episode(model, steps, seed) for seed, steps in enumerate(LENGTHS)]
    episodes[asked:] = [replace(episode, questions=()) for episode in episodes[asked:]]
    for episode in episodes[decided:]:
        episode.targets.fill_(NO_ACTION)
    return Trainer(model, steps=9, learning_rate=1e-3, optimizer="adamw", **options), episodes


def one_update(case, share=slice(None), **options):
    """Of two passes, the second of which meets the first in ST-CRL's queue."""
    trainer, episodes = prepared(case, **options)
    values = trainer.step(episodes[share], episodes[share], generator=torch.Generator().manual_seed(0))
    named = trainer.model.named_parameters()
    gradients = {name: whole(value.grad) for name, value in named if value.grad is not None}
    return trainer, (values, trainer.optimizer.gradient_norm, gradients, trainer.objective.state_dict())


def main(folder):
    alone = {case: one_update(case)[1] for case in CASES}
    assert alone["no question in rank 1"][0]["crl_loss"] > 0
    processes = Processes("cpu")
    assert processes.count == 2
    own = slice(2 * processes.rank, 2 * processes.rank + 2)

    for spread in (processes.replicate, processes.shard):
        for case in CASES:
            trainer, together = one_update(case, own, spread=spread)
            assert_close(together, alone[case], rtol=1e-4, atol=1e-5)
            sharded = {isinstance(parameter, DTensor) for parameter in trainer.optimizer.parameters}
            assert sharded == {spread == processes.shard}

        # A NaN in one process stops the update in both, and they carry on in step, restarting the same codes.
        trainer, episodes = prepared("questions everywhere", spread=spread)
        before = [whole(parameter).clone() for parameter in trainer.optimizer.parameters]
        spoiled = random_episode(trainer.model, 3)
        spoiled.features.semantic[0] = torch.nan
        assert trainer.step([spoiled] if processes.rank else episodes[own], episodes[own]) == {}
        assert_close([whole(parameter) for parameter in trainer.optimizer.parameters], before, rtol=0, atol=0)
        atlas = trainer.model.memory.atlas
        atlas.idle.fill_(10**9)
        codes = whole(atlas.codes).clone()
        assert trainer.step(episodes[own], generator=torch.Generator().manual_seed(0))
        assert ((whole(atlas.codes) - codes).abs().amax(1) > 0.1).all()
        state = {name: whole(value).detach() for name, value in trainer.state().items()}
        dist.all_gather_object(states := [None, None], state)
        assert_close(*states, rtol=0, atol=0)

    store, config = folder / "store", settings("fsdp=true", "model.dtype=bfloat16", start=folder / "start")
    expected = train([store], folder / "fsdp", config, processes)
    with patch.object(Trainer, "step", killed_after(3, Trainer.step)), pytest.raises(Killed):
        train([store], folder / "fsdp-cut", config, processes)
    assert_close(weights(train([store], folder / "fsdp-cut", config, processes)), weights(expected), rtol=0, atol=0)

    # A signal to one process stops both. The test resumes this run in one process.
    step = Trainer.step

    def signalled(trainer, *batches, **options):
        if processes.rank == 1 and trainer.optimizer.taken == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, *batches, **options)

    with patch.object(Trainer, "step", signalled), pytest.raises(KeyboardInterrupt):
        train([store], folder / "stopped", settings("fsdp=true", start=folder / "started"), processes)
    with pytest.raises(FileExistsError, match="other work"):
        train([store], folder / "fsdp", settings(), processes)
    processes.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
