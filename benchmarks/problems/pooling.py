"""Causal pooling over an episode."""

import torch
import torch.nn.functional as F
from torch import Tensor

import lasar_kernels
from benchmarks.problems.convolution import by_convolution
from benchmarks.problems.problem import Factory, Form, Outputs, Problem, Work


def ours(tokens: Tensor, queries: Tensor) -> Outputs:
    return {"pooled": lasar_kernels.episodic_pool(tokens, queries)[0]}


def running_sums(tokens: Tensor, queries: Tensor) -> Outputs:
    """One shift for the whole episode. It underflows on a wide range of scores, but nothing plain is cheaper."""
    scores = F.linear(tokens, queries).float()  # [B,T,N,H]
    weights = (scores - scores.detach().amax((1, 2), keepdim=True)).exp()
    sums = (weights.to(tokens.dtype).mT @ tokens).float().cumsum(1)
    return {"pooled": (sums / weights.sum(2).cumsum(1)[..., None]).to(tokens.dtype)}


def frame_mixing(tokens: Tensor, queries: Tensor) -> Outputs:
    """Pool each frame, then mix the frames by a causal T×T softmax."""
    T = tokens.shape[1]
    scores = F.linear(tokens, queries).mT.float()  # [B,T,H,N]
    means = scores.softmax(-1).to(tokens.dtype) @ tokens
    past = torch.ones(T, T, dtype=torch.bool, device=tokens.device).tril()
    shares = scores.logsumexp(-1).mT[:, :, None].where(past, -torch.inf).softmax(-1)  # [B,H,T,T]
    return {"pooled": (shares.to(tokens.dtype) @ means.transpose(1, 2)).transpose(1, 2)}


def batched_scores(tokens: Tensor, queries: Tensor) -> Outputs:
    """`running_sums` with a product for each frame, which leaves the tokens' axis contiguous."""
    scores = (queries.expand(*tokens.shape[:2], -1, -1) @ tokens.mT).float()  # [B,T,H,N]
    weights = (scores - scores.detach().amax((1, 3), keepdim=True)).exp()
    sums = (weights.to(tokens.dtype) @ tokens).float().cumsum(1)
    return {"pooled": (sums / weights.sum(3, keepdim=True).cumsum(1)).to(tokens.dtype)}


EAGER: list[Form] = [running_sums, frame_mixing, batched_scores]
COMPILED: list[Form] = [frame_mixing, running_sums]


def future_mask(tokens: Tensor) -> Tensor:
    """[T,T·N]: True where a token comes after a frame."""
    frames = torch.arange(tokens.shape[1], device=tokens.device)
    return frames[:, None] < frames.repeat_interleave(tokens.shape[2])


def pooling_work(size: int, B: int, T: int, N: int, D: int, H: int) -> tuple[Work, Work]:
    tokens, pooled, product = B * T * N * D * size, B * T * H * D * size, 2 * B * T * N * D * H
    return Work(tokens + pooled, 2 * product), Work(2 * tokens + pooled, 4 * product)


def episodic_pool(make: Factory, B: int, T: int, N: int, D: int, H: int) -> Problem:
    tokens, queries = make.normal(B, T, N, D), make.normal(H, D, std=D**-0.5)

    def masked_sdpa() -> Form:
        past = ~future_mask(tokens).repeat_interleave(H, 0)

        def form(tokens: Tensor, queries: Tensor) -> Outputs:
            history, asked = tokens.view(B, 1, T * N, D), queries.repeat(B, 1, T, 1)
            return {"pooled": F.scaled_dot_product_attention(asked, history, history, past, scale=1).view(B, T, H, D)}

        return form

    return Problem(
        (tokens, queries),
        ours,
        EAGER,
        COMPILED,
        *pooling_work(make.dtype.itemsize, B, T, N, D, H),
        convolved=[by_convolution(frame_mixing)],
        peers={"SDPA, causal mask": masked_sdpa},
    )
