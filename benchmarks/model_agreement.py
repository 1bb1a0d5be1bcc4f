"""How often a checkpoint in int8 or NF4 acts and answers as it does unquantized, on the same stored episodes."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import transformers

from lasar import Agent
from lasar.devices import choose_device
from lasar.mindcraft.store import Store

Decisions = dict[str, list[object]]


def replay(agent: Agent, store: Store, episodes: int) -> Decisions:
    """What the agent would do and say along the stored routes, so that every precision sees the same history."""
    decisions: Decisions = defaultdict(list)
    for index in range(min(episodes, len(store))):
        record = store.record(index)
        agent.reset(record.instruction)
        for step, (frame, done) in enumerate(zip(store.frames(index), [None, *record.actions[:-1]], strict=True)):
            decisions["actions"].append(agent.step(frame, previous_action=done))
            for query in record.queries:
                if query.step == step:
                    decisions["free answers"].append(agent.ask(query.phrasings[0]))
                    if query.options:
                        decisions["chosen options"].append(agent.ask(query.phrasings[0], query.options))
    return decisions


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_agreement", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="an unquantized checkpoint")
    parser.add_argument("store", type=Path, help="episodes from `lasar data` that it was not trained on")
    parser.add_argument("--episodes", type=int, default=12)
    parser.add_argument("--exported", type=Path, nargs="+", default=[], help="its `lasar export`s, to compare too")
    parser.add_argument("--quantization", nargs="*", choices=("int8", "nf4"), default=["int8", "nf4"])
    parser.add_argument("--device")
    options = parser.parse_args(arguments)

    transformers.logging.disable_progress_bar()
    store, device = Store(options.store), choose_device(options.device)
    exact = replay(Agent.from_pretrained(options.checkpoint, device), store, options.episodes)
    for kind, made in exact.items():  # an agent that always does one thing would agree with itself for nothing
        counts = Counter(made)
        print(
            f"{len(made)} {kind}: {len(counts)} distinct, the commonest {max(counts.values()) / len(made):.1%}",
            flush=True,
        )
    contenders = {name: (options.checkpoint, name) for name in options.quantization}
    contenders |= {str(folder): (folder, None) for folder in options.exported}
    for name, (folder, quantization) in contenders.items():
        quantized = replay(Agent.from_pretrained(folder, device, quantization), store, options.episodes)
        for kind, made in exact.items():
            same = sum(ours == theirs for ours, theirs in zip(quantized[kind], made, strict=True))
            print(f"{name} agrees on {same} of {len(made)} {kind}: {same / len(made):.1%}", flush=True)


if __name__ == "__main__":
    main()
