"""`episodic_pool`: its ops, gradient and public function.

With s the scores and γ the decay, frame t has the log weight L_t = log(γ·exp L_{t−1} + Σ_n exp s_tn), keeps the share
a_t = γ·exp(L_{t−1} − L_t) of the past, and gives its tokens the weights w_tn = exp(s_tn − L_t):

    pooled_t = a_t · pooled_{t−1} + Σ_n w_tn · x_tn
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.backends import backend_for_call
from lasar_kernels.checks import as_decay, check_tensor, check_type
from lasar_kernels.ops import KernelOp, cast, empty, full_precision, wants_grad, widest_dtype
from lasar_kernels.pooling import reference
from lasar_kernels.pooling.state import PoolState


class Pooled(NamedTuple):
    pooled: Tensor  # [B,T,H,D] in the tokens' dtype
    mean: Tensor  # [B,H,D] float64, the new state
    log_weight: Tensor  # [B,H] float64
    scores: Tensor  # [B,T,H,N] float32, −inf where masked; only if `save`
    log_weights: Tensor  # [B,T,H] float64, each L_t; only if `save`
    unrounded: Tensor  # `pooled` in float32; only if `save` and the tokens are half


class PoolGrads(NamedTuple):
    tokens: Tensor  # [B,T,N,D], zero where masked
    queries: Tensor  # [H,D] float32
    carried: Tensor  # [B,H,D] float32, G_0; only if `want_state`
    baseline: Tensor  # [B,H] float32, C_0; only if `want_state`


def pool_forward(
    tokens: Tensor,
    queries: Tensor,
    mean: Tensor | None,
    log_weight: Tensor | None,
    mask: Tensor | None,
    log_decay: float,
    save: bool,
) -> Pooled:
    """Run the recurrence from the state (`mean`, `log_weight`), or from nothing."""
    B, T, N, D = tokens.shape
    H = queries.shape[0]
    return Pooled(
        empty(tokens, B, T, H, D),
        empty(tokens, B, H, D, dtype=torch.float64),
        empty(tokens, B, H, dtype=torch.float64),
        empty(tokens, B, T, H, N, dtype=torch.float32, wanted=save),
        empty(tokens, B, T, H, dtype=torch.float64, wanted=save),
        empty(tokens, B, T, H, D, dtype=torch.float32, wanted=save and tokens.dtype != torch.float32),
    )


def pool_backward(
    tokens: Tensor,
    queries: Tensor,
    mask: Tensor | None,
    scores: Tensor,
    log_weights: Tensor,
    pooled: Tensor,
    grad_pooled: Tensor,
    carried: Tensor | None,
    baseline: Tensor | None,
    mean: Tensor | None,
    log_weight: Tensor | None,
    grad_log_weight: Tensor | None,
    log_decay: float,
    want_tokens: bool,
    want_state: bool,
) -> PoolGrads:
    """Run the recurrence backwards. `pooled` is float32, and g is `grad_pooled`:

        G_t = g_t + a_{t+1}·G_{t+1}            C_t = g_t · pooled_t + a_{t+1}·C_{t+1}
        ds_tn = w_tn (x_tn · G_t − C_t)        dx_tn = Σ_h w_tn·G_t + ds_tn·q        dq = Σ ds_tn·x_tn

    `carried` and `baseline` (float32) stand for a_T·G_T and a_T·C_T. Where L_t is −inf, a_{t+1} and w_t are 0.
    The old state (`mean`, `log_weight`) and the new one's `grad_log_weight` (all float64) fix what the ds must sum to,
    which a back end may use to take rounding out of dq.
    """
    B, T, N, D = tokens.shape
    H = queries.shape[0]
    return PoolGrads(
        empty(tokens, B, T, N, D, wanted=want_tokens),
        empty(tokens, H, D, dtype=torch.float32),
        empty(tokens, B, H, D, dtype=torch.float32, wanted=want_state),
        empty(tokens, B, H, dtype=torch.float32, wanted=want_state),
    )


_forward = KernelOp(pool_forward, strided=("tokens",))
_backward = KernelOp(pool_backward, strided=("tokens",))


def _save(ctx: Any, out: Pooled, *arguments: Any) -> None:
    tokens, queries, mean, log_weight, mask, ctx.log_decay, _ = arguments
    ctx.mark_non_differentiable(out.scores, out.log_weights, out.unrounded)
    pooled = out.pooled if tokens.dtype == torch.float32 else out.unrounded
    ctx.save_for_backward(mean, log_weight, out.mean, tokens, queries, mask, out.scores, out.log_weights, pooled)


def _gradients(ctx: Any, grad: Pooled) -> tuple[Tensor | None, ...]:
    mean, log_weight, new_mean, tokens, queries, mask, scores, log_weights, pooled = ctx.saved_tensors
    want_state = any(ctx.needs_input_grad[2:4])
    grad_pooled = torch.zeros_like(pooled, dtype=tokens.dtype) if grad.pooled is None else grad.pooled
    carried = baseline = None
    if grad.mean is not None or grad.log_weight is not None:
        grad_mean = torch.zeros_like(new_mean) if grad.mean is None else grad.mean
        carried = grad_mean.float()
        baseline = ((grad_mean * new_mean).sum(-1) - (0 if grad.log_weight is None else grad.log_weight)).float()
    saved = (tokens, queries, mask, scores, log_weights, pooled)
    ends = (carried, baseline, mean, log_weight, grad.log_weight)
    out = _backward(*saved, grad_pooled, *ends, ctx.log_decay, ctx.needs_input_grad[0], want_state, ctx.backend)
    if not want_state:
        return out.tokens, out.queries
    share = (log_weight + ctx.log_decay - log_weights[:, 0]).exp().masked_fill(log_weight == -torch.inf, 0)
    grad_log_weight = share * ((out.carried * mean).sum(-1) - out.baseline)
    return out.tokens, out.queries, share[..., None] * out.carried, grad_log_weight


_forward.register_autograd(_save, _gradients)


def episodic_pool(
    tokens: Tensor, queries: Tensor, *, mask: Tensor | None = None, state: PoolState | None = None, decay: float = 1.0
) -> tuple[Tensor, PoolState]:
    """For each frame t and query, the softmax(token · query)-weighted mean of all tokens up to t.

    Args:
        tokens: [B,T,N,D], N tokens for each of T frames.
        queries: [H,D], with any scale folded in.
        mask: bool [B,T,N], True to keep a token.
        state: the state returned for earlier frames. Any split of an episode into calls gives the same results.
        decay: in (0, 1]; multiplies the weight of the past at each frame.

    Returns:
        The pooled tokens [B,T,H,D], zero until a token has been kept, and the state after the last frame.
    """
    check_tensor("tokens", tokens, ("B", "T", "N", "D"))
    B, T, N, D = tokens.shape
    check_tensor("queries", queries, ("H", D), beside=tokens)
    H = queries.shape[0]
    if mask is not None:
        check_tensor("mask", mask, (B, T, N), kind="bool", beside=tokens)
    decay = as_decay(decay)
    mean = log_weight = None
    if state is not None:
        check_type("state", state, PoolState)
        check_tensor("state.mean", state.mean, (B, H, D), beside=tokens)
        check_tensor("state.log_weight", state.log_weight, (B, H), beside=tokens)
        wide = widest_dtype(tokens.device)
        mean, log_weight = cast(state.mean, wide), cast(state.log_weight, wide)

    backend = backend_for_call(tokens, queries)
    if backend == "reference":
        start = PoolState.empty(B, H, D, device=tokens.device) if state is None else state
        with full_precision(tokens):
            return reference.episodic_pool(tokens, queries, mask, start, decay)
    save = wants_grad(tokens, queries, mean, log_weight)
    out = _forward(tokens, queries, mean, log_weight, mask, math.log(decay), save, backend)
    return out.pooled, PoolState(out.mean, out.log_weight)
