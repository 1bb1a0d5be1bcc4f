"""`lasar train`: from stores of episodes to a checkpoint, in a run that can be killed and resumed."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import islice, pairwise
from pathlib import Path
from random import Random
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor

from lasar.mindcraft.store import Record
from lasar.model import Episode, Features, Lasar, save_model
from lasar.training.corpus import Corpus
from lasar.training.feature_cache import FeatureCache, digest
from lasar.training.loop import Trainer, changing_tensors
from lasar.training.processes import Processes
from lasar.training.run_folder import RunFolder
from lasar.training.run_log import RunLog
from lasar.training.samples import Sample
from lasar.training.settings import PRESETS, TrainConfig, model_config
from lasar.training.snapshots import fill, load_snapshot, save_snapshot
from lasar.training.start import build_model, start_digest, teach_tiny, tiny_text
from lasar.training.survey import survey

# These may differ when a run resumes, the first two as long as an update keeps its number of episodes.
ADJUSTABLE = ["batch_size", "accumulation", "fsdp", "gradient_checkpointing", "cache_features", "cache_folder"]
ADJUSTABLE += ["save_every", "keep_every", "log_every", "allow_held_out", "model.tokens_per_pass"]


def train(stores: Sequence[Path], out: Path, config: TrainConfig, processes: Processes | None = None) -> Path:
    """Begin the run in `out`, or resume it. Returns the folder of its checkpoint."""
    run = _Run(Corpus(stores, allow_held_out=config.allow_held_out), out, config, processes or Processes())
    first, folder = run.processes.first, run.folder
    try:
        first(folder.hold)
        if first(folder.checkpoint.exists):
            run.processes.say("This run has already ended.")
        else:
            run.train(run.prepare())
        first(folder.tidy)
    finally:
        folder.release()
    run.processes.say(f"The agent: lasar.Agent.from_pretrained({str(folder.checkpoint)!r})")
    return folder.checkpoint


class _Run:
    trainer: Trainer
    cache: FeatureCache
    frozen_weights: str

    def __init__(self, corpus: Corpus, out: Path, config: TrainConfig, processes: Processes) -> None:
        self.corpus, self.config, self.processes = corpus, config, processes
        self.size = config.batch_size * config.accumulation * processes.count
        if self.size > len(corpus):
            raise ValueError(f"an update takes {self.size} episodes, and there are only {len(corpus)}")
        if config.fsdp and processes.count == 1:
            raise ValueError("fsdp needs several processes: use torchrun or accelerate launch, or set fsdp=false")
        self.steps = config.steps or config.epochs * (len(corpus) // self.size)
        self.shape = model_config(config, corpus.embodiment)

        source = None if config.start in PRESETS else Path(config.start)
        settings = {key: value for key, value in _flat(asdict(config)).items() if key not in ADJUSTABLE}
        # Checkpoints and stores go by their contents, so they may move but not change.
        settings |= {"start": start_digest(source) if source else config.start, "episodes_an_update": self.size}
        self.folder = RunFolder(out, settings | {"episodes": list(corpus.fingerprints.values())})
        self.source = self.folder.start if config.start == "tiny" else source

    def prepare(self) -> int:
        """Build the trainer as the latest snapshot left it, and return how many updates are done."""
        config, folder, processes = self.config, self.folder, self.processes
        snapshot = processes.first(folder.tidy)
        teaches = config.start == "tiny" and not processes.first(folder.start.exists)
        if teaches:
            texts = processes.first(lambda: survey(self.corpus, tiny_text(self.shape)).texts)
            processes.first(folder.begin)
            processes.say("Teaching the encoders of tiny in generated houses")
            processes.first(lambda: teach_tiny(config, self.shape, texts, processes.device, folder.start))
        model = build_model(config, self.shape, processes.device, self.source)
        if config.fsdp and model.reasoner.quantization:
            raise ValueError("a quantized reasoner cannot be sharded: set fsdp=false")
        is_surveyed = teaches or snapshot is not None
        if not is_surveyed and (unknown := processes.first(lambda: survey(self.corpus, model.text).unknown_share)):
            processes.say(f"Warning: the tokenizer does not know {unknown:.1%} of the words of these episodes")
        processes.first(folder.begin)

        frozen = (parameter for parameter in model.parameters() if not parameter.requires_grad)
        self.frozen_weights = processes.first(lambda: digest("frozen", frozen))
        if config.gradient_checkpointing:
            model.reasoner.enable_gradient_checkpointing()
        self.trainer = Trainer(
            model,
            steps=self.steps,
            learning_rate=config.learning_rate,
            optimizer=config.optimizer,
            weight_decay=config.weight_decay,
            spread=processes.shard if config.fsdp else processes.replicate,
        )
        done = load_snapshot(snapshot, self.trainer, self.frozen_weights) if snapshot else 0

        trained = sum(parameter.numel() for parameter in self.trainer.optimizer.parameters)
        spread = f"{processes.count} processes under {'FSDP2' if config.fsdp else 'DDP'}, " * (processes.count > 1)
        processes.say(f"{len(self.corpus):,} episodes of {sum(self.corpus.lengths):,} frames")
        processes.say(f"{trained:,} parameters train, {spread}on {processes.device.type}, in {model.config.dtype}")
        processes.say(f"{self.steps:,} updates of {self.size} episodes" + f", resuming after {done:,}" * (done > 0))
        if config.batch_size * processes.count == 1 and self.shape.loss.episodic_weight:
            processes.say("Warning: the episode loss compares the episodes of a batch, so it is 0 at batch_size=1")
        self._open_cache(model)
        return done

    def train(self, done: int) -> None:
        config, processes = self.config, self.processes
        if self._keeps(done):
            self._export(done)  # in case the job was killed between a snapshot and its checkpoint
        log = RunLog(self.folder.logs if processes.rank == 0 else None, self.trainer.optimizer, done, config.log_every)
        with processes.deferring_stops() as told_to_stop:
            for step, passes in enumerate(self._updates(done), start=done + 1):
                log.add(step, self._update(step, passes))
                stops = told_to_stop() and step < self.steps
                if stops or step % config.save_every == 0 or self._keeps(step):
                    self._save(step)
                log.show(step)  # after saving, since Ctrl-C also ends a `| tee`
                if stops:
                    processes.say(f"Saved after update {step:,}: repeat the command to resume")
                    raise KeyboardInterrupt

    def _update(self, step: int, passes: Sequence[Sequence[Episode]]) -> dict[str, float]:
        """Seeded by its number, so that a snapshot needs no random state. All processes draw the same negatives."""
        seed, processes = self.config.seed, self.processes
        generator = torch.Generator(processes.device).manual_seed(Random(f"contrast {seed} {step}").getrandbits(63))
        torch.manual_seed(Random(f"model {seed} {step} {processes.rank}").getrandbits(63))
        try:
            return self.trainer.step(*passes, generator=generator)
        except FloatingPointError as error:
            if (snapshot := processes.first(self.folder.tidy)) is None:
                raise
            # Resuming would diverge again, so the work so far becomes a checkpoint that another run can start from.
            kept = self._export(int(snapshot.name), from_snapshot=True)
            raise FloatingPointError(f"{error}. Go on with a lower learning_rate and --from {kept}") from None

    def _open_cache(self, model: Lasar) -> None:
        config, say = self.config, self.processes.say
        folder = Path(config.cache_folder or self.folder.features).expanduser()
        self.cache = cache = FeatureCache(model, self.corpus, folder)
        if not config.cache_features:
            cache.writes = False
            return
        missing, room = self.processes.first(lambda: (cache.missing_bytes(), cache.room()))
        cache.writes = missing <= room
        if cache.writes:
            say(f"Features are cached in {folder}, which will grow by {decimal(missing)}")
        else:
            say(f"Features are encoded at each visit: a cache needs {decimal(missing)}, and may take {decimal(room)}")

    def _updates(self, done: int) -> Iterator[list[list[Episode]]]:
        """This process's batches for each update that remains. A thread reads one update ahead."""
        rank, count, batch_size = self.processes.rank, self.processes.count, self.config.batch_size
        # Side by side, the processes' batches are the one that a single process would take.
        starts = range(rank * batch_size, self.size, count * batch_size)
        order = islice(self.corpus.updates(self.size, self.config.seed), done, self.steps + 1)
        with ThreadPoolExecutor(1) as reader:

            def submit(numbers: list[int]) -> list[Iterator[tuple[int, Record, Features | Tensor]]]:
                return [reader.map(self._read, numbers[start : start + batch_size]) for start in starts]

            for step, (batches, _) in enumerate(pairwise(map(submit, order)), start=done + 1):
                yield [[self._draw(step, *read) for read in batch] for batch in batches]

    def _read(self, number: int) -> tuple[int, Record, Features | Tensor]:
        store, index = self.corpus.places[number]
        return number, store.record(index), self.cache.read(number)

    def _draw(self, step: int, number: int, record: Record, seen: Features | Tensor) -> Episode:
        features = seen if isinstance(seen, Features) else self.cache.encode(number, seen)
        sample = Sample.exact(record, features)
        return sample.draw(Random(f"draws {self.config.seed} {step} {number}"), self.config.draws)

    def _keeps(self, step: int) -> bool:
        """Whether a checkpoint is due."""
        return step == self.steps or (0 < self.config.keep_every <= step and step % self.config.keep_every == 0)

    def _save(self, step: int) -> None:
        path, processes = self.folder.snapshot(step), self.processes
        save_snapshot(path, self.trainer, step, self.frozen_weights, writes=processes.rank == 0)
        processes.first(self.folder.tidy)
        if self._keeps(step):
            self._export(step)

    def _export(self, step: int, *, from_snapshot: bool = False) -> Path:
        """Write the checkpoint of the snapshot at `step`. Unless `from_snapshot`, the model is as it was then."""
        path = self.folder.checkpoint if step == self.steps else self.folder.path / f"checkpoint-{step}"

        def write() -> None:
            model = self.trainer.model
            if self.config.fsdp:  # no process holds the whole of it, and no GPU need have room
                model = build_model(self.config, self.shape, torch.device("cpu"), self.source)
            if self.config.fsdp or from_snapshot:
                fill(changing_tensors(model), self.folder.snapshot(step))
            save_model(model, path)

        self.processes.first(lambda: None if path.exists() else write())
        return path


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables under the dotted keys that overrides use."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
