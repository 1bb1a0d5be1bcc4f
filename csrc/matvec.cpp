// A linear map of a few rows, where reading the weight is all the work.
#include "direct.h"
#include "kernels.h"

namespace lasar::LASAR_ISA {

// Group g of `x` [R,G,D] meets the g-th of G equal blocks of the weight's rows.
void matvec(Pointer<void> x, Matrix weight, Matrix bias, Index groups, Matrix output, int threads) {
  const Index D = weight.columns, per_group = weight.rows / groups;
  const Matrix rows{x, output.dtype, output.rows, groups * D, groups * D};
  parallel_spans(weight.rows, (rows.rows + 3) * D, threads, [&](Span span) {
    const ScratchMatrix sums(rows.rows, span.size), offsets = float_copy(bias.slice_columns(span));
    for (Index start = span.start, size; start < span.end(); start += size) {
      size = std::min(span.end() - start, per_group - start % per_group);
      matmul(rows.slice_columns({start / per_group * D, D}), weight.slice_rows({start, size}).transposed(),
             sums.slice_columns({start - span.start, size}), false, 1);
    }
    for (Index r = 0; r < rows.rows; ++r) {
      if (bias) add_row(offsets.row(0), 1, sums.row(r), span.size);
      store_row(sums.row(r), 1, output.slice_columns(span), r);
    }
  });
}

}  // namespace lasar::LASAR_ISA
