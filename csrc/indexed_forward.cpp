// InfoNCE of each anchor against its own candidates in a bank.
#include "direct.h"
#include "kernels.h"
#include "pairs.h"

namespace lasar::LASAR_ISA {
namespace {

// Stores the dot product and the row's scale for each of the pairs that have chosen one row of the bank.
template <class Anchor, class Row>
void measure_row(const Matrix& anchors, const Matrix& bank, const Pairs& pairs, Index row, const Index* chosen,
                 Index count, float* products, float* scales) {
  constexpr bool kPaired = kHasBfloat16 && std::is_same_v<Anchor, Bfloat16> && std::is_same_v<Row, Bfloat16>;
  using Measure = std::conditional_t<kPaired, Bfloat16Dot, Dot>;
  constexpr Index kBatch = 16;
  if (count == 0) return;
  const Index D = bank.columns;
  const float scale = unit_scale(squared_norm(bank, row));
  Prefetcher next_row(bank.row<Row>(row + 1), D * sizeof(Row), compare_steps(1, count, D * kLanes / Measure::kStep));
  for (Index first = 0; first < count; first += kBatch) {
    const Index size = std::min(kBatch, count - first), *batch = chosen + first;
    const Anchor* rows[kBatch];
    float dots[kBatch];
    for (Index i = 0; i < size; ++i) rows[i] = anchors.row<Anchor>(pairs.anchor(batch[i]));
    compare_tiles<Measure, 1>(bank.row<Row>(row), 0, rows, size, {0, D}, dots, 0, next_row);
    for (Index i = 0; i < size; ++i) products[batch[i]] = dots[i], scales[batch[i]] = scale;
  }
}

// The same for all pairs, picked from the products of blocks of anchors with the whole bank.
void measure_densely(const Matrix& anchors, const Matrix& bank, const Pairs& pairs, float* products, float* scales,
                     int threads) {
  const Scratch<float> bank_scales(bank.rows);
  row_scales(bank, {bank_scales}, threads);
  for (Index first = 0; first < anchors.rows; first += Pairs::kDenseRows) {
    const Span block = span_at(first, Pairs::kDenseRows, anchors.rows);
    const ScratchMatrix all(block.size, bank.rows);
    matmul(anchors.slice_rows(block), bank.transposed(), all, false, threads);
    parallel_spans(block.size, 64 * pairs.per_anchor, threads, [&](Span span) {
      for (Index r = span.start; r < span.end(); ++r)
        pairs.for_each(first + r, [&](Index pair, Index row) {
          products[pair] = all.row(r)[row], scales[pair] = bank_scales[row];
        });
    });
  }
}

// Turns an anchor's cosines into its loss and slopes. The positive's logit is the origin, and the weights of the
// others are summed apart from it, so that a small loss keeps its digits.
float anchor_loss(const Pairs& pairs, Index anchor, const float* cosines, float temperature, float others,
                  float* slopes) {
  const Index C = pairs.per_anchor;
  for (Index c = 1; c < C; ++c)
    slopes[c] = pairs.row(anchor * C + c) >= 0 ? (cosines[c] - cosines[0]) / temperature : -kInfinity;
  slopes[0] = others - cosines[0] / temperature;
  const float peak = std::max(max_in(slopes, 1, C), 0.0f);
  const float rest = sum_over(C, [&](Floats sum, Index c, auto lanes) LASAR_LAMBDA {
    const Floats weights = only(lanes, exp(load(slopes + c, lanes) - peak));
    store(slopes + c, weights, lanes);
    return sum + weights;
  });
  const float own = std::exp(-peak);
  slopes[0] = -rest;
  scale_row(slopes, 1 / ((own + rest) * temperature), slopes, C);
  return peak == 0 ? std::log1p(rest) : peak + std::log(own + rest);
}

}  // namespace

void indexed_forward(Matrix anchors, Matrix bank, Pointer<const float> temperature, Pointer<const float> others,
                     Pointer<const Index> candidates, Pointer<float> losses, Pointer<float> slopes, Matrix cosines,
                     Pointer<float> anchor_scales, Pointer<float> candidate_scales, int threads) {
  const Index A = anchors.rows, C = cosines.columns, D = anchors.columns;
  const Pairs pairs(candidates, A, C, bank.rows);
  float* products = cosines.row(0);

  if (pairs.nearly_all(anchors, bank)) {
    measure_densely(anchors, bank, pairs, products, candidate_scales, threads);
  } else if (pairs.count >= 2 * bank.rows) {  // Rows of the bank recur, so each is read once, for all its pairs.
    const Groups groups = pairs.by_row();
    parallel_spans(bank.rows, 8 * D * (pairs.count / bank.rows), threads, [&](Span rows) {
      with_rows(anchors, 0, bank, 0, [&]<class U, class V>(const U*, const V*) {
        for (Index row = rows.start; row < rows.end(); ++row)
          measure_row<U, V>(anchors, bank, pairs, row, groups.items(row), groups.size(row), products, candidate_scales);
      });
    });
  } else {
    parallel_spans(A, 16 * C * D, threads, [&](Span span) {
      for (Index a = span.start; a < span.end(); ++a) {
        pairs.for_each(a, [&](Index pair, Index row) {
          products[pair] = with_rows(anchors, a, bank, row, [&](auto* u, auto* v) { return dot(u, v, D); });
          candidate_scales[pair] = unit_scale(squared_norm(bank, row));
        });
      }
    });
  }

  parallel_spans(A, 8 * D + 256 * C, threads, [&](Span span) {
    for (Index a = span.start; a < span.end(); ++a) {
      const bool counted = pairs.row(a * C) >= 0;
      anchor_scales[a] = counted ? unit_scale(squared_norm(anchors, a)) : 0;
      for (Index pair = a * C; pair < (a + 1) * C; ++pair) {
        if (pairs.row(pair) >= 0) products[pair] = products[pair] * anchor_scales[a] * candidate_scales[pair];
        else products[pair] = candidate_scales[pair] = slopes[pair] = 0;
      }
      losses[a] = counted ? anchor_loss(pairs, a, products + a * C, *temperature, others ? others[a] : -kInfinity,
                                        slopes + a * C)
                          : 0;
    }
  });
}

}  // namespace lasar::LASAR_ISA
