#include "nearest.h"

namespace lasar::LASAR_ISA {
namespace {

template <class T>
double exact_squared_distance(const float* x, const T* code, Index size) {
  Doubles low{}, high{};
  for_vectors(size, [&](Index i, auto lanes) LASAR_LAMBDA {
    const Floats a = load(x + i, lanes), b = load(code + i, lanes);
    const Doubles first = to_doubles<0>(a) - to_doubles<0>(b), second = to_doubles<1>(a) - to_doubles<1>(b);
    low += first * first, high += second * second;
  });
  double total = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) total += low[lane] + high[lane];
  return total;
}

}  // namespace

// Makes candidates of the codes whose value is not above `limit`.
void NearestSearch::collect(const float* values, float limit) {
  Index* candidates = candidates_;
  const Index codes = codes_.rows;
  Index count = 0;
  for (Index first = 0; first < codes; first += 64) {
    std::uint64_t passed = 0;
    const Index size = std::min<Index>(64, codes - first);
    for (Index k = 0; k < size; k += kLanes)
      passed |= std::uint64_t{not_above(load(values + first + k), splat(limit))} << k;
    for (passed &= low_bits(size); passed; passed &= passed - 1) candidates[count++] = first + std::countr_zero(passed);
  }
  count_ = count;
}

void NearestSearch::measure(const Index* candidates, Index count, float* distances) {
  measured_ += count;
  with_type(codes_.dtype, [&]<class T>() {
    const T** rows = reinterpret_cast<const T**>(rows_.data());
    for (Index i = 0; i < count; ++i) rows[i] = codes_.row<T>(candidates[i]);
    NoPrefetcher none;
    compare_tiles<SquaredDistance, 1>(row_.row(0), 0, rows, count, {0, x_.columns}, distances, 0, none);
  });
}

// No code whose float32 distance is above this can be as near as one whose distance is `least`.
float NearestSearch::distance_limit(float least) const {
  return least * (1 + 2 * row_rounding_bound(x_.columns)) + kUnderflow;
}

// The second sieve.
Index NearestSearch::remeasure(Index row, float square, const float* floors) {
  float* distances = distances_.row(0);
  load_row(x_, row, row_.row(0));
  if (count_ > 4) {
    // The true key of the likeliest code is a lower ceiling than any from the product, and rules out most others.
    const auto lower = [&](Index j, Index k) { return floors[j] < floors[k]; };

    measure(std::min_element(candidates_.data(), candidates_ + count_, lower), 1, distances);
    const float ceiling =
        (distance_limit(distances[0]) - square * (1 - row_rounding_bound(x_.columns)) + kUnderflow) / 2;
    count_ = std::remove_if(candidates_.data(), candidates_ + count_, [&](Index k) { return floors[k] > ceiling; }) -
             candidates_;
    if (count_ == 1) return candidates_[0];
  }
  measure(candidates_, count_, distances);
  const float limit = distance_limit(-max_in(distances, -1, count_));
  Index kept = 0;
  for (Index i = 0; i < count_; ++i) {
    candidates_[kept] = candidates_[i];
    kept += !(distances[i] > limit);
  }
  count_ = kept;
  return settle();
}

Index NearestSearch::from_bounds(Index row, float square, const float* floors, float ceiling) {
  collect(floors, ceiling);
  if (count_ == 1) return candidates_[0];
  if (count_ < kManyCandidates) return remeasure(row, square, floors);
  // Rows of padding repeat, and can be equally far from every code.
  const bool repeated =
      dear_row_ >= 0 && std::memcmp(x_.address(row), x_.address(dear_row_), x_.columns * size_of(x_.dtype)) == 0;
  if (!repeated) dear_row_ = row, dear_answer_ = remeasure(row, square, floors);
  return dear_answer_;
}

void NearestSearch::from_products(const Matrix& rows, const Matrix& products, const CodeExtents& codes,
                                  const bool* mask, Index* indices) {
  // Each step ends in a long reduction. Taking several rows through it at a time lets those overlap.
  constexpr Index kBatch = 8;
  const ScratchMatrix floors(kBatch, codes_.rows);
  for (Index first = 0; first < rows.rows; first += kBatch) {
    const Index count = std::min(kBatch, rows.rows - first);
    float squares[kBatch], ceilings[kBatch];
    for (Index i = 0; i < count; ++i) squares[i] = squared_norm(rows, first + i);
    for (Index i = 0; i < count; ++i) {
      const auto fetch = [row = products.row(first + i)](Index k, auto lanes)
                             LASAR_LAMBDA { return load(row + k, lanes); };
      ceilings[i] = bound_keys({squares[i]}, codes, rounding_bound(x_.columns), fetch, floors.row(i));
    }
    for (Index i = 0, row = first; i < count; ++i, ++row)
      indices[row] = mask && !mask[row] ? -1 : from_bounds(row, squares[i], floors.row(i), ceilings[i]);
  }
}

Index NearestSearch::from_distances(Index row, const float* distances) {
  collect(distances, distance_limit(-max_in(distances, -1, codes_.rows)));
  load_row(x_, row, row_.row(0));
  return settle();
}

// The last sieve.
Index NearestSearch::settle() {
  const float* x = row_.row(0);
  Index nearest = candidates_[0];
  if (count_ == 1 || std::isnan(dot(x, x, x_.columns))) return nearest;
  double least = std::numeric_limits<double>::quiet_NaN();
  for (Index i = 0; i < count_; ++i) {
    const double distance = with_type(
        codes_.dtype, [&]<class T>() { return exact_squared_distance(x, codes_.row<T>(candidates_[i]), x_.columns); });
    if (!std::isnan(distance) && !(distance >= least)) least = distance, nearest = candidates_[i];
  }
  return nearest;
}

}  // namespace lasar::LASAR_ISA
