// Attention over one shared set of keys and values. A block of rows meets all the keys at once, so its scores live
// and die in the cache and the softmax needs no running maximum.
#include "centre.h"
#include "matmul.h"
#include "nearest.h"

namespace lasar::LASAR_ISA {
namespace {

Matrix head_of(const Matrix& x, Index head, Index heads) { return x.slice_columns(share(x.columns, head, heads)); }

// The weights [R,heads,K] that the forward pass saves for wide heads.
Matrix saved_of(void* weights, const Matrix& query, Index K, Index head, Index heads) {
  return head_of({weights, query.dtype, query.rows, heads * K, heads * K}, head, heads);
}

// Calls `body` with the element type of a matrix of softmax weights.
template <class Body>
decltype(auto) with_weight_type(const Matrix& weights, const Body& body) {
  return weights.dtype == DType::bfloat16 ? body.template operator()<Bfloat16>() : body.template operator()<float>();
}

// From a row of dP and one proportional to P, stores P and dS = scale · P (dP − Σ P·dP).
template <class T>
void softmax_backward(const float* shares, const float* grads, float scale, T* weights, T* grad_scores, Index size) {
  Floats mass{}, moment{};
  for_vectors(size, [&](Index k, auto lanes) LASAR_LAMBDA {
    mass += load(shares + k, lanes);
    moment = fma(load(shares + k, lanes), load(grads + k, lanes), moment);
  });
  const float inverse = 1 / sum_of(mass), mean = sum_of(moment) * inverse;
  // Where one weight is nearly 1, its dP cancels against the mean. The second pass recovers what the first rounds off.
  const float remainder = inverse * sum_over(size, [&](Floats sum, Index k, auto lanes) LASAR_LAMBDA {
                            return fma(load(shares + k, lanes), load(grads + k, lanes) - mean, sum);
                          });
  for_vectors(size, [&](Index k, auto lanes) LASAR_LAMBDA {
    const Floats weight = inverse * load(shares + k, lanes);
    store(weights + k, weight, lanes);
    store(grad_scores + k, scale * weight * (load(grads + k, lanes) - mean - remainder), lanes);
  });
}

}  // namespace

void attention_forward(Matrix query, Matrix keys, Matrix values, Index heads, float scale, Matrix output,
                       Pointer<float> log_partition, Pointer<Index> indices, Pointer<void> saved_weights, int threads) {
  const Index K = keys.rows, width = query.columns / heads;
  threads = threads_for((query.rows + 3) * K * (query.columns + 16 * heads), threads);
  const RowBlocks blocks(query.rows, keys, threads);
  const Centre centre(keys);
  const Centred centred_keys(keys, centre, nullptr, threads);
  const DType weights_dtype = weight_dtype(values.dtype);

  std::vector<std::optional<Multiplier>> by_keys(heads), by_values(heads);
  parallel_teams(heads, blocks.count() == 1 ? 1 : threads, [&](Index head, int team) {
    by_keys[head].emplace(head_of(centred_keys, head, heads).transposed(), query.dtype, blocks, team);
    by_values[head].emplace(head_of(values, head, heads), weights_dtype, blocks, team);
  });

  // The heads' scores add up to the products that the lookup needs, if one thread sees them all and no centre moved.
  const bool fused = indices && !centre.far() && (heads == 1 || blocks.count() > 1);
  if (indices && !fused) lookup(query, keys, indices, threads);
  const CodeExtents extents = fused ? CodeExtents(keys, threads) : CodeExtents(0);

  blocks.run([&](Index block, int block_team) {
    const Span span = blocks[block];
    const Matrix rows = query.slice_rows(span);
    const ScratchMatrix products(fused ? span.size : 0, K);
    parallel_teams(heads, block_team, [&](Index head, int team) {
      const ScratchMatrix own_scores(fused && head == 0 ? 0 : span.size, K), sums(span.size, width);
      const ScratchMatrix own_weights(own_scores && weights_dtype == DType::float32 ? 0 : span.size, K, weights_dtype);
      const Matrix scores = own_scores ? own_scores : products, weights = own_weights ? own_weights : scores;
      const Matrix head_rows = head_of(rows, head, heads), head_output = head_of(output.slice_rows(span), head, heads);
      const Scratch<Softmax> softmaxes(span.size);

      by_keys[head]->apply(head_rows, scores, team);
      parallel_spans(span.size, 32 * K, team, [&](Span part) {
        for (Index r = part.start; r < part.end(); ++r) {
          if (fused && head > 0) add_row(scores.row(r), 1, products.row(r), K);
          softmaxes[r] = with_weight_type(
              weights, [&]<class T>() { return exponentiate(scores.row(r), scale, weights.row<T>(r), K); });
          if (saved_weights)
            copy_row(weights, r, 1 / softmaxes[r].sum, saved_of(saved_weights, query, K, head, heads), span.start + r);
        }
      });
      by_values[head]->apply(weights, sums, team);
      for (Index r = 0; r < span.size; ++r) {
        store_row(sums.row(r), 1 / softmaxes[r].sum, head_output, r);
        const float shift = !centre.far() ? 0 : with_type(query.dtype, [&]<class T>() {
          return scale * dot(head_rows.row<T>(r), centre.point() + head * width, width);
        });
        log_partition[(span.start + r) * heads + head] = softmaxes[r].peak + std::log(softmaxes[r].sum) + shift;
      }
    });
    if (!fused) return;
    NearestSearch search(rows, keys);
    for (Index r = 0; r < span.size; ++r)
      indices[span.start + r] = search.from_products(r, squared_norm(rows, r), extents, products.row(r));
  });
}

// Rows go by in waves. The threads first share out a wave's rows, for P, dS and dQ, and then the elements of dK and dV.
void attention_backward(Matrix query, Matrix keys, Matrix values, Pointer<void> saved_weights, Matrix grad_output,
                        Index heads, float scale, Matrix grad_query, Matrix grad_keys, Matrix grad_values,
                        int threads) {
  const Index R = query.rows, K = keys.rows, width = query.columns / heads;
  threads = threads_for((R + 3) * K * (query.columns + 16 * heads), threads);
  const Centred centred_keys(keys, Centre(keys), nullptr, threads),
      centred_values(values, Centre(values), nullptr, threads);
  const DType weights_dtype = weight_dtype(centred_keys.dtype);

  parallel_teams(heads, threads, [&](Index head, int team) {
    const Matrix head_keys = head_of(centred_keys, head, heads);
    const RowBlocks all(R, head_keys, team);
    const Multiplier by_values(head_of(centred_values, head, heads).transposed(), grad_output.dtype, all, team);
    std::optional<Multiplier> by_keys, to_query;
    if (!saved_weights) by_keys.emplace(head_keys.transposed(), query.dtype, all, team);
    if (grad_query) to_query.emplace(head_keys, weights_dtype, all, team);

    const Index wave_rows = std::min(R, RowBlocks::wave_rows(width, team));
    const ScratchMatrix weights(wave_rows, K, weights_dtype), grad_scores(wave_rows, K, weights_dtype);
    for (Index first = 0; first < R; first += wave_rows) {
      const Span wave = span_at(first, wave_rows, R);
      const auto part_of = [&](const Matrix& x) { return head_of(x.slice_rows(wave), head, heads); };
      const RowBlocks blocks(wave.size, head_keys, team);
      blocks.run([&](Index block, int block_team) {
        const Span span = blocks[block];
        const ScratchMatrix scores(span.size, K), grads(span.size, K);
        if (by_keys) by_keys->apply(part_of(query).slice_rows(span), scores, block_team);
        by_values.apply(part_of(grad_output).slice_rows(span), grads, block_team);
        with_weight_type(weights, [&]<class T>() {
          for (Index r = 0, w = span.start; r < span.size; ++r, ++w) {
            if (by_keys) exponentiate(scores.row(r), scale, scores.row(r), K);
            else load_row(saved_of(saved_weights, query, K, head, heads), first + w, scores.row(r));
            softmax_backward(scores.row(r), grads.row(r), scale, weights.row<T>(w), grad_scores.row<T>(w), K);
          }
        });
        if (!grad_query) return;
        const ScratchMatrix sums(span.size, width);
        to_query->apply(grad_scores.slice_rows(span), sums, block_team);
        for (Index r = 0; r < span.size; ++r) store_row(sums.row(r), 1, part_of(grad_query), span.start + r);
      });
      if (!grad_keys) continue;
      const Span filled{0, wave.size};
      matmul(grad_scores.slice_rows(filled).transposed(), part_of(query), head_of(grad_keys, head, heads), first > 0,
             team);
      matmul(weights.slice_rows(filled).transposed(), part_of(grad_output), head_of(grad_values, head, heads),
             first > 0, team);
    }
  });
}

}  // namespace lasar::LASAR_ISA
