// The gradient of an indexed contrast. For a row u that is paired with rows v, with s their scales, it is
//
//     s_u · (Σ grad · s_v · v − along · s_u · u),    along = Σ grad · cosine.
#include "direct.h"
#include "kernels.h"
#include "pairs.h"

namespace lasar::LASAR_ISA {
namespace {

struct Contrast {
  Matrix anchors, bank, grad_anchors, grad_bank;
  Pairs pairs;
  const float *grads, *cosines, *anchor_scales, *candidate_scales;
};

// The last step of the formula, for a vector of one row.
struct Projection {
  Projection(float scale, double along) : scale(scale), radial(-along * radial_scale(scale)) {}
  LASAR_INLINE Floats operator()(Floats sum, Floats u) const { return scale * fma(radial, u, sum); }

  float scale, radial;
};

// The gradient of one row at a time.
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
      const Projection project(scale, along_);
      const float* earlier = earlier_.row(0);

      combine([=, u = own_.row<U>(row), target = out_.row<U>(row)](Index, Index d, Floats sum, auto lanes)
                  LASAR_LAMBDA {
                    prefetch(u + d, 2 * kAhead), prefetch(target + d, 2 * kAhead);
                    store(target + d, project(sum + load(earlier + d), load(u + d, lanes)), lanes);
                  });
    });
    if (spilled_) zero_row(earlier_, 0);
    along_ = 0, spilled_ = false;
  }

 private:
  static constexpr Index kAhead = 1024;
  static constexpr Index kBatch = 16;  // The hardware prefetches only so many rows at once.

  template <class Finish>
  void combine(const Finish& finish) {
    const Matrix weights{weights_, DType::float32, 1, count_, count_};
    with_type(others_.dtype, [&]<class V>() {
      combine_rows<1>(weights, reinterpret_cast<const V* const*>(rows_), own_.columns, finish,
                      DistancePrefetcher(kAhead));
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

// Each side gathers the other's rows.
void gather_gradients(const Contrast& contrast, int threads) {
  const Matrix &anchors = contrast.anchors, &bank = contrast.bank, &grad_anchors = contrast.grad_anchors,
               &grad_bank = contrast.grad_bank;
  const Pairs& pairs = contrast.pairs;
  const float *grads = contrast.grads, *cosines = contrast.cosines;
  const Index C = pairs.per_anchor, D = anchors.columns;
  parallel_spans(grad_anchors.rows, 8 * C * D, threads, [&](Span span) {
    RowGradient gradient(anchors, bank, grad_anchors);
    for (Index a = span.start; a < span.end(); ++a) {
      pairs.for_each(a, [&](Index pair, Index row) {
        gradient.add(row, grads[pair], cosines[pair], contrast.candidate_scales[pair]);
      });
      gradient.finish(a, contrast.anchor_scales[a]);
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
        gradient.add(a, grads[pair], cosines[pair], contrast.anchor_scales[a]);
      }
      gradient.finish(row, groups.size(row) > 0 ? contrast.candidate_scales[chosen[0]] : 0);
    }
  });
}

// By dense products with a matrix of weights. These read every row, so it declines, and returns false, where NaN or
// infinity could leak out of a row through a weight of zero.
bool multiply_gradients(const Contrast& contrast, int threads) {
  const Matrix &anchors = contrast.anchors, &bank = contrast.bank;
  const Scratch<float> anchor_scales(anchors.rows), bank_scales(bank.rows);
  row_scales(anchors, {anchor_scales}, threads);
  row_scales(bank, {bank_scales}, threads);
  const auto finite = [](const float* scales, Index count) {
    return std::all_of(scales, scales + count, [](float scale) { return scale > 0; });
  };
  if (!finite(anchor_scales, anchors.rows) || !finite(bank_scales, bank.rows)) return false;

  const ScratchMatrix bank_sums(contrast.grad_bank.rows, bank.columns);
  for (Index first = 0; first < anchors.rows; first += Pairs::kDenseRows) {
    const Span block = span_at(first, Pairs::kDenseRows, anchors.rows);
    const ScratchMatrix weights(block.size, bank.rows,
                                bank.dtype == anchors.dtype ? weight_dtype(bank.dtype) : DType::float32);
    parallel_spans(block.size, 64 * contrast.pairs.per_anchor, threads, [&](Span span) {
      const Scratch<float> sums(bank.rows);
      for (Index r = span.start; r < span.end(); ++r) {
        std::fill_n(sums.data(), bank.rows, 0);
        contrast.pairs.for_each(first + r,
                                [&](Index pair, Index row) { sums[row] += contrast.grads[pair] * bank_scales[row]; });
        store_row(sums, anchor_scales[first + r], weights, r);
      }
    });
    if (contrast.grad_bank) matmul(weights.transposed(), anchors.slice_rows(block), bank_sums, first > 0, threads);
    if (!contrast.grad_anchors) continue;
    const ScratchMatrix sums(block.size, bank.columns);
    matmul(weights, bank, sums, false, threads);
    project_rows(sums, anchors.slice_rows(block), {anchor_scales + first}, contrast.grad_anchors.slice_rows(block),
                 threads);
  }
  if (contrast.grad_bank) project_rows(bank_sums, bank, {bank_scales}, contrast.grad_bank, threads);
  return true;
}

// Where rows of the bank recur, gathers are bound by the last cache. With few anchors, a narrow slice of them and of
// their gradient fits the second cache instead, and one pass along the same slice of the bank gives both gradients.
class Sweep {
 public:
  static constexpr Index kWidth = 128;

  static bool pays(const Contrast& contrast, int threads) {
    const Index slices = ceil_div(contrast.bank.columns, kWidth);
    return contrast.grad_anchors && contrast.anchors.rows <= 768 && contrast.pairs.count >= 2 * contrast.bank.rows &&
           slices >= 4 * threads;
  }

  explicit Sweep(const Contrast& contrast)
      : contrast_(contrast),
        links_(contrast.pairs.count),
        rows_(contrast.bank.rows),
        anchor_along_(contrast.anchors.rows, 0) {
    const Groups groups = contrast.pairs.by_row();
    Link* link = links_;
    for (Index row = 0; row < contrast.bank.rows; ++row) {
      double along = 0;
      float scale = 0;
      for (Index i = 0; i < groups.size(row); ++i) {
        const Index pair = groups.items(row)[i], a = contrast.pairs.anchor(pair);
        const float grad = contrast.grads[pair];
        scale = contrast.candidate_scales[pair];
        *link++ = {std::int32_t(a * kWidth), grad * contrast.anchor_scales[a], grad * scale};
        along += grad * contrast.cosines[pair], anchor_along_[a] += grad * contrast.cosines[pair];
      }
      rows_[row] = {groups.size(row), {scale, along}};
    }
  }

  void run(Span columns) const {
    const Matrix anchors = contrast_.anchors.slice_columns(columns),
                 grad = contrast_.grad_anchors.slice_columns(columns);
    const Scratch<float> values(anchors.rows * kWidth, 0), sums(anchors.rows * kWidth, 0);
    for (Index a = 0; a < anchors.rows; ++a) load_row(anchors, a, values + a * kWidth);
    with_type(contrast_.bank.dtype, [&]<class T>() {
      if (columns.size == kWidth) along_bank<T>(columns, values, sums, [](Index) { return Whole{}; });
      else
        along_bank<T>(columns, values, sums, [=](Index d) { return Part{int(span_at(d, kLanes, columns.size).size)}; });
    });
    for (Index a = 0; a < anchors.rows; ++a) {
      float* sum = sums + a * kWidth;
      if (contrast_.pairs.row(a * contrast_.pairs.per_anchor) >= 0) {
        const Projection project(contrast_.anchor_scales[a], anchor_along_[a]);
        for (Index d = 0; d < kWidth; d += kLanes)
          store(sum + d, project(load(sum + d), load(values + a * kWidth + d)));
      }
      store_row(sum, 1, grad, a);
    }
  }

 private:
  struct Link {
    std::int32_t offset;  // Of the anchor in the slice.
    float to_row, to_anchor;
  };
  struct Row {
    Index links;
    Projection project;
  };

  template <class T, class LanesAt>
  void along_bank(Span columns, const float* anchors, float* anchor_sums, const LanesAt lanes_at) const {
    constexpr int kVectors = kRegisters / 4;
    constexpr Index kRowsAhead = 8;
    const Matrix bank = contrast_.bank.slice_columns(columns), grad = contrast_.grad_bank.slice_columns(columns);
    const Link* links = links_;
    for (Index row = 0; row < bank.rows; links += rows_[row++].links) {
      for (Index line = 0; line < columns.size; line += kCacheLine / sizeof(T)) {
        const Index ahead = std::min(row + kRowsAhead, bank.rows - 1);
        prefetch(bank.row<T>(ahead) + line);
        if (grad) prefetch(grad.row<T>(ahead) + line);
      }
      const auto [count, project] = rows_[row];
      if (count == 0 && grad) zero_row(grad, row);
      for (Index start = 0; start < columns.size && count > 0; start += kVectors * kLanes) {
        Floats u[kVectors], sums[kVectors] = {};
        LASAR_UNROLL
        for (int v = 0; v < kVectors; ++v)
          u[v] = load(bank.row<T>(row) + start + v * kLanes, lanes_at(start + v * kLanes));
        for (Index i = 0; i < count; ++i) {
          const auto [offset, to_row, to_anchor] = links[i];
          LASAR_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Index at = offset + start + v * kLanes;
            sums[v] = fma(to_row, load(anchors + at), sums[v]);
            store(anchor_sums + at, fma(to_anchor, u[v], load(anchor_sums + at)));
          }
        }
        if (!grad) continue;
        LASAR_UNROLL
        for (int v = 0; v < kVectors; ++v)
          store(grad.row<T>(row) + start + v * kLanes, project(sums[v], u[v]), lanes_at(start + v * kLanes));
      }
    }
  }

  const Contrast& contrast_;
  Scratch<Link> links_;  // The pairs, in the order of the bank.
  Scratch<Row> rows_;
  Scratch<double> anchor_along_;
};

}  // namespace

