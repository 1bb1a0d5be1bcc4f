"""`patch`."""

import importlib
import warnings

from torch import nn

from lasar_kernels.checks import check_type

# The class of a head, and the module here with a subclass of the same name. Keeping the name keeps Transformers' and
# FSDP's rules for placing modules, which go by it. A library is imported only once a model is seen to use it.
_REPLACEMENTS = {
    "transformers.models.siglip.modeling_siglip.SiglipMultiheadAttentionPoolingHead": "siglip",
    "transformers.models.siglip2.modeling_siglip2.Siglip2MultiheadAttentionPoolingHead": "siglip",
    "timm.layers.attention_pool.AttentionPoolLatent": "timm",
}


def patch(model: nn.Module) -> list[str]:
    """Swap, in place, the pooling heads of SigLIP, SigLIP 2 and timm's `AttentionPoolLatent`, and return their names.

    Outputs, gradients, parameters and `state_dict` keys stay the same. A head whose keys or values are not plain
    linear maps of the tokens (normalised, quantized, adapted or hooked) is left alone. Warns if nothing was swapped.
    """
    check_type("model", model, nn.Module)
    swapped, left = [], []
    for name, module in model.named_modules():
        original = type(module)
        home = _REPLACEMENTS.get(f"{original.__module__}.{original.__name__}")
        if home is None:
            continue
        replacement = getattr(importlib.import_module(f"{__package__}.{home}"), original.__name__)
        if "forward" not in vars(module) and replacement.can_fold(module):
            module.__class__ = replacement
            swapped.append(name)
        else:
            left.append(name)
    if not swapped:
        reason = f"the options of {left} rule it out" if left else "it has no unpatched SigLIP or timm pooling head"
        warnings.warn(f"nothing to patch in this {type(model).__name__}: {reason}", stacklevel=2)
    return swapped


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether reading `module`'s weights can stand in for calling it."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return type(module) is kind and "forward" not in vars(module) and not any(hooks)
