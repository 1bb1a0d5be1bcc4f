"""The device that a command runs on."""

import torch


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or by default the GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name is not None and name not in present:
        raise ValueError(f"there is no device {name!r} here, only {', '.join(present)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))
