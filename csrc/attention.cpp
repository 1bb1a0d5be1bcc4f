// Attention over one shared set of keys and values. A block of rows meets all the keys at once, so its scores live
// and die in the cache and the softmax needs no running maximum.
#include "centre.h"
#include "matmul.h"
#include "nearest.h"

namespace lasar::LASAR_ISA {
namespace {

Matrix head_of(const Matrix& x, Index head, Index heads) { return x.slice_columns(share(x.columns, head, heads)); }

// The weights [R,heads,K] that the forward pass saves for wide heads.
Matrix saved_matrix(void* weights, const Matrix& query, Index columns) {
  return weights ? Matrix{weights, query.dtype, query.rows, columns, columns} : Matrix{};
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

// The tensors of a backward pass that have a row for each query.
struct QueryRows {
  Matrix query, saved, grad_output, grad_query;

  QueryRows slice(Span span) const {
    return {query.slice_rows(span), saved.slice_rows(span), grad_output.slice_rows(span), grad_query.slice_rows(span)};
  }
};

// The backward pass of one head.
class HeadGradient {
 public:
  HeadGradient(const QueryRows& all, const Matrix& keys, const Matrix& values, Index head, Index heads, float scale,
               int threads)
      : all_(all),
        keys_(head_of(keys, head, heads)),
        head_(head),
        heads_(heads),
        scale_(scale),
        weights_dtype_(weight_dtype(keys.dtype)) {
    const RowBlocks blocks(all.query.rows, keys_, threads);
    by_values_.emplace(head_of(values, head, heads).transposed(), all.grad_output.dtype, blocks, threads);
    if (!all.saved) by_keys_.emplace(keys_.transposed(), all.query.dtype, blocks, threads);
    if (all.grad_query) to_query_.emplace(keys_, weights_dtype_, blocks, threads);
  }

  // Stores the wave's dQ, and its part of dK and dV, which it adds to the earlier ones unless it is `first`.
  void run(Span wave, bool first, const Matrix& grad_keys, const Matrix& grad_values, int team) const {
    const ScratchMatrix weights(wave.size, keys_.rows, weights_dtype_),
        grad_scores(wave.size, keys_.rows, weights_dtype_);
    const RowBlocks blocks(wave.size, keys_, team);
    blocks.run([&](Index block, int block_team) {
      const Span span = blocks[block];
      run_block({wave.start + span.start, span.size}, weights.slice_rows(span), grad_scores.slice_rows(span),
                block_team);
    });
    if (!grad_keys) return;
    const QueryRows rows = all_.slice(wave);
    matmul(grad_scores.transposed(), own(rows.query), own(grad_keys), !first, team);
    matmul(weights.transposed(), own(rows.grad_output), own(grad_values), !first, team);
  }

 private:
  Matrix own(const Matrix& x) const { return head_of(x, head_, heads_); }

  void run_block(Span span, const Matrix& weights, const Matrix& grad_scores, int team) const {
    const Index K = keys_.rows;
    const QueryRows rows = all_.slice(span), next = all_.slice(span_at(span.end(), span.size, all_.query.rows));
    // With a large codebook each head makes its own pass over the rows, and its columns are not consecutive.
    const bool whole_rows = heads_ == 1 || K * all_.query.columns <= Waves::kSmallCodebook;
    const auto ahead = [&](const Upcoming& upcoming) { return whole_rows ? upcoming.part(head_, heads_) : Upcoming(); };

    const ScratchMatrix shares(by_keys_ ? span.size : 1, K), grads(span.size, K);
    if (by_keys_) by_keys_->apply(own(rows.query), shares, team);
    by_values_->apply(own(rows.grad_output), grads, team, ahead({next.saved, rows.grad_query}));
    with_weight_type(weights, [&, saved = own(rows.saved)]<class T>() {
      for (Index r = 0; r < span.size; ++r) {
        float* row = shares.row(saved ? 0 : r);
        if (saved) load_row(saved, r, row);
        else exponentiate(row, scale_, row, K);
        softmax_backward(row, grads.row(r), scale_, weights.row<T>(r), grad_scores.row<T>(r), K);
      }
    });
    if (!to_query_) return;
    const ScratchMatrix sums(span.size, keys_.columns);
    const Matrix grad_query = own(rows.grad_query);
    to_query_->apply(grad_scores, sums, team, ahead({next.grad_output, next.query}));
    for (Index r = 0; r < span.size; ++r) store_row(sums.row(r), 1, grad_query, r);
  }

  QueryRows all_;
  Matrix keys_;
  Index head_, heads_;
  float scale_;
  DType weights_dtype_;
  std::optional<Multiplier> by_keys_, by_values_, to_query_;
};

}  // namespace

void attention_forward(Matrix query, Matrix keys, Matrix values, Index heads, float scale, Matrix output,
                       Pointer<float> log_partition, Pointer<Index> indices, Pointer<void> saved_weights, int threads) {
  const Index K = keys.rows, width = query.columns / heads;
  threads = threads_for((query.rows + 3) * K * (query.columns + 16 * heads), threads);
  const RowBlocks blocks(query.rows, keys, threads);
  const Centre centre(keys);
  const Centred centred_keys(keys, centre, nullptr, threads);
  const DType weights_dtype = weight_dtype(values.dtype);
  const Matrix saved = saved_matrix(saved_weights, query, heads * K);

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
      const Matrix head_saved = head_of(saved.slice_rows(span), head, heads);
      const Scratch<Softmax> softmaxes(span.size);

      const Upcoming next_rows(query.slice_rows(blocks[block + 1]), saved.slice_rows(span));
      by_keys[head]->apply(head_rows, scores, team, next_rows.part(head, heads));
      parallel_spans(span.size, 32 * K, team, [&](Span part) {
        for (Index r = part.start; r < part.end(); ++r) {
          if (fused && head > 0) add_row(scores.row(r), 1, products.row(r), K);
          softmaxes[r] = with_weight_type(
              weights, [&]<class T>() { return exponentiate(scores.row(r), scale, weights.row<T>(r), K); });
        }
      });
      by_values[head]->apply(weights, sums, team, Upcoming(output.slice_rows(span)).part(head, heads));
      for (Index r = 0; r < span.size; ++r) {
        store_row(sums.row(r), 1 / softmaxes[r].sum, head_output, r);
        if (saved) copy_row(weights, r, 1 / softmaxes[r].sum, head_saved, r);
        const float shift = !centre.far() ? 0 : with_type(query.dtype, [&]<class T>() {
          return scale * dot(head_rows.row<T>(r), centre.point() + head * width, width);
        });
        log_partition[(span.start + r) * heads + head] = softmaxes[r].peak + std::log(softmaxes[r].sum) + shift;
      }
    });
    if (fused) NearestSearch(rows, keys).from_products(rows, products, extents, nullptr, indices + span.start);
  });
}

