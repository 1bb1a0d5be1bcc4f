"""Lookup in, attention over and training of a codebook."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import lasar_kernels
from benchmarks.problems.convolution import by_convolution, linear
from benchmarks.problems.problem import Factory, Form, Outputs, Problem, Work


def distances_of(x: Tensor, codes: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda indices: torch.linalg.vector_norm(x.detach() - codes.detach()[indices], dim=-1, dtype=torch.float32)


def closeness(x: Tensor, codes: Tensor, scale: float = 1.0) -> Tensor:
    """−scale · ‖x − e‖², up to a constant for each row, in one product."""
    return torch.addmm(codes.square().sum(-1), x, codes.T, beta=-scale, alpha=2 * scale)


def _scaled(x: Tensor, codes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Scale the smaller factor of a product."""
    return (x * scale, codes) if x.shape[0] < codes.shape[0] else (x, codes * scale)


def _squared_norms(codes: Tensor) -> Tensor:
    """Without a temporary as large as the codes, which matters for few rows."""
    return torch.linalg.vector_norm(codes.detach(), dim=-1).square()


def argmax(x: Tensor, codes: Tensor) -> Outputs:
    return {"indices": torch.addmm(_squared_norms(codes), x, codes.T, beta=-0.5).argmax(-1)}


def max_with_index(x: Tensor, codes: Tensor) -> Outputs:
    return {"indices": closeness(x, codes).max(-1).indices}


def late_bias(x: Tensor, codes: Tensor) -> Outputs:
    return {"indices": (F.linear(x, codes) - codes.square().sum(-1) / 2).argmax(-1)}


