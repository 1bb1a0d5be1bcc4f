// The steps between the matrix products of a dense contrast.
#include "kernels.h"
#include "rows.h"

namespace lasar::LASAR_ISA {
namespace {

enum Exclude { kNothing, kSelf, kPositives };

// A vector of one anchor's columns.
struct Columns {
  Floats logits, scales;  // The logits are −inf where excluded.
  Ints kept, positive;
};

class Block {
 public:
  Block(const Matrix& products, const float* scales, const float* column_scales, const Index* labels,
        const Index* column_labels, float temperature, Index first_row, int exclude)
      : products_(products),
        scales_(scales),
        column_scales_(column_scales),
        labels_(labels),
        temperature_(temperature),
        first_row_(first_row),
        exclude_(exclude),
        low_(products.columns),
        high_(products.columns) {
    for (Index m = 0; m < products.columns; ++m) low_[m] = column_labels[m], high_[m] = column_labels[m] >> 32;
  }

  float logit_scale(Index row) const { return scales_[row] / temperature_; }

  // Calls `body(offset, lanes, columns)` along a row.
  template <class Body>
  LASAR_INLINE void for_columns(Index row, const Body& body) const {
    const float *products = products_.row(row), *column_scales = column_scales_, scale = logit_scale(row);
    const std::int32_t *low = low_, *high = high_, own_low = labels_[row], own_high = labels_[row] >> 32;
    const Index self = exclude_ == kSelf ? first_row_ + row : -1;
    const bool without_positives = exclude_ == kPositives;
    for_vectors(products_.columns, [&](Index m, auto lanes) LASAR_LAMBDA {
      const Ints label_high = read<Ints>(high + m, lanes);
      const Ints same = ((read<Ints>(low + m, lanes) ^ own_low) | (label_high ^ own_high)) == 0;
      const Ints kept =
          only(lanes, without_positives ? ~(same | label_high >> 31) : lane_numbers() != std::int32_t(self - m));
      const Floats scales = load(column_scales + m, lanes);
      body(m, lanes,
           Columns{kept ? load(products + m, lanes) * scales * scale : splat(-kInfinity), scales, kept, same & kept});
    });
  }

 private:
  Matrix products_;
  const float *scales_, *column_scales_;
  const Index* labels_;
  float temperature_;
  Index first_row_;
  int exclude_;
  Scratch<std::int32_t> low_, high_;  // The halves of the column labels, which then compare a whole vector at a time.
};

}  // namespace

void row_scales(Matrix x, Pointer<float> scales, int threads) {
  parallel_spans(x.rows, 4 * x.columns, threads, [&](Span span) {
    for (Index row = span.start; row < span.end(); ++row) scales[row] = unit_scale(squared_norm(x, row));
  });
}

void reduce_block(Matrix products, Pointer<const float> scales, Pointer<const float> column_scales,
                  Pointer<const Index> labels, Pointer<const Index> column_labels, Pointer<const float> temperature,
                  Index first_row, int exclude, Pointer<float> log_partition, Pointer<float> positive,
                  Pointer<Index> counts, int threads) {
  const Block block(products, scales, column_scales, labels, column_labels, *temperature, first_row, exclude);
  parallel_spans(products.rows, 32 * products.columns, threads, [&](Span span) {
    const ScratchMatrix logits(1, products.columns);
    for (Index row = span.start; row < span.end(); ++row) {
      Floats peaks = splat(-kInfinity), positives{};
      Ints count{};
      block.for_columns(row, [&, target = logits.row(0)](Index m, auto, const Columns& columns) LASAR_LAMBDA {
        store(target + m, columns.logits);
        peaks = max(columns.logits, peaks);
        positives += columns.positive ? columns.logits : Floats{};
        count -= columns.positive;
      });
      const float peak = max_of(peaks), base = peak == -kInfinity ? 0 : peak;
      const float sum = sum_over(round_up(products.columns, kLanes), [&](Floats sum, Index m, auto) LASAR_LAMBDA {
        return sum + exp(load(logits.row(0) + m) - base);
      });
      log_partition[row] = base + std::log(sum);
      counts[row] = sum_of(count);
      positive[row] = sum_of(positives) / std::max<Index>(counts[row], 1);
    }
  });
}

void weigh_block(Matrix products, Pointer<const float> scales, Pointer<const float> column_scales,
                 Pointer<const Index> labels, Pointer<const Index> column_labels, Pointer<const float> temperature,
                 Index first_row, int exclude, Pointer<const float> log_partition, Pointer<const Index> counts,
                 Pointer<const float> grad_log_partition, Pointer<const float> grad_positive, Matrix weights,
                 Pointer<float> tilts, int threads) {
  const Block block(products, scales, column_scales, labels, column_labels, *temperature, first_row, exclude);
  parallel_spans(products.rows, 32 * products.columns, threads, [&](Span span) {
    with_type(weights.dtype, [&]<class T>() {
      for (Index row = span.start; row < span.end(); ++row) {
        const float base = log_partition[row], grad = grad_log_partition[row], scale = block.logit_scale(row);
        const Floats per_positive = splat(grad_positive[row] / std::max<Index>(counts[row], 1));
        Floats tilt{};
        block.for_columns(
            row, [&, target = weights.row<T>(row)](Index m, auto lanes, const Columns& columns) LASAR_LAMBDA {
              const Floats slope = fma(grad, exp(columns.logits - base), columns.positive ? per_positive : Floats{});
              store(target + m, columns.kept ? slope * columns.scales * scale : Floats{}, lanes);
              tilt += columns.kept ? slope * columns.logits : Floats{};
            });
        tilts[row] = sum_of(tilt);
      }
    });
  });
}

void project_rows(Matrix grad, Matrix x, Pointer<const float> scales, Matrix out, int threads) {
  parallel_spans(x.rows, 8 * x.columns, threads, [&](Span span) {
    with_type(x.dtype, [&]<class T>() {
      for (Index row = span.start; row < span.end(); ++row) {
        const float *sums = grad.row(row), scale = radial_scale(scales[row]);
        const T* source = x.row<T>(row);
        const float along = -dot(sums, source, x.columns) * scale;
        for_vectors(x.columns, [&, target = out.row<T>(row)](Index d, auto lanes) LASAR_LAMBDA {
          store(target + d, fma(along, scale * load(source + d, lanes), load(sums + d, lanes)), lanes);
        });
      }
    });
  });
}

}  // namespace lasar::LASAR_ISA