void attention_backward(Matrix query, Matrix keys, Matrix values, Pointer<void> saved_weights, Matrix grad_output,
                        Index heads, float scale, Matrix grad_query, Matrix grad_keys, Matrix grad_values,
                        int threads) {
  const Index R = query.rows, K = keys.rows;
  threads = threads_for((R + 3) * K * (query.columns + 16 * heads), threads);
  const Centred centred_keys(keys, Centre(keys), nullptr, threads),
      centred_values(values, Centre(values), nullptr, threads);
  const QueryRows rows{query, saved_matrix(saved_weights, query, heads * K), grad_output, grad_query};

  if (!Waves::work_apart(R, keys, threads)) {  // A head at a time, whose keys and gradients stay in the cache.
    return parallel_teams(heads, threads, [&](Index head, int team) {
      const HeadGradient gradient(rows, centred_keys, centred_values, head, heads, scale, team);
      const Waves waves(R, head_of(keys, head, heads), 1, team);
      waves.for_each(0, [&](Span wave, bool first) { gradient.run(wave, first, grad_keys, grad_values, team); });
    });
  }

  std::vector<std::optional<HeadGradient>> gradients(heads);
  parallel_teams(heads, threads, [&](Index head, int team) {
    gradients[head].emplace(rows, centred_keys, centred_values, head, heads, scale, team);
  });
  const Waves waves(R, keys, threads, 1);
  const PartialSums key_sums(grad_keys, waves.parts), value_sums(grad_values, waves.parts);
  parallel_for(waves.parts, threads, [&](Index part) {
    waves.for_each(part, [&](Span wave, bool first) {
      for (const auto& gradient : gradients) gradient->run(wave, first, key_sums[part], value_sums[part], 1);
    });
  });
  key_sums.add_up(threads);
  value_sums.add_up(threads);
}

}  // namespace lasar::LASAR_ISA
