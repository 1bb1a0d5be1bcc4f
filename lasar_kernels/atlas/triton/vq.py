"""The VQ losses. One product serves both the exact lookup and the soft assignments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.atlas.triton.lookup import find_nearest, prepare
from lasar_kernels.atlas.triton.softmax import softmax_gradient, summed_softmax
from lasar_kernels.atlas.vq import VQGrads, VQSums
from lasar_kernels.triton_common.arithmetic import load, store
from lasar_kernels.triton_common.device import block_for, cdiv
from lasar_kernels.triton_common.matmul import matmul
from lasar_kernels.triton_common.segments import group_by

_RUN = tl.constexpr(128)


@triton.jit
def _first_slot(bounds: tl.tensor, code: tl.tensor) -> tl.tensor:
    """Rows sorted by code are cut at every change of code and every _RUN rows. Each piece has a slot, in order."""
    return code + tl.load(bounds + code) // _RUN


@triton.jit
def _residual_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    pieces: tl.tensor,
    errors: tl.tensor,
    K: tl.constexpr,
    D: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Σ (x − e) and Σ (x − e)². A program owns BLOCK_D columns of one slot, however unevenly the codes are used."""
    slot = tl.program_id(0).to(tl.int64)
    code = tl.zeros((), tl.int64)
    for step in tl.static_range(SEARCH_STEPS):
        later = tl.minimum(code + (1 << (SEARCH_STEPS - 1 - step)), K - 1)
        code = tl.where(_first_slot(bounds, later) <= slot, later, code)
    begin = tl.maximum(tl.load(bounds + code), (slot - code) * _RUN)
    end = tl.minimum(tl.load(bounds + code + 1), (slot - code + 1) * _RUN)

    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    e = load(codes + code * D + d, d < D)
    sums, squares = tl.zeros((BLOCK_R, BLOCK_D), tl.float32), tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    for start in range(begin, end, BLOCK_R):
        places = start + tl.arange(0, BLOCK_R)
        rows, inside = tl.load(order + places, places < end, 0), (places < end)[:, None] & (d < D)[None, :]
        gaps = tl.where(inside, load(x + rows[:, None] * D + d[None, :], inside) - e[None, :], 0.0)
        sums += gaps
        squares += gaps * gaps
    if pieces is not None:
        tl.store(pieces + slot * D + d, tl.sum(sums, 0), d < D)
    tl.store(errors + slot * tl.num_programs(1) + tl.program_id(1), tl.sum(squares))


@triton.jit
def _join_kernel(
    pieces: tl.tensor, bounds: tl.tensor, residuals: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    """Add up each code's slots. A program owns BLOCK_D columns of one code."""
    code = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    end = _first_slot(bounds, code + 1)
    sums = tl.zeros((8, BLOCK_D), tl.float32)
    for start in range(_first_slot(bounds, code), end, 8):
        slots = start + tl.arange(0, 8)[:, None]
        sums += load(pieces + slots * D + d, (slots < end) & (d < D))
    tl.store(residuals + code * D + d, tl.sum(sums, 0, keep_dims=True), d < D)


@triton.jit(do_not_specialize=["R"])
def _row_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    indices: tl.tensor,
    commitment: tl.tensor,
    centre: tl.tensor,
    grad_x: tl.tensor,
    clean_x: tl.tensor,
    R: tl.int64,
    D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """grad_x = commitment · (x − e_j) and clean_x = x − centre, both 0 in masked rows. A program owns BLOCK_R rows."""
    r = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    nearest = tl.load(indices + r, r < R, -1)
    for start in tl.range(0, D, BLOCK_D, loop_unroll_factor=3):
        d = start + tl.arange(0, BLOCK_D)[None, :]
        inside, kept = (r < R) & (d < D), (nearest >= 0) & (d < D)
        rows = load(x + r * D + d, kept)
        if grad_x is not None:
            store(grad_x + r * D + d, tl.load(commitment) * (rows - load(codes + nearest * D + d, kept)), inside)
        if clean_x is not None:
            store(clean_x + r * D + d, rows if centre is None else rows - load(centre + d, kept), inside)


def vq_forward(x: Tensor, codes: Tensor, mask: Tensor | None, temperature: float, save: bool, out: VQSums) -> None:
    K, D = codes.shape
    book = prepare(codes, x.dtype, accurate=True)
    probabilities = out.probabilities if save else None
    in_place = save and out.probabilities.dtype == torch.float32
    scores = out.probabilities if in_place else x.new_empty(len(x), K, dtype=torch.float32)
    find_nearest(x, book, mask, out.indices, scores)
    sums = summed_softmax(scores, book.terms[0], 2 / temperature, mask, probabilities)
    torch.sum(sums, 0, dtype=torch.float64, out=out.assignments)
    del scores, sums

    order, bounds = group_by(out.indices, K)
    slots, block = K + len(x) // _RUN.value, block_for(D, 128)
    errors = out.errors.new_empty(slots, cdiv(D, block))
    pieces = errors.new_empty(slots, D) if save else None
    _residual_kernel[errors.shape](x, codes, order, bounds, pieces, errors, K, D, K.bit_length(), 8, block, num_warps=1)
    if save:
        _join_kernel[K, cdiv(D, block)](pieces, bounds, out.residuals, D, block, num_warps=1)
    out.errors.fill_(errors.sum())


def vq_backward(
    x: Tensor,
    codes: Tensor,
    mask: Tensor | None,
    indices: Tensor,
    probabilities: Tensor,
    pull: Tensor | None,
    commitment: Tensor,
    want_x: bool,
    want_codes: bool,
    out: VQGrads,
) -> None:
    R, D = x.shape
    centre = None if pull is None else codes.mean(0, dtype=torch.float32)
    row_centre = None if x.dtype == torch.bfloat16 else centre  # Centring would round bfloat16 rows.
    copied = want_codes and (mask is not None or row_centre is not None)
    clean_x = torch.empty_like(x, dtype=probabilities.dtype) if copied else None
    if want_x or clean_x is not None:
        tensors = x, codes, indices, commitment, row_centre, out.x if want_x else None, clean_x
        # Left to choose, the assembler would spill to fit one more program on a multiprocessor.
        _row_kernel[(cdiv(R, 8),)](*tensors, R, D, 8, block_for(D, 128), maxnreg=128)
    if pull is None or centre is None:
        return

    slopes, column_sums = softmax_gradient(probabilities, pull, 1.0, summed=True)
    centred = codes - centre
    if want_x:  # Each row of slopes sums to 0, so centring changes nothing but the rounding.
        matmul(slopes, centred.to(x.dtype), out.x, accumulate=True)
    if want_codes and column_sums is not None:
        matmul(slopes.T, x if clean_x is None else clean_x, out.codes)
        out.codes.addcmul_(column_sums.sum(0)[:, None], codes if row_centre is None else centred, value=-1)
