"""`lasar doctor`: what is installed, and whether the kernels give the reference's results. It needs only torch."""

import platform
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec

import torch
from torch import Tensor

import lasar_kernels as kernels
from lasar import __version__
from lasar_kernels.nn.linear import project

_AGENT = "pip install 'lasar-kernels[agent]'"
# By module: what it is for, and how to get it.
OPTIONAL_PARTS = {
    "triton": ("the GPU kernels", "pip install triton"),
    "transformers": ("the agent", _AGENT),
    "accelerate": ("training", _AGENT),
    "peft": ("LoRA", _AGENT),
    "numba": ("generated houses", _AGENT),
    "trimesh": ("exporting houses", _AGENT),
    "av": ("videos", _AGENT),
    "pyarrow": ("Parquet files", _AGENT),
    "bitsandbytes": ("int8 and NF4 weights", "pip install 'lasar-kernels[quant]'"),
    "flash_attn": ("attention on recent GPUs, in place of SDPA", "pip install flash-attn --no-build-isolation"),
    "vggt": ("the paper preset", "pip install --no-deps git+https://github.com/facebookresearch/vggt"),
    "habitat_sim": ("scanned scenes", "see github.com/facebookresearch/habitat-sim"),
}
# Built apart from pip's resolver, so they can be present and not load. A broken flash-attn is passed over in silence.
_BUILT_APART = ("flash_attn", "habitat_sim")
# Of the error's norm, relative to the true result's.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}
WIDTH = 64

# Each takes rows [96,WIDTH] and a table [40,WIDTH].
CHECKS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "episodic_pool": lambda x, table: kernels.episodic_pool(x.view(2, 6, 8, WIDTH), table[:8] / 8)[0],
    "atlas_attention": lambda x, table: kernels.atlas_attention(x, table, table.flip(0), heads=4),
    "read and lookup": lambda x, table: (
        (read := kernels.atlas_attention(x, table, table, return_nearest=True))[0] + table[read[1]]
    ),
    "nearest_code": lambda x, table: table[kernels.nearest_code(x, table)],
    "vq_loss": lambda x, table: (loss := kernels.vq_loss(x, table)).codebook + loss.commitment - loss.entropy,
    "hard_negative_info_nce": lambda x, table: kernels.hard_negative_info_nce(
        x, table, _cycle(table, len(x)), _cycle(table, len(x), 7), reduction="none"
    ),
    "grouped_info_nce": lambda x, table: kernels.grouped_info_nce(x, _cycle(table, len(x)), reduction="none"),
    "info_nce": lambda x, table: kernels.info_nce(x[: len(table)], table, reduction="none"),
    "a step's projections": lambda x, table: project(table[:2].detach(), x[:WIDTH].detach(), table[2].detach()),
}


def examine() -> bool:
    """Print the report. Returns whether every kernel agreed with the reference."""
    print(f"{'python':<15}{platform.python_version()} on {platform.platform()}")
    print(f"{'torch':<15}{torch.__version__}")
    print(f"{'lasar-kernels':<15}{__version__}")
    for module in OPTIONAL_PARTS:
        print(f"{module:<15}{_state_of(module)}")

    failures = 0
    for device in [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]:
        try:
            print(f"\n{describe(device)}")
        except ImportError as error:  # as when a wheel was built against a newer system's libraries
            print(f"\n{device}: FAILED to load its back end ({error})")
            failures += 1
            continue
        if _backend(device) == "reference":
            print("  no kernels to check")
            continue
        for name, check in CHECKS.items():
            verdicts = list(_verdicts(check, device))
            failures += sum(not passed for passed, _ in verdicts)
            print(f"  {name:<24}" + "   ".join(text for _, text in verdicts), flush=True)
    print(f"\nChecks that FAILED: {failures}." if failures else "\nNo check failed.")
    return not failures


def describe(device: torch.device) -> str:
    """A device and the back end that serves it, in one line."""
    backend = _backend(device)
    threads = torch.get_num_threads()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{threads} thread{'s' * (threads > 1)}"
    if backend != "native":
        return f"{device} ({hardware}), {backend} back end"
    from lasar_kernels.extension import instruction_set

    return f"{device} ({hardware}), native back end with {instruction_set()}"


def _state_of(module: str) -> str:
    if find_spec(module) is None:
        return "not installed (for {}; {})".format(*OPTIONAL_PARTS[module])
    version = _version(module) or "installed"
    if module in _BUILT_APART:
        try:
            import_module(module)
        except Exception as error:
            return f"{version}, but it does not load ({type(error).__name__}: {error})"
    return version


def _verdicts(check: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> Iterator[tuple[bool, str]]:
    """For each dtype: whether the output and the gradients match the reference's in float64, and the worst error."""
    generator = torch.Generator().manual_seed(0)
    for dtype, tolerance in TOLERANCES.items():
        label = str(dtype).removeprefix("torch.")
        inputs = [torch.randn(rows, WIDTH, generator=generator).to(device, dtype) for rows in (96, 40)]
        with kernels.use_backend("reference"):
            expected = _results(check, [tensor.cpu().double() for tensor in inputs])
        try:
            actual = _results(check, inputs)
        except Exception as error:  # A broken compiler or driver is a finding, and the other checks still matter.
            yield False, f"{label} FAILED ({type(error).__name__}: {error})"
            continue
        errors = [
            (ours - truth).norm() / truth.norm().clamp_min(1e-30) for ours, truth in zip(actual, expected, strict=True)
        ]
        worst = float(torch.stack(errors).max())
        yield worst <= tolerance, f"{label} {'ok' if worst <= tolerance else 'FAILED'} (error {worst:.0e})"


def _results(check: Callable[[Tensor, Tensor], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = check(*leaves)
    gradients = torch.autograd.grad(output.square().sum(), leaves, materialize_grads=True) if output.grad_fn else ()
    return [result.detach().cpu().double() for result in (output, *gradients)]


def _cycle(table: Tensor, *shape: int) -> Tensor:
    """Indices that run through the rows of `table` again and again."""
    return torch.arange(torch.Size(shape).numel(), device=table.device).view(shape) % len(table)


def _backend(device: torch.device) -> str:
    return kernels.backend_for(torch.empty(1, device=device))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