void indexed_backward(Matrix anchors, Matrix bank, Pointer<const Index> candidates, Pointer<const float> grad_cosines,
                      Matrix cosines, Pointer<const float> anchor_scales, Pointer<const float> candidate_scales,
                      Matrix grad_anchors, Matrix grad_bank, int threads) {
  const Contrast contrast{anchors,
                          bank,
                          grad_anchors,
                          grad_bank,
                          Pairs(candidates, anchors.rows, cosines.columns, bank.rows),
                          grad_cosines,
                          cosines.row(0),
                          anchor_scales,
                          candidate_scales};
  threads = threads_for(8 * (contrast.pairs.count + grad_bank.rows) * bank.columns, threads);
  if (contrast.pairs.nearly_all(anchors, bank) && multiply_gradients(contrast, threads)) return;
  if (!Sweep::pays(contrast, threads)) return gather_gradients(contrast, threads);
  const Sweep sweep(contrast);
  parallel_spans(ceil_div(bank.columns, Sweep::kWidth), contrast.pairs.count * Sweep::kWidth, threads,
                 [&](Span slices) {
                   for (Index slice = slices.start; slice < slices.end(); ++slice)
                     sweep.run(span_at(slice * Sweep::kWidth, Sweep::kWidth, bank.columns));
                 });
}

}  // namespace lasar::LASAR_ISA
