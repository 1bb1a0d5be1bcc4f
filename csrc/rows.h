// Small operations on single rows.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace lasar::LASAR_ISA {

// A sum over a row, in four chains so that no addition waits for the last.
// `add(sum, offset, lanes)` returns the new sum.
template <class Add>
LASAR_INLINE float sum_over(Index size, const Add& add) {
  Floats sums[4] = {};
  Index start = 0;
  for (; start + 4 * kLanes <= size; start += 4 * kLanes) {
    LASAR_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = add(sums[i], start + i * kLanes, Whole{});
  }
  for_vectors(size - start, [&](Index i, auto lanes) LASAR_LAMBDA { sums[0] = add(sums[0], start + i, lanes); });
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class A, class B>
float dot(const A* a, const B* b, Index size) {
  return sum_over(size, [&](Floats sum, Index i, auto lanes)
                            LASAR_LAMBDA { return fma(load(a + i, lanes), load(b + i, lanes), sum); });
}

inline float squared_norm(const Matrix& x, Index row) {
  return with_type(x.dtype, [&]<class T>() {
    const T* source = x.row<T>(row);
    return sum_over(x.columns, [&](Floats sum, Index i, auto lanes) LASAR_LAMBDA {
      const Floats value = load(source + i, lanes);
      return fma(value, value, sum);
    });
  });
}

// 1 / max(‖x‖, 1e-12), as `F.normalize` scales a row.
constexpr float kLargestScale = 1e12f;
inline float unit_scale(float squared_norm) {
  const float norm = std::sqrt(squared_norm);
  return norm <= 1 / kLargestScale ? kLargestScale : 1 / norm;
}

// The scale as it enters the part of a gradient that lies along the row: a clamped norm has no such part.
inline float radial_scale(float scale) { return scale >= kLargestScale ? 0 : scale; }

template <class From, class To>
void scale_row(const From* source, float scale, To* target, Index size) {
  for_vectors(size,
              [&](Index i, auto lanes) LASAR_LAMBDA { store(target + i, scale * load(source + i, lanes), lanes); });
}

// target += scale · source
template <class From>
void add_row(const From* source, float scale, float* target, Index size) {
  for_vectors(size, [&](Index i, auto lanes) LASAR_LAMBDA {
    store(target + i, fma(scale, load(source + i, lanes), load(target + i, lanes)), lanes);
  });
}

template <class From>
void add_to_doubles(const From* source, double* target, Index size) {
#pragma omp simd
  for (Index i = 0; i < size; ++i) target[i] += source[i];
}

inline void load_row(const Matrix& x, Index row, float* target) {
  with_type(x.dtype, [&]<class T>() { scale_row(x.row<T>(row), 1, target, x.columns); });
}

inline void store_row(const float* source, float scale, const Matrix& out, Index row) {
  with_type(out.dtype, [&]<class T>() { scale_row(source, scale, out.row<T>(row), out.columns); });
}

// Calls `body` with pointers to a row of `a` and a row of `b`, each of its own type.
template <class Body>
decltype(auto) with_rows(const Matrix& a, Index i, const Matrix& b, Index j, const Body& body) {
  return with_type(a.dtype, [&]<class A>() {
    return with_type(b.dtype, [&]<class B>() { return body(a.row<A>(i), b.row<B>(j)); });
  });
}

inline void copy_row(const Matrix& x, Index from, float scale, const Matrix& out, Index to) {
  with_rows(x, from, out, to, [&](const auto* source, auto* target) { scale_row(source, scale, target, x.columns); });
}

inline void zero_row(const Matrix& out, Index row) {
  std::memset(out.address(row), 0, out.columns * size_of(out.dtype));
}

// A float32 copy of a matrix, with aligned rows.
inline ScratchMatrix float_copy(const Matrix& x) {
  ScratchMatrix copy(x.rows, x.columns);
  if (x.column_stride == 1) {
    for (Index row = 0; row < x.rows; ++row) load_row(x, row, copy.row(row));
    return copy;
  }
  const Matrix columns = x.transposed();
  const Scratch<float> values(x.rows);
  for (Index column = 0; column < x.columns; ++column) {
    load_row(columns, column, values);
    for (Index row = 0; row < x.rows; ++row) copy.row(row)[column] = values[row];
  }
  return copy;
}

// The largest of scale · row, passing over NaN.
inline float max_in(const float* row, float scale, Index size) {
  Floats best[2] = {splat(-kInfinity), splat(-kInfinity)};
  for_vectors(size, [&](Index i, auto lanes) LASAR_LAMBDA {
    const Floats latest = max(only(lanes, scale * load(row + i, lanes), best[0]), best[0]);
    best[0] = best[1], best[1] = latest;
  });
  return max_of(max(best[0], best[1]));
}

// A softmax before its division.
struct Softmax {
  float peak, sum;
};

// Stores exp(scale · score − peak). `weights` may be `scores`.
template <class T>
Softmax exponentiate(const float* scores, float scale, T* weights, Index size) {
  // The peak is found among the raw scores, so that only the small differences from it are scaled and rounded.
  const float sign = std::copysign(1.0f, scale), peak = sign * max_in(scores, sign, size);
  Floats sum{};
  for_vectors(size, [&](Index i, auto lanes) LASAR_LAMBDA {
    const Floats weight = only(lanes, exp(scale * (load(scores + i, lanes) - peak)));
    store(weights + i, weight, lanes);
    sum += weight;
  });
  return {scale * peak, sum_of(sum)};
}

}  // namespace lasar::LASAR_ISA
