// Moving the origin into a codebook. Distances and softmaxes stay the same, but products no longer cancel.
#pragma once

#include "rows.h"

namespace lasar::LASAR_ISA {

// A point among the codes. Any point is valid, so the mean of a few of them will do.
class Centre {
 public:
  explicit Centre(const Matrix& codes) : point_(codes.columns, 0) {
    const Index samples = std::min<Index>(codes.rows, 16);
    float mean_square = 0;
    for (Index sample = 0; sample < samples; ++sample) {
      const Index row = share(codes.rows, sample, samples).start;
      with_type(codes.dtype, [&]<class T>() { add_row(codes.row<T>(row), 1.0f / samples, point_, codes.columns); });
      mean_square += squared_norm(codes, row) / samples;
    }
    const float square = dot(point(), point(), codes.columns);
    if (!std::isfinite(mean_square)) std::fill_n(point_.data(), codes.columns, 0);
    else far_ = square > 4 * (mean_square - square);
  }

  const float* point() const { return point_; }

  // Whether it lies so far from the origin, compared with the spread of the codes, that products lose digits.
  bool far() const { return far_; }

 private:
  Scratch<float> point_;
  bool far_ = false;
};

// Rows as a product should see them: in float32 and less the centre if that is far, and zero where `mask` drops them.
// Where neither applies, nothing is copied.
class Centred : public Matrix {
 public:
  Centred(const Matrix& x, const Centre& centre, const bool* mask, int threads)
      : Matrix(x),
        copy_(centre.far() || (mask && std::count(mask, mask + x.rows, false)) ? x.rows : 0, x.columns,
              dtype_of(x, centre)) {
    if (!copy_) return;
    Matrix::operator=(copy_);
    parallel_spans(rows, 8 * columns, threads, [&](Span span) {
      for (Index r = span.start; r < span.end(); ++r) {
        if (mask && !mask[r]) {
          zero_row(copy_, r);
        } else if (centre.far()) {
          load_row(x, r, copy_.row(r));
          add_row(centre.point(), -1, copy_.row(r), columns);
        } else {
          std::memcpy(copy_.address(r), x.address(r), columns * size_of(dtype));
        }
      }
    });
  }

  static DType dtype_of(const Matrix& x, const Centre& centre) { return centre.far() ? DType::float32 : x.dtype; }

 private:
  ScratchMatrix copy_;
};

}  // namespace lasar::LASAR_ISA
