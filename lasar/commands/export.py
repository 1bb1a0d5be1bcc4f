"""`lasar export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

SUMMARY = "write a checkpoint for deployment, quantized or with its adapters merged"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--quantization", choices=("int8", "nf4"), help="of the reasoner (default: as it is stored)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def run(options: Namespace) -> int:
    import transformers

    from lasar.devices import choose_device
    from lasar.folders import claim
    from lasar.model import load_config, load_model, save_model

    transformers.logging.disable_progress_bar()
    device = choose_device(options.device)
    load_config(options.checkpoint)  # so that a wrong path leaves no folder behind
    claim(options.out)
    model = load_model(options.checkpoint, device=device, quantization=options.quantization)
    save_model(model, options.out)
    precision = model.reasoner.quantization or model.config.dtype
    print(f"Wrote {options.out}: {precision}, {_megabytes(options.out)} (from {_megabytes(options.checkpoint)})")
    return 0


def _megabytes(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.rglob('*.safetensors')) / 1e6:,.1f} MB"
