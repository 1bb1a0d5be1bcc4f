"""The modules of `lasar_kernels.nn`, `patch` and the sampler. Baselines read the weights of our modules."""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

import lasar_kernels
from benchmarks.problems import atlas, contrastive, pooling
from benchmarks.problems.convolution import by_convolution
from benchmarks.problems.problem import Factory, Form, Outputs, Problem, Work
from lasar_kernels import nn
from lasar_kernels.nn.projections import Projections


def _folded(query: Tensor, key_weight: Tensor, heads: int) -> Tensor:
    """A projected query [D] as [H,D] that score raw tokens."""
    width = query.shape[0] // heads
    return (query.view(heads, 1, width) * width**-0.5 @ key_weight.view(heads, width, -1))[:, 0]


def _values(pooled: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[R,H,D] to [R,D], each head through its part of the value projection."""
    H, D = pooled.shape[1:]
    return (
        torch.baddbmm(bias.view(H, 1, -1), pooled.transpose(0, 1), weight.view(H, -1, D).mT).transpose(0, 1).flatten(1)
    )


def _pool_queries(pool: nn.AttentionPool) -> Tensor:
    p = pool.projections
    return _folded(F.linear(pool.query, p.query_weight, p.query_bias), p.key_weight, pool.heads)


def _pool_output(p: Projections, pooled: Tensor) -> Tensor:
    return F.linear(_values(pooled, p.value_weight, p.value_bias), p.output_weight, p.output_bias)


def _atlas_with_projections(make: Factory, D: int, K: int, H: int) -> tuple[nn.Atlas, Projections]:
    module = make.module(nn.Atlas(D, K, H))
    assert module.projections is not None
    return module, module.projections


def _atlas_tables(p: Projections, codes: Tensor) -> tuple[Tensor, Tensor]:
    return F.linear(codes, p.key_weight), F.linear(codes, p.value_weight, p.value_bias)


def _atlas_output(p: Projections, attend: Form, query: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
    read = attend(F.linear(query, p.query_weight, p.query_bias), *tables, p.heads)["output"]
    return F.linear(read, p.output_weight, p.output_bias)


def _multihead_attention(p: Projections) -> Form:
    """`nn.MultiheadAttention` on our weights, so that the gradients can be compared."""
    attention = p.to_multihead_attention()

    def attend(query: Tensor, tokens: Tensor, mask: Tensor | None = None) -> Outputs:
        arguments, options = (query, tokens, tokens), {"attn_mask": mask, "need_weights": False}
        if not p.training:
            # Not frozen weights, which PyTorch would multiply with each token of a transposed batch separately.
            with torch.no_grad():
                return {"output": attention(*arguments, **options)[0]}
        weights = {
            "in_proj_weight": torch.cat([p.query_weight, p.key_weight, p.value_weight]),
            "in_proj_bias": torch.cat([p.query_bias, torch.zeros_like(p.query_bias), p.value_bias]),
            "out_proj.weight": p.output_weight,
            "out_proj.bias": p.output_bias,
        }
        return {"output": torch.func.functional_call(attention, weights, arguments, options)[0]}

    return attend


def _linear_work(size: int, rows: int, D: int, layers: int) -> tuple[Work, Work]:
    forward = Work(layers * D * D * size, layers * 2 * rows * D * D)
    return forward, forward + forward


def _variant(name: str, form: Form) -> Form:
    form.__name__ = name
    return form


def attention_pool(make: Factory, B: int, T: int, N: int, D: int, H: int) -> Problem:
    pool, tokens = make.module(nn.AttentionPool(D, H)), make.normal(B, T, N, D)
    cached = None if make.requires_grad else _pool_queries(pool)

    def around(inner: Form) -> Form:
        def form(tokens: Tensor, *_: Tensor) -> Outputs:
            pooled = inner(tokens, _pool_queries(pool) if cached is None else cached)["pooled"]
            return {"output": _pool_output(pool.projections, pooled.flatten(0, 1)).view(B, T, D)}

        return _variant(inner.__name__, form)

    def causal_attention() -> Form:
        attend, future = _multihead_attention(pool.projections), pooling.future_mask(tokens)
        return lambda tokens, *_: attend(pool.query.expand(B, T, D), tokens.flatten(1, 2), future)

    size = make.dtype.itemsize
    forward, backward = map(Work.__add__, pooling.pooling_work(size, B, T, N, D, H), _linear_work(size, B * T, D, 2))
    return Problem(
        (tokens, *pool.parameters()),
        lambda tokens, *_: {"output": pool(tokens)[0]},
        [around(form) for form in pooling.EAGER],
        [around(form) for form in pooling.COMPILED],
        forward,
        backward,
        convolved=[by_convolution(around(pooling.frame_mixing))],
        peers={"nn.MultiheadAttention, causal mask": causal_attention},
    )


def atlas_module(make: Factory, R: int, D: int, K: int, H: int) -> Problem:
    module, p = _atlas_with_projections(make, D, K, H)
    codes = module.codes
    cached = None if make.requires_grad else _atlas_tables(p, codes)

    def around(attend: Form) -> Form:
        def form(query: Tensor, *_: Tensor) -> Outputs:
            return {"output": _atlas_output(p, attend, query, cached or _atlas_tables(p, codes))}

        return _variant(attend.__name__, form)

    def library() -> Form:
        attend = _multihead_attention(p)
        return lambda query, *_: attend(query, codes)

    size = make.dtype.itemsize
    forward, backward = map(Work.__add__, atlas.attention_work(size, R, D, K), _linear_work(size, R, D, 2))
    return Problem(
        (make.normal(R, D), *module.parameters()),
        lambda query, *_: {"output": module(query)},
        [around(atlas.sdpa), around(atlas.matmul)],
        [around(atlas.sdpa)],
        forward,
        backward,
        convolved=[by_convolution(around(atlas.grouped_convolution)), by_convolution(around(atlas.matmul))],
        peers={"nn.MultiheadAttention": library},
    )


def memory_step(make: Factory, B: int, T: int, N: int, D: int, K: int, H: int) -> Problem:
    """Frame T of a stream: pool it into the state, then read the atlas with the result."""
    pool, (module, p) = make.module(nn.AttentionPool(D, H)), _atlas_with_projections(make, D, K, H)
    history = make.normal(B, T, N, D)
    state = pool(history[:, :-1])[1]
    queries = _pool_queries(pool)
    keys, values = (table.view(1, K, H, -1).transpose(1, 2).contiguous() for table in _atlas_tables(p, module.codes))

    def ours(frame: Tensor, *_: Tensor) -> Outputs:
        memory, after = pool(frame, state=state)
        return {"memory": memory, "read": module(memory), "mean": after.mean, "log_weight": after.log_weight}

    def sdpa(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Outputs:
        return {"output": F.scaled_dot_product_attention(query.view(1, B, H, -1).transpose(1, 2), keys, values)}

    def matmul(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Outputs:
        scores = query.view(1, B, H, -1).transpose(1, 2) @ keys.mT * (D // H) ** -0.5
        return {"output": scores.softmax(-1) @ values}

    def around(attend: Form) -> Form:
        def merged(*arguments: Tensor) -> Outputs:
            return {"output": attend(*arguments)["output"].transpose(1, 2).reshape(B, D)}

        def form(frame: Tensor, mean: Tensor, log_weight: Tensor) -> Outputs:
            tokens = frame[:, 0]
            scores = torch.cat([log_weight[..., None], F.linear(tokens, queries).mT], -1)  # The past is one more token.
            weights = scores.softmax(-1)
            mean = torch.addcmul(weights[..., 1:].to(frame.dtype) @ tokens, weights[..., :1], mean)
            memory = _pool_output(pool.projections, mean.to(frame.dtype))
            read = _atlas_output(p, merged, memory, (keys, values))
            return {"memory": memory[:, None], "read": read[:, None], "mean": mean, "log_weight": scores.logsumexp(-1)}

        return _variant(attend.__name__, form)

    def over_history() -> Form:
        remember, read = _multihead_attention(pool.projections), _multihead_attention(p)

        def form(*_: Tensor) -> Outputs:
            memory = remember(pool.query.expand(B, 1, D), history.flatten(1, 2))["output"]
            return {"memory": memory, "read": read(memory[:, 0], module.codes)["output"][:, None]}

        return form

    size, forms = make.dtype.itemsize, [around(matmul), around(sdpa)]
    parts = pooling.pooling_work(size, B, 1, N, D, H), _linear_work(size, B, D, 4), atlas.attention_work(size, B, D, K)
    return Problem(
        (history[:, -1:].clone(), state.mean.float(), state.log_weight.float()),
        ours,
        forms,
        forms,
        sum((forward for forward, _ in parts), Work(0, 0)),
        convolved=[by_convolution(forms[0])],
        peers={"two nn.MultiheadAttention over the history": over_history},
    )


def vector_quantizer(make: Factory, R: int, D: int, K: int) -> Problem:
    module, x = make.module(nn.VectorQuantizer(D, K, patience=10**9)), make.normal(R, D)
    module.set_codes(make.normal(K, D))

    def named(quantized: Tensor, indices: Tensor, loss: Tensor) -> Outputs:
        return {"quantized": quantized, "indices": indices} | ({"loss": loss} if make.requires_grad else {})

    def straight_through(x: Tensor, codes: Tensor) -> Outputs:
        indices = atlas.max_with_index(x.detach(), codes.detach())["indices"]
        nearest = F.embedding(indices, codes)
        if not make.requires_grad:
            return {"quantized": nearest, "indices": indices}
        return named(x + (nearest - x).detach(), indices, F.mse_loss(nearest, x))

    def library() -> Form:
        quantize = atlas.library_quantizer(module.codes)
        return lambda x, codes: named(*quantize(x, codes))

    return Problem(
        (x, module.codes),
        lambda x, _: named(*module(x)),
        [straight_through],
        [straight_through],
        Work(2 * x.nbytes, 2 * R * K * D),
        Work(3 * x.nbytes, 0),
        convolved=[by_convolution(straight_through)],
        peers={"vector-quantize-pytorch": library},
        distances=atlas.distances_of(x, module.codes),
        screened=True,
    )


def info_nce_module(make: Factory, A: int, D: int) -> Problem:
    loss = nn.InfoNCE(contrastive.TEMPERATURE)
    return dataclasses.replace(contrastive.info_nce(make, A, D), ours=lambda *inputs: {"loss": loss(*inputs)})


def patched_head(make: Factory, B: int, N: int, D: int, H: int) -> Problem:
    """timm's pooling head, with its MLP."""
    from timm.layers import AttentionPoolLatent

    head = make.module(AttentionPoolLatent(D, num_heads=H, norm_layer=torch.nn.LayerNorm))
    # Gradients need shared weights. At inference a baseline's use of them could invalidate our cache.
    shared = {id(weight): weight for weight in head.parameters() if weight.requires_grad}
    patched = torch.nn.Sequential(copy.deepcopy(head, shared))
    lasar_kernels.patch(patched)

    def queries() -> Tensor:
        return _folded(head.q(head.latent.flatten()), head.kv.weight[:D], H)

    cached = None if make.requires_grad else queries()

    def folded(tokens: Tensor, *_: Tensor) -> Outputs:
        weights = F.linear(tokens, queries() if cached is None else cached).mT.softmax(-1)
        x = head.proj(_values(weights @ tokens, head.kv.weight[D:], head.kv.bias[D:]))
        return {"output": x + head.mlp(head.norm(x))}

    size = make.dtype.itemsize
    forward, backward = map(Work.__add__, pooling.pooling_work(size, B, 1, N, D, H), _linear_work(size, B, D, 10))
    return Problem(
        (make.normal(B, N, D), *head.parameters()),
        lambda tokens, *_: {"output": patched(tokens)},
        [folded],
        [folded],
        forward,
        backward,
        convolved=[by_convolution(folded)],
        peers={"timm, unpatched": lambda: lambda tokens, *_: {"output": head(tokens)}},
    )


def sample_hard_negatives(make: Factory, A: int, M: int) -> Problem:
    """Draws are random, so contenders are compared by how many they found for each anchor."""
    labels = tuple(make.integers(max(kinds, 1), M) for kinds in (M // 16, 4, 12, M // 32))
    anchors = make.integers(M, A)

    def found(positives: Tensor, negatives: Tensor) -> Outputs:
        return {"found": (positives >= 0) + (negatives >= 0).sum(-1)}

    def masked_top_k(*labels: Tensor) -> Outputs:
        query, answer, template, region = (label[anchors, None] == label for label in labels)
        other_row = anchors[:, None] != torch.arange(M, device=anchors.device)
        classes = [query & answer & other_row, query & ~answer, region & ~query & ~answer]
        classes.append(~region & ~template & ~(query & answer))
        noise, drawn = torch.rand(A, M, device=anchors.device), []
        for allowed, count in zip(classes, (1, 8, 8, 16), strict=True):
            best, rows = noise.where(allowed, -1).topk(count, sorted=False)
            drawn.append(rows.where(best >= 0, -1))
        return found(drawn[0][:, 0], torch.cat(drawn[1:], 1))

    return Problem(
        labels,
        lambda *labels: found(*lasar_kernels.sample_hard_negatives(*labels, anchors=anchors)),
        [masked_top_k],
        [masked_top_k],
        Work(8 * (4 * M + 34 * A), 0),
    )