def library_quantizer(codes: Tensor, **options: float) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """vector-quantize-pytorch's module, as a function of the rows and a learned codebook."""
    from vector_quantize_pytorch import VectorQuantize

    K, D = codes.shape
    quantizer = VectorQuantize(D, K, learnable_codebook=True, ema_update=False, rotation_trick=False, **options)
    quantizer = quantizer.to(codes.device).train(codes.requires_grad)

    def quantize(x: Tensor, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = {"_codebook.embed": codes[None].float()}
        quantized, indices, loss = torch.func.functional_call(quantizer, weights, x[None])
        return quantized[0], indices[0], loss.reshape(())

    return quantize


def _library_lookup(codes: Tensor, **options: float) -> Form:
    """The library weighs and defines its losses otherwise, so only the indices are compared."""
    quantize = library_quantizer(codes, **options)
    return lambda x, codes: dict(zip(("indices", "library loss"), quantize(x, codes)[1:], strict=True))


def nearest_code(make: Factory, R: int, D: int, K: int) -> Problem:
    x, codes = make.normal(R, D), make.normal(K, D)

    def faiss_flat() -> Form:
        import faiss

        index = faiss.IndexFlatL2(D)
        index.add(codes.float().numpy())
        return lambda x, _: {"indices": torch.from_numpy(index.search(x.float().numpy(), 1)[1][:, 0])}

    def flash_kmeans() -> Form:
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        norms = x.float().square().sum(-1)[None]  # Not timed: k-means computes them once for many lookups.
        return lambda x, codes: {"indices": euclid_assign_triton(x[None], codes[None], norms)[0]}

    search = {"flash-kmeans": flash_kmeans} if x.is_cuda else {"faiss": faiss_flat}
    return Problem(
        (x, codes),
        lambda x, codes: {"indices": lasar_kernels.nearest_code(x, codes)},
        [argmax, max_with_index],
        [late_bias],
        Work(x.nbytes + codes.nbytes + 8 * R, 2 * R * K * D),
        convolved=[by_convolution(max_with_index)],
        peers={**search, "vector-quantize-pytorch": lambda: _library_lookup(codes)},
        distances=distances_of(x, codes),
        screened=True,
    )


def _vq_terms(x: Tensor, codes: Tensor, select: Callable[[Tensor], Tensor]) -> Outputs:
    logits = closeness(x, codes, x.shape[1] ** -0.5)
    indices = logits.detach().max(-1).indices
    nearest = select(indices)
    usage = logits.softmax(-1).mean(0, dtype=torch.float32)
    return {
        "indices": indices,
        "codebook": F.mse_loss(nearest, x.detach()),
        "commitment": F.mse_loss(x, nearest.detach()),
        "entropy": -(usage * usage.clamp_min(1e-37).log()).sum(),
    }


def embedding(x: Tensor, codes: Tensor) -> Outputs:
    return _vq_terms(x, codes, lambda indices: F.embedding(indices, codes))


def index_select(x: Tensor, codes: Tensor) -> Outputs:
    return _vq_terms(x, codes, lambda indices: codes.index_select(0, indices))


def vq_loss(make: Factory, R: int, D: int, K: int) -> Problem:
    x, codes = make.normal(R, D), make.normal(K, D)

    def ours(x: Tensor, codes: Tensor) -> Outputs:
        loss = lasar_kernels.vq_loss(x, codes)
        return {name: getattr(loss, name) for name in ("indices", "codebook", "commitment", "entropy")}

    return Problem(
        (x, codes),
        ours,
        [embedding, index_select],
        [embedding, index_select],
        Work(x.nbytes + codes.nbytes + 8 * R, 2 * R * K * D),
        Work(2 * (x.nbytes + codes.nbytes), 4 * R * K * D),
        convolved=[by_convolution(index_select)],
        peers={"vector-quantize-pytorch": lambda: _library_lookup(codes, codebook_diversity_loss_weight=1.0)},
        bf16_tolerance=0.08 if R > 100 else 0.25,  # Few rows do not average out the rounding of the baselines' logits.
        distances=distances_of(x, codes),
    )


def _by_head(heads: int, *rows: Tensor) -> list[Tensor]:
    return [part.unflatten(1, (heads, -1)).transpose(0, 1)[None] for part in rows]


def sdpa(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Outputs:
    q, k, v = _by_head(heads, query, keys, values)
    return {"output": F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)}


def matmul(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Outputs:
    q, k, v = _by_head(heads, *_scaled(query, keys, (query.shape[1] // heads) ** -0.5), values)
    return {"output": ((q @ k.mT).softmax(-1) @ v)[0].transpose(0, 1).flatten(1)}


def grouped_convolution(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Outputs:
    """Each head is a group of channels."""
    K, D = keys.shape
    filters = (keys * (D // heads) ** -0.5).view(K, heads, -1).transpose(0, 1).flatten(0, 1)
    weights = linear(query, filters, groups=heads).view(-1, heads, K).softmax(-1)
    return {"output": linear(weights.flatten(1), values.T, groups=heads)}


def attention_work(size: int, R: int, D: int, K: int) -> tuple[Work, Work]:
    return Work(2 * (R + K) * D * size, 4 * R * K * D), Work((3 * R + 4 * K) * D * size, 8 * R * K * D)


def with_options(form: Form, **options: int) -> Form:
    return functools.update_wrapper(functools.partial(form, **options), form)


def atlas_attention(make: Factory, R: int, D: int, K: int, H: int) -> Problem:
    return Problem(
        (make.normal(R, D), make.normal(K, D), make.normal(K, D)),
        lambda *inputs: {"output": lasar_kernels.atlas_attention(*inputs, heads=H)},
        [with_options(sdpa, heads=H), with_options(matmul, heads=H)],
        [with_options(matmul, heads=H)],
        *attention_work(make.dtype.itemsize, R, D, K),
        convolved=[with_options(grouped_convolution, heads=H)],
        peers={"SDPA": lambda: with_options(sdpa, heads=H)},
    )


def shared_scores(query: Tensor, codes: Tensor) -> Outputs:
    """One product serves both the attention and the lookup."""
    scale = query.shape[1] ** -0.5
    scores = F.linear(*_scaled(query, codes, scale))
    indices = (scores.detach() - _squared_norms(codes) * (scale / 2)).max(-1).indices
    return {"output": F.linear(scores.softmax(-1), codes.T), "indices": indices}


def sdpa_then_lookup(query: Tensor, codes: Tensor) -> Outputs:
    return sdpa(query, codes, codes, 1) | max_with_index(query.detach(), codes.detach())


def read_and_lookup(make: Factory, R: int, D: int, K: int) -> Problem:
    query, codes = make.normal(R, D), make.normal(K, D)

    def ours(query: Tensor, codes: Tensor) -> Outputs:
        output, indices = lasar_kernels.atlas_attention(query, codes, codes, return_nearest=True)
        return {"output": output, "indices": indices}

    return Problem(
        (query, codes),
        ours,
        [shared_scores],
        [shared_scores],
        *attention_work(make.dtype.itemsize, R, D, K),
        convolved=[by_convolution(shared_scores)],
        peers={"SDPA, then a lookup": lambda: sdpa_then_lookup},
        distances=distances_of(query, codes),
    )
