"""The atlas ops on the GPU."""

from lasar_kernels.atlas.triton.attention import attention_backward, attention_forward
from lasar_kernels.atlas.triton.lookup import lookup
from lasar_kernels.atlas.triton.vq import vq_backward, vq_forward

__all__ = ["attention_backward", "attention_forward", "lookup", "vq_backward", "vq_forward"]
