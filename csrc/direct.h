// Products of a few rows with many, read where they lie: where each is used only a few times, packing cannot pay.
// The many rows come as a list of pointers, which makes masks and gathers free.
#pragma once

#include "prefetch.h"
#include "rows.h"

namespace lasar::LASAR_ISA {

// The most rows that `compare_rows` and `combine_rows` serve with one pass over the many.
constexpr int kCompareRows = kRegisters / 8, kCombineRows = kRegisters / 4;

// Calls `tile.operator()<Rows>(first)` to cover [first, count) with tiles of `Rows`, then half as many, and so on.
template <int Rows, class Tile>
LASAR_INLINE void for_tiles(Index first, Index count, const Tile& tile) {
  for (; first + Rows <= count; first += Rows) tile.template operator()<Rows>(first);
  if constexpr (Rows > 1) for_tiles<Rows / 2>(first, count, tile);
}

// ---- Measures of two rows.

struct Dot {
  static constexpr int kStep = kLanes;
  LASAR_INLINE static Floats fetch(const auto* source, auto lanes) { return load(source, lanes); }
  LASAR_INLINE static Floats add(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
};

struct SquaredDistance : Dot {
  LASAR_INLINE static Floats add(Floats a, Floats b, Floats sum) { return fma(a - b, a - b, sum); }
};

struct Bfloat16Dot {
  static constexpr int kStep = 2 * kLanes;
  LASAR_INLINE static Words fetch(const Bfloat16* source, auto lanes) { return read<Words>(source, lanes); }
  LASAR_INLINE static Floats add(Words a, Words b, Floats sum) { return fma_pairs(a, b, sum); }
};

template <class Measure, int Rows, class A, class B, class Ahead>
[[gnu::noinline]] void compare_tiles(const A* few, Index few_stride, const B* const* many, Index count, Span columns,
                                     float* out, Index out_stride, Ahead& prefetcher) {
  Ahead ahead = prefetcher;
  for (Index first = 0; first < count; first += 4) {
    const B* rows[4];
    LASAR_UNROLL
    for (int j = 0; j < 4; ++j) rows[j] = many[std::min(first + j, count - 1)] + columns.start;
    Floats sums[Rows][4] = {};
    for_vectors<Measure::kStep>(columns.size, [&](Index d, auto lanes) LASAR_LAMBDA {
      decltype(Measure::fetch(few, lanes)) b[4];
      LASAR_UNROLL
      for (int j = 0; j < 4; ++j) b[j] = Measure::fetch(rows[j] + d, lanes), ahead.reading(rows[j] + d);
      LASAR_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const auto a = Measure::fetch(few + i * few_stride + columns.start + d, lanes);
        LASAR_UNROLL
        for (int j = 0; j < 4; ++j) sums[i][j] = Measure::add(a, b[j], sums[i][j]);
      }
      ahead.step();
    });
    LASAR_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Floats totals = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
      float* target = out + i * out_stride + first;
      Vector<float, 4> four = shuffle<[](int lane) { return lane; }, 4>(totals, totals);
      if (columns.start) four += read<Vector<float, 4>>(target);
      write(target, four);
    }
  }
  prefetcher = ahead;
}

// out[i][j] = Measure(few[i], many[j]). Rows of `out` need room for `count` rounded up to a multiple of four.
template <class Measure, class A, class B, class Ahead = NoPrefetcher>
void compare_rows(const Matrix& few, const B* const* many, Index count, const Matrix& out, Ahead&& ahead = {}) {
  // A tile's share of the few rows stays in the first cache while the many stream past.
  constexpr Index kTileBytes = 20 << 10;
  const Index slices = ceil_div(few.columns * sizeof(A) * std::min<Index>(few.rows, kCompareRows), kTileBytes);
  const Index width = round_up(ceil_div(few.columns, slices), Measure::kStep);
  for (Index start = 0; start < few.columns; start += width) {
    for_tiles<kCompareRows>(0, few.rows, [&]<int Rows>(Index i) {
      compare_tiles<Measure, Rows>(few.row<A>(i), few.row_stride, many, count, span_at(start, width, few.columns),
                                   out.row(i), out.row_stride, ahead);
    });
  }
}

