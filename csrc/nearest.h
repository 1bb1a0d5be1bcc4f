// The exact nearest code, from inexact dot products. docs/native.md proves the bounds.
//
// A row x is nearest to the code e with the least key ‖e‖²/2 − x·e. Three sieves, each finer and dearer than the last,
// drop only codes that provably are not nearest: the key from a matrix product, the distance in float32, and the
// distance in float64. Every test is written so that NaN and infinity keep a code for the next sieve.
#pragma once

#include "direct.h"

namespace lasar::LASAR_ISA {

// A bound on the relative error of a float32 sum whose longest chain has `terms` terms, with room for the few
// roundings before and after it.
inline float rounding_bound(Index terms) { return terms < 1 << 20 ? (terms + 32) * 0x1p-23f : kInfinity; }

// The same for a sum along a row, which each lane shares.
inline float row_rounding_bound(Index size) { return rounding_bound(size / kLanes); }

// More than everything that can underflow in a sum of squares.
constexpr float kUnderflow = 0x1p-80f;

// An upper bound on a norm, from its square as computed. Infinite where a product of two might overflow.
inline float norm_bound(float square, Index size) {
  return square < 0x1p120f ? std::sqrt(square + kUnderflow) * (1 + row_rounding_bound(size)) : kInfinity;
}

// What the first sieve knows of a row or code: its computed squared norm, and a bound on the norm of the difference
// between it and what entered the product.
struct Extent {
  float square, error = 0;
};

struct CodeExtents {
  explicit CodeExtents(Index count) : half_squares(count), norms(count), errors(count) {}

  // For codes that enter the product as they are.
  CodeExtents(const Matrix& codes, int threads) : CodeExtents(codes.rows) {
    parallel_spans(codes.rows, 4 * codes.columns, threads, [&](Span span) {
      for (Index k = span.start; k < span.end(); ++k) set(k, {squared_norm(codes, k)}, codes.columns);
    });
  }

  void set(Index k, Extent extent, Index size) const {
    half_squares[k] = extent.square / 2, norms[k] = norm_bound(extent.square, size), errors[k] = extent.error;
  }

  Scratch<float> half_squares, norms, errors;
};

// One thread's search among `codes`, a row of `x` at a time. Both are the caller's own values, not centred.
class NearestSearch {
 public:
  NearestSearch(const Matrix& x, const Matrix& codes)
      : x_(x),
        codes_(codes),
        row_(1, x.columns),
        distances_(1, codes.rows),
        candidates_(codes.rows),
        rows_(codes.rows) {}

  // The first sieve. `products(k, lanes)` is a vector of dot products of a row with the codes from k on, summed with a
  // relative error of at most `rounding`. Stores a floor under each code's key, and returns a ceiling over the least.
  template <class Products>
  LASAR_INLINE float bound_keys(Extent extent, const CodeExtents& codes, float rounding, const Products& products,
                                float* floors) const {
    const float norm = norm_bound(extent.square, x_.columns), own_rounding = row_rounding_bound(x_.columns);
    const Floats per_norm = splat(extent.error + rounding * norm), per_error = splat(norm + extent.error);
    const float *half_squares = codes.half_squares, *norms = codes.norms, *errors = codes.errors;

    Floats ceilings = splat(-kInfinity);  // Negated, like the keys.
    for_vectors(codes_.rows, [&](Index k, auto lanes) LASAR_LAMBDA {
      const Floats closeness = products(k, lanes) - load(half_squares + k, lanes), code_norm = load(norms + k, lanes);
      const Floats radius = fma(code_norm, fma(own_rounding, code_norm, per_norm), per_error * load(errors + k, lanes));
      ceilings = max(only(lanes, closeness - radius, ceilings), ceilings);
      store(floors + k, -closeness - radius);
    });
    return -max_of(ceilings);
  }

  // From the results of `bound_keys` and the row's computed squared norm.
  Index from_bounds(Index row, float square, const float* floors, float ceiling);

  // For all rows that `mask` keeps, from the floating-point product of `rows`, which may be centred, with the codes.
  void from_products(const Matrix& rows, const Matrix& products, const CodeExtents& codes, const bool* mask,
                     Index* indices);

  // From the row's float32 squared distance to every code.
  Index from_distances(Index row, const float* distances);

  // How many codes the first sieve has let through to be measured, over all rows.
  Index measured() const { return measured_; }

 private:
  static constexpr Index kManyCandidates = 32;

  void collect(const float* values, float limit);
  Index remeasure(Index row, float square, const float* floors);
  void measure(const Index* candidates, Index count, float* distances);
  float distance_limit(float least) const;
  Index settle();

  Matrix x_, codes_;
  ScratchMatrix row_, distances_;  // The row in float32, and its distance to each candidate.
  Scratch<Index> candidates_;      // In ascending order.
  Scratch<const void*> rows_;
  Index count_ = 0, measured_ = 0;
  Index dear_row_ = -1, dear_answer_ = 0;  // The last row with many candidates.
};

}  // namespace lasar::LASAR_ISA
