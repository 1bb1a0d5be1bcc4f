"""One process or many: Accelerate finds them, and DDP or FSDP2 spreads the model over them."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from threading import current_thread, main_thread
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import nn

from lasar.devices import choose_device
from lasar.model.ranks import Ranks
from lasar.training.loop import Scored

Result = TypeVar("Result")

PATIENCE = timedelta(hours=2)  # the others wait while the first process checks the episodes or writes 90 GB


class Processes:
    """Those that `accelerate launch` or `torchrun` started, or this one alone."""

    def __init__(self, device: str | None = None) -> None:
        for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            # Accelerate would wrap what it should not, such as the encoders, and on CPUs it quietly runs DDP instead.
            if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
                raise ValueError(f"launch without Accelerate's {plugin} plugin: to shard the model, set fsdp=true")
        chosen = choose_device(device)
        handlers = [
            InitProcessGroupKwargs(timeout=PATIENCE),
            # A term that is switched off leaves its head unused. The buffers that change do so alike everywhere.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
        ]
        self._accelerator = Accelerator(
            cpu=chosen.type == "cpu",
            device_placement=False,
            mixed_precision="no",  # the model autocasts for itself
            dynamo_backend="no",
            kwargs_handlers=handlers,
        )
        self.rank: int = self._accelerator.process_index
        self.count: int = self._accelerator.num_processes
        if self.count > 1 and chosen.index is not None:
            raise ValueError(f"each process takes its own GPU, so the device is 'cuda' and not {device!r}")
        self.device = self._accelerator.device if self.count > 1 and chosen.type == "cuda" else chosen

    def first(self, work: Callable[[], Result]) -> Result:
        """Do `work` in the first process alone. All wait for it, and get its result or its error."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (OSError, ValueError) as error:
                outcome[1] = error
        if self.count > 1:
            dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @contextmanager
    def deferring_stops(self) -> Iterator[Callable[[], bool]]:
        """Hold Ctrl-C and SIGTERM back, though not a second Ctrl-C. All ask together whether any has had one."""
        received: list[int] = []

        def note(number: int, _frame: object) -> None:
            if number == signal.SIGINT and number in received:
                raise KeyboardInterrupt
            received.append(number)

        with ExitStack() as handlers:
            if current_thread() is main_thread():  # no other may set a handler
                for number in (signal.SIGINT, signal.SIGTERM):
                    handlers.callback(signal.signal, number, signal.signal(number, note))
            yield lambda: Ranks(self.device).totals([len(received)])[0] > 0

    def say(self, line: str) -> None:
        self._accelerator.print(line, flush=True)

    def replicate(self, scored: Scored) -> nn.Module:
        """DDP, if there are several processes."""
        with warnings.catch_warnings():  # Accelerate has no word yet for what replaces this option
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self._accelerator.prepare_model(scored) if self.count > 1 else scored

    def shard(self, scored: Scored) -> nn.Module:
        """FSDP2: each layer of the reasoner is a unit, and all else but the encoders is one more."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model, mesh = scored.model, dist.init_device_mesh(self.device.type, (self.count,))
        # Each call of a layer gathers its weights from all the processes, so all must make as many: one.
        model.config = replace(model.config, tokens_per_pass=sys.maxsize)
        # The tokens are cast once, ahead of the layers: torch 2.11 forgets a layer's own cast when it recomputes it.
        precision = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        model.reasoner.lm.base_model.register_forward_pre_hook(
            lambda _, given, named: (given, named | {"inputs_embeds": named["inputs_embeds"].to(model.dtype)}),
            with_kwargs=True,
        )
        for layer in model.reasoner.lm.base_model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=precision)
        fully_shard(scored, mesh=mesh, ignored_params={*model.semantic.parameters(), *model.geometric.parameters()})
        return scored

    def close(self) -> None:
        # This gives gloo's threads time to free their last tensors: one that does so as Python exits aborts it.
        self._accelerator.wait_for_everyone()
        self._accelerator.end_training()