// About how many steps its prefetcher takes.
inline Index compare_steps(Index few, Index count, Index width) {
  return (few / kCompareRows + std::popcount(std::uint64_t(few % kCompareRows))) * ceil_div(count, 4) *
         ceil_div(width, kLanes);
}

// ---- Weighted sums of rows.

constexpr int combine_vectors(Index rows) { return rows == kCombineRows ? 2 : 4; }

// Two bfloat16 in one word. Rows of them are weighed by words that hold a weight for each.
struct Bfloat16Pair {
  Bfloat16 low, high;
};

template <int Rows, int Vectors, class B, class Lanes, class Finish, class Ahead>
LASAR_INLINE void combine_tile(const Matrix& weights, Index first, const B* const* many, Index column, Lanes lanes,
                               const Finish& finish, Ahead& ahead) {
  constexpr bool kPairs = std::is_same_v<B, Bfloat16Pair>;
  Floats sums[Rows][Vectors] = {};
  const float* weight = weights.row(first);
  for (Index j = 0; j < weights.columns; ++j, weight += weights.column_stride) {
    Floats b[Vectors];
    LASAR_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes * sizeof(B) % kCacheLine == 0) ahead.reading(many[j] + column + v * kLanes);
      if constexpr (kPairs) b[v] = read<Floats>(many[j] + column + v * kLanes, lanes);
      else b[v] = load(many[j] + column + v * kLanes, lanes);
    }
    LASAR_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Words a = splat<Words>(read<std::uint32_t>(weight + i * weights.row_stride));
      LASAR_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if constexpr (kPairs) sums[i][v] = fma_pairs(a, Words(b[v]), sums[i][v]);
        else sums[i][v] = fma(Floats(a), b[v], sums[i][v]);
      }
    }
    ahead.step();
  }
  LASAR_UNROLL
  for (int i = 0; i < Rows; ++i) {
    LASAR_UNROLL
    for (int v = 0; v < Vectors; ++v) finish(first + i, column + v * kLanes, sums[i][v], lanes);
  }
}

template <int Rows, class B, class Finish, class Ahead>
[[gnu::noinline]] void combine_tiles(const Matrix weights, Index first, const B* const* many, Index width,
                                     const Finish finish, Ahead& prefetcher) {
  constexpr int kVectors = combine_vectors(Rows);
  Ahead ahead = prefetcher;
  Index start = 0;
  for (; start + kVectors * kLanes <= width; start += kVectors * kLanes)
    combine_tile<Rows, kVectors>(weights, first, many, start, Whole{}, finish, ahead);
  for_vectors(width - start, [&](Index d, auto lanes) LASAR_LAMBDA {
    combine_tile<Rows, 1>(weights, first, many, start + d, lanes, finish, ahead);
  });
  prefetcher = ahead;
}

// Calls `finish(i, column, sum, lanes)` with each vector of Σ_j weights[i][j] · many[j].
template <int MaxRows = kCombineRows, class B, class Finish, class Ahead = NoPrefetcher>
void combine_rows(const Matrix& weights, const B* const* many, Index width, const Finish& finish, Ahead&& ahead = {}) {
  for_tiles<MaxRows>(0, weights.rows,
                     [&]<int Rows>(Index i) { combine_tiles<Rows>(weights, i, many, width, finish, ahead); });
}

// About how many steps its prefetcher takes.
inline Index combine_steps(Index few, Index count, Index width) {
  const Index passes = few / kCombineRows * 2 + std::popcount(std::uint64_t(few % kCombineRows));
  return passes * count * ceil_div(width, kLanes) / 4;
}

// A `finish` that stores the sums in a float32 matrix, or adds them to it.
struct Into {
  float* data;
  Index stride;
  bool accumulate;

  Into(const Matrix& out, bool accumulate) : data(out.row(0)), stride(out.row_stride), accumulate(accumulate) {}
  LASAR_INLINE void operator()(Index i, Index column, Floats sum, auto lanes) const {
    float* target = data + i * stride + column;
    store(target, accumulate ? sum + load(target, lanes) : sum, lanes);
  }
};

// Pointers to consecutive rows.
template <class T>
Scratch<const T*> list_rows(const Matrix& x) {
  Scratch<const T*> rows(x.rows);
  for (Index row = 0; row < x.rows; ++row) rows[row] = x.row<T>(row);
  return rows;
}

}  // namespace lasar::LASAR_ISA
