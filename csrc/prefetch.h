// Fetching the memory that comes next during arithmetic, a little at each step, so that neither waits for the other.
#pragma once

#include "simd.h"

namespace lasar::LASAR_ISA {

constexpr Index kCacheLine = 64;

// Into the second cache. The address may lie outside any tensor: a prefetch never faults.
LASAR_INLINE void prefetch(const void* base, std::uintptr_t bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes), 0, 2);
}

// A kernel tells its prefetcher of each step of its inner loop, and of each vector that it reads from the many rows.
struct NoPrefetcher {
  LASAR_INLINE void step() {}
  LASAR_INLINE void reading(const void*) {}
};

// Fetches what lies a fixed distance past each read: for kernels with too little arithmetic to spread it over.
struct DistancePrefetcher : NoPrefetcher {
  explicit DistancePrefetcher(Index bytes) : bytes(bytes) {}
  LASAR_INLINE void reading(const void* address) { prefetch(address, bytes); }

  Index bytes;
};

// Fetches a range at an even pace.
struct Prefetcher : NoPrefetcher {
  Prefetcher(const void* start, Index bytes, Index steps)
      : address(reinterpret_cast<std::uintptr_t>(start)),
        bytes_per_step(std::min(ceil_div(bytes, std::max<Index>(steps, 1)), kCacheLine)) {}

  LASAR_INLINE void step() {
    prefetch(nullptr, address);
    address += bytes_per_step;
  }

  std::uintptr_t address, bytes_per_step;
};

// Up to two blocks of consecutive rows that will be read or written after a matrix product, which fetches them.
class Upcoming {
 public:
  Upcoming(const Matrix& first = {}, const Matrix& second = {}) : ranges_{range_of(first), range_of(second)} {}

  // One of `parts` equal parts of each block.
  Upcoming part(Index part, Index parts) const {
    Upcoming result = *this;
    for (Range& range : result.ranges_) {
      const Span span = share(range.bytes, part, parts);
      range = {range.start + span.start, span.size};
    }
    return result;
  }

  // Spreads the fetching over a product of `steps` steps.
  void pace(Index steps) {
    bytes_per_step_ = Prefetcher(nullptr, ranges_[0].bytes + ranges_[1].bytes, steps).bytes_per_step;
  }

  // For the next `steps` steps. With nothing left to fetch, it stays at `idle`.
  Prefetcher take(Index steps, const void* idle) {
    Range& range = ranges_[ranges_[0].bytes == 0];
    const Index bytes = std::min(range.bytes, steps * bytes_per_step_);
    Prefetcher prefetcher(bytes ? range.start : idle, bytes ? bytes_per_step_ : 0, 1);
    range = {range.start + bytes, range.bytes - bytes};
    return prefetcher;
  }

 private:
  struct Range {
    const char* start;
    Index bytes;
  };
  static Range range_of(const Matrix& x) {
    return {static_cast<const char*>(x.data), x.rows * x.columns * size_of(x.dtype)};
  }

  Range ranges_[2];
  Index bytes_per_step_ = 0;
};

}  // namespace lasar::LASAR_ISA
