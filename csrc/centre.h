// Moving the origin into a codebook. Distances and softmaxes stay the same, but products no longer cancel.
#pragma once

#include "rows.h"

namespace lasar::LASAR_ISA {

// A point among the codes. Any point is valid, so the mean of a few of them will do.
class Centre {
 public:
  explicit Centre(const Matrix& codes) : point_(codes.columns, 0) {
    constexpr Index kSamples = 16;
    const Index samples = std::min(codes.rows, kSamples);
    const auto row_of = [&](Index sample) { return share(codes.rows, sample, samples).start; };
    float squares[kSamples], sorted[kSamples];
    for (Index i = 0; i < samples; ++i) sorted[i] = squares[i] = std::fmin(squared_norm(codes, row_of(i)), kInfinity);

    // A huge or NaN code would drag the mean away from all the others.
    std::nth_element(sorted, sorted + samples / 2, sorted + samples);
    const auto typical = [limit = 16 * sorted[samples / 2]](float square) {
      return square <= limit && square < kInfinity;
    };
    const Index count = std::count_if(squares, squares + samples, typical);
    float mean_square = 0;
    for (Index i = 0; i < samples; ++i) {
      if (!typical(squares[i])) continue;
      with_type(codes.dtype, [&]<class T>() { add_row(codes.row<T>(row_of(i)), 1.0f / count, point_, codes.columns); });
      mean_square += squares[i] / count;
    }
    const float square = dot(point(), point(), codes.columns);
    far_ = square > 4 * (mean_square - square);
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
