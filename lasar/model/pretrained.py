"""Reading other people's models safely."""

import logging
from typing import Any

# On import, bitsandbytes warns that it lacks a CPU kernel for repacked NF4 weights. The reasoner never repacks them.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def read_pretrained(model_class: Any, name: str, **options: Any) -> Any:
    """`from_pretrained` with no pickles, no remote code, and no missing weight quietly replaced by a random one."""
    model, report = model_class.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise ValueError(f"{name} lacks weights, starting with {min(report['missing_keys'])}")
    return model
