"""`lasar train`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

SUMMARY = "train an agent on stores of episodes; repeat the command to resume it"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("stores", type=Path, nargs="+", metavar="STORE", help="episodes from `lasar data`")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or that of the run to resume")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--preset", choices=("tiny", "slim", "paper"), help="the model to start from (default: slim)")
    start("--from", type=Path, dest="checkpoint", metavar="CHECKPOINT", help="start from these weights instead")
    add("--config", type=Path, metavar="FILE", help="settings in TOML")
    add(
        "--set",
        type=_setting,
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="settings that override the file's, such as epochs=1 model.reasoner.lora_rank=16",
    )
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def run(options: Namespace) -> int:
    from lasar.folders import require_resumable
    from lasar.training.corpus import Corpus
    from lasar.training.run_folder import RECORD
    from lasar.training.settings import model_config, read_config

    start = str(options.checkpoint.absolute()) if options.checkpoint else options.preset
    chosen = [f"start={start!r}"] if start else []
    config = read_config(options.config, [*options.set, *chosen])
    # `train` checks these too, but only after the seconds that torch takes to load.
    model_config(config, Corpus(options.stores, allow_held_out=config.allow_held_out).embodiment)
    require_resumable(options.out / RECORD, {})

    import transformers

    from lasar.training.processes import Processes
    from lasar.training.run import train

    transformers.logging.set_verbosity_error()  # it warns about SigLIP's text tower, which is never used
    processes = Processes(options.device)
    train(options.stores, options.out, config, processes)
    processes.close()
    return 0


def _setting(text: str) -> str:
    if "=" not in text:
        raise ArgumentTypeError(f"expected KEY=VALUE, got {text!r}; the stores go before --set")
    return text
