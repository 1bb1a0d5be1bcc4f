// InfoNCE of each anchor against its own candidates in a bank. A pair is an anchor and one of its candidates.
#include "direct.h"
#include "kernels.h"

namespace lasar::LASAR_ISA {
namespace {

class Pairs {
 public:
  Pairs(const Index* candidates, Index anchors, Index per_anchor, Index bank_rows)
      : count(anchors * per_anchor), per_anchor(per_anchor), bank_rows_(bank_rows), rows_(count) {
    const auto in_bank = [=](Index row) { return row >= 0 && row < bank_rows; };
    Index* rows = rows_;
    for (Index first = 0; first < anchors * per_anchor; first += per_anchor) {
      for (Index pair = first; pair < first + per_anchor; ++pair)
        rows[pair] = in_bank(candidates[first]) && in_bank(candidates[pair]) ? candidates[pair] : -1;
    }
  }

  const Index count, per_anchor;

  Index anchor(Index pair) const { return pair / per_anchor; }

  // The pair's row of the bank, or −1 if it is absent or its anchor has no positive.
  Index row(Index pair) const { return rows_[pair]; }

  Groups by_row() const { return {rows_, count, bank_rows_}; }

 private:
  Index bank_rows_;
  Scratch<Index> rows_;
};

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

// The gradient of one row u: scale · (Σ weight · v − along · radial scale · u), over the rows v that it is paired with.
class RowGradient {
 public:
  RowGradient(const Matrix& own, const Matrix& others, const Matrix& out)
      : own_(own), others_(others), out_(out), earlier_(1, own.columns) {
    zero_row(earlier_, 0);
  }

  void add(Index other, float grad, float cosine, float other_scale) {
    if (count_ == kBatch) {
      combine(Into(earlier_, true));
      spilled_ = true;
    }
    rows_[count_] = others_.address(other), weights_[count_++] = grad * other_scale;
    along_ += grad * cosine;
  }

  void finish(Index row, float scale) {
    if (count_ == 0) return zero_row(out_, row);
    with_type(own_.dtype, [&]<class U>() {
      const float radial = -along_ * radial_scale(scale), *earlier = earlier_.row(0);
      combine([=, u = own_.row<U>(row), target = out_.row<U>(row)](Index, Index d, Floats sum, auto lanes)
                  LASAR_LAMBDA {
                    store(target + d, scale * fma(radial, load(u + d, lanes), sum + load(earlier + d)), lanes);
                  });
    });
    if (spilled_) zero_row(earlier_, 0);
    along_ = 0, spilled_ = false;
  }

 private:
  static constexpr Index kBatch = 16;  // The hardware prefetches only so many rows at once.

  template <class Finish>
  void combine(const Finish& finish) {
    const Matrix weights{weights_, DType::float32, 1, count_, count_};
    with_type(others_.dtype, [&]<class V>() {
      combine_rows<1>(weights, reinterpret_cast<const V* const*>(rows_), own_.columns, finish);
    });
    count_ = 0;
  }

  Matrix own_, others_, out_;
  ScratchMatrix earlier_;  // The sum of this row's earlier batches.
  float weights_[kBatch];
  const void* rows_[kBatch];
  Index count_ = 0;
  double along_ = 0;
  bool spilled_ = false;
};

}  // namespace

void indexed_forward(Matrix anchors, Matrix bank, Pointer<const float> temperature, Pointer<const float> others,
                     Pointer<const Index> candidates, Pointer<float> losses, Pointer<float> slopes, Matrix cosines,
                     Pointer<float> anchor_scales, Pointer<float> candidate_scales, int threads) {
  const Index A = anchors.rows, C = cosines.columns, D = anchors.columns;
  const Pairs pairs(candidates, A, C, bank.rows);
  float* products = cosines.row(0);

  // Measures a row of the bank against the anchors of some pairs, reading it from memory once.
  const auto measure = [&](Index row, const Index* chosen, Index count) {
    const float scale = unit_scale(squared_norm(bank, row));
    for (Index i = 0; i < count; ++i) {
      const Index pair = chosen[i];
      candidate_scales[pair] = scale;
      products[pair] =
          with_rows(anchors, pairs.anchor(pair), bank, row, [&](const auto* a, const auto* b) { return dot(a, b, D); });
    }
  };
  if (bank.rows < pairs.count) {  // Rows recur, so visit each once.
    const Groups groups = pairs.by_row();
    parallel_spans(bank.rows, 8 * D * (pairs.count / bank.rows), threads, [&](Span rows) {
      for (Index row = rows.start; row < rows.end(); ++row)
        if (groups.size(row) > 0) measure(row, groups.items(row), groups.size(row));
    });
  } else {
    parallel_spans(pairs.count, 16 * D, threads, [&](Span span) {
      for (Index pair = span.start; pair < span.end(); ++pair)
        if (pairs.row(pair) >= 0) measure(pairs.row(pair), &pair, 1);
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

void indexed_backward(Matrix anchors, Matrix bank, Pointer<const Index> candidates, Pointer<const float> grad_cosines,
                      Matrix cosines, Pointer<const float> anchor_scales, Pointer<const float> candidate_scales,
                      Matrix grad_anchors, Matrix grad_bank, int threads) {
  const Index A = anchors.rows, C = cosines.columns, D = anchors.columns;
  const Pairs pairs(candidates, A, C, bank.rows);
  const float* cosine = cosines.row(0);

  parallel_spans(grad_anchors.rows, 8 * C * D, threads, [&](Span span) {
    RowGradient gradient(anchors, bank, grad_anchors);
    for (Index a = span.start; a < span.end(); ++a) {
      for (Index pair = a * C; pair < (a + 1) * C; ++pair)
        if (pairs.row(pair) >= 0)
          gradient.add(pairs.row(pair), grad_cosines[pair], cosine[pair], candidate_scales[pair]);
      gradient.finish(a, anchor_scales[a]);
    }
  });

  if (!grad_bank) return;
  const Groups groups = pairs.by_row();
  parallel_spans(bank.rows, 8 * D * (1 + pairs.count / bank.rows), threads, [&](Span rows) {
    RowGradient gradient(bank, anchors, grad_bank);
    for (Index row = rows.start; row < rows.end(); ++row) {
      const Index* chosen = groups.items(row);
      for (Index i = 0; i < groups.size(row); ++i) {
        const Index pair = chosen[i], a = pairs.anchor(pair);
        gradient.add(a, grad_cosines[pair], cosine[pair], anchor_scales[a]);
      }
      gradient.finish(row, groups.size(row) > 0 ? candidate_scales[chosen[0]] : 0);
    }
  });
}

}  // namespace lasar::LASAR_ISA
