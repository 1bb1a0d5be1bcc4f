"""Atlas attention: fused kernels for narrow half-precision heads, and matrix products around a softmax otherwise."""

import torch
from torch import Tensor

from lasar_kernels.atlas.attention import Attended, AttentionGrads
from lasar_kernels.atlas.triton import few_rows, narrow_heads
from lasar_kernels.atlas.triton.lookup import find_nearest, prepare
from lasar_kernels.atlas.triton.softmax import row_spans, softmax, softmax_gradient
from lasar_kernels.triton_common.matmul import matmul


def _by_head(rows: Tensor, heads: int) -> Tensor:
    """[R, heads · width] as [heads, R, width]."""
    return rows.view(len(rows), heads, -1).transpose(0, 1)


def _products(rows: Tensor, atlas: Tensor, heads: int) -> Tensor:
    """float32 [R, heads, K]."""
    products = rows.new_empty(len(rows), heads, len(atlas), dtype=torch.float32)
    matmul(_by_head(rows, heads), _by_head(atlas, heads).mT, products.transpose(0, 1))
    return products


def _weights(scores: Tensor, scale: float, dtype: torch.dtype, log_partition: Tensor | None) -> Tensor:
    weights = scores if dtype == torch.float32 else torch.empty_like(scores, dtype=dtype)
    softmax(scores, scale, weights, log_partition)
    return weights


def _is_narrow(query: Tensor, heads: int, saved_weights: Tensor) -> bool:
    return query.dtype != torch.float32 and query.shape[1] // heads <= narrow_heads.WIDEST and not saved_weights.numel()


def attention_forward(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float, want_nearest: bool, save: bool, out: Attended
) -> None:
    narrow = _is_narrow(query, heads, out.weights)
    few = len(query) <= few_rows.MOST and not save
    shared = want_nearest and heads == 1 and not (narrow or few)
    if want_nearest:
        book = prepare(keys, query.dtype, accurate=shared, centred=not shared)
        if not shared:
            find_nearest(query, book, None, out.indices)
    if few or narrow:
        return (few_rows if few else narrow_heads).forward(query, keys, values, heads, scale, out)

    for span in row_spans(len(query), heads * len(keys)):
        rows = query[span]
        if shared:
            scores = rows.new_empty(len(rows), 1, len(keys), dtype=torch.float32)
            find_nearest(rows, book, None, out.indices[span], scores)
        else:
            scores = _products(rows, keys, heads)
        if out.weights.numel():
            weights = out.weights[span]
            softmax(scores, scale, weights, out.log_partition[span])
        else:
            weights = _weights(scores, scale, query.dtype, out.log_partition[span])
        matmul(weights.transpose(0, 1), _by_head(values, heads), _by_head(out.output[span], heads))


def attention_backward(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    log_partition: Tensor,
    saved_weights: Tensor,
    grad_output: Tensor,
    scale: float,
    want_query: bool,
    want_atlas: bool,
    out: AttentionGrads,
) -> None:
    heads = log_partition.shape[1]
    if _is_narrow(query, heads, saved_weights):
        return narrow_heads.backward(query, keys, values, output, log_partition, grad_output, scale, out)

    for span in row_spans(len(query), heads * len(keys)):
        rows, grads = query[span], grad_output[span]
        if saved_weights.numel():
            weights = saved_weights[span]
        else:
            weights = _weights(_products(rows, keys, heads), scale, query.dtype, None)
        slopes, _ = softmax_gradient(weights, _products(grads, values, heads), scale)
        if want_query:
            matmul(slopes.transpose(0, 1), _by_head(keys, heads), _by_head(out.query[span], heads))
        if want_atlas:
            matmul(slopes.permute(1, 2, 0), _by_head(rows, heads), _by_head(out.keys, heads), span.start > 0)
            matmul(weights.permute(1, 2, 0), _by_head(grads, heads), _by_head(out.values, heads), span.start > 0)
