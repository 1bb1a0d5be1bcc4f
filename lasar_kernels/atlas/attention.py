"""`atlas_attention`: its ops, gradient and public function."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from lasar_kernels.atlas import reference
from lasar_kernels.atlas.lookup import as_rows, nearest_code
from lasar_kernels.backends import backend_for_call
from lasar_kernels.checks import as_heads, as_number, check_codebook, check_tensor
from lasar_kernels.ops import KernelOp, cast, empty, full_precision, wants_grad


class Attended(NamedTuple):
    output: Tensor  # [R,D]
    log_partition: Tensor  # [R,heads] float32, the log-sum-exp of the scaled scores
    indices: Tensor  # [R] int64; only if `want_nearest`
    weights: Tensor  # [R,heads,K] in the query's dtype, P; only if `save`, and only where it is no larger than `output`


class AttentionGrads(NamedTuple):
    query: Tensor  # [R,D]
    keys: Tensor  # [K,D] float32; only if `want_atlas`
    values: Tensor  # [K,D] float32; only if `want_atlas`


def attention_forward(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float, want_nearest: bool, save: bool
) -> Attended:
    """Softmax attention per head of `query` [R,D] over `keys` and `values` [K,D], all of one dtype."""
    R, (K, D) = query.shape[0], keys.shape
    return Attended(
        empty(query, R, D),
        empty(query, R, heads, dtype=torch.float32),
        empty(query, R, dtype=torch.int64, wanted=want_nearest),
        empty(query, R, heads, K, wanted=save and heads * K <= D),
    )


def attention_backward(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    log_partition: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    scale: float,
    want_query: bool,
    want_atlas: bool,
) -> AttentionGrads:
    """With P saved or recomputed, and dP = dO·Vᵀ: dS = scale · P (dP − Σ P·dP), dQ = dS·K, dK = dSᵀ·Q, dV = Pᵀ·dO."""
    return AttentionGrads(
        empty(query, *query.shape, wanted=want_query),
        empty(query, *keys.shape, dtype=torch.float32, wanted=want_atlas),
        empty(query, *keys.shape, dtype=torch.float32, wanted=want_atlas),
    )


_forward = KernelOp(attention_forward)
_backward = KernelOp(attention_backward)


def _save(ctx: Any, out: Attended, *arguments: Any) -> None:
    query, keys, values, _, ctx.scale, _, _ = arguments
    ctx.mark_non_differentiable(out.log_partition, out.weights)
    ctx.save_for_backward(query, keys, values, out.output, out.log_partition, out.weights)


def _gradients(ctx: Any, grad: Attended) -> tuple[Tensor | None, ...]:
    if grad.output is None:
        return ()
    wanted = ctx.needs_input_grad
    return _backward(*ctx.saved_tensors, grad.output, ctx.scale, wanted[0], wanted[1] or wanted[2], ctx.backend)


_forward.register_autograd(_save, _gradients)


@overload
def atlas_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    heads: int = ...,
    scale: float | None = ...,
    return_nearest: Literal[False] = ...,
) -> Tensor: ...
@overload
def atlas_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    heads: int = ...,
    scale: float | None = ...,
    return_nearest: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def atlas_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    heads: int = 1,
    scale: float | None = None,
    return_nearest: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of every row of `query` over one shared set of keys and values.

    Args:
        query: [...,D].
        keys, values: [K,D]. They are attended to in `query`'s dtype.
        heads: divides D. A head may have any width.
        scale: multiplies the scores; (D / heads) ** -0.5 by default.
        return_nearest: also return `nearest_code(query, keys)`, from the same scores.

    Returns:
        The output [...,D], or the output and the indices [...].
    """
    check_codebook("keys", keys, "query", query)
    check_tensor("values", values, tuple(keys.shape), beside=query)
    width = query.shape[-1]
    heads = as_heads(heads, width)
    scale = max(width // heads, 1) ** -0.5 if scale is None else as_number("scale", scale)

    rows = as_rows(query)
    backend = backend_for_call(rows, keys, values)
    # Rounding the keys to the query's dtype could change which one is nearest.
    fused = return_nearest and backend != "reference" and keys.dtype == query.dtype
    if backend == "reference":
        with full_precision(rows):
            output = reference.attention(rows, keys, values, heads, scale)
    else:
        operands = rows, cast(keys, rows.dtype), cast(values, rows.dtype)
        output, _, indices, _ = _forward(*operands, heads, scale, fused, wants_grad(*operands), backend)
    output = output if query.ndim == 2 else output.view(*query.shape)
    if not return_nearest:
        return output
    return output, indices.view(query.shape[:-1]) if fused else nearest_code(query, keys)
