// The packed matrix product, for every number format.
//
// A format packs one, two or four consecutive elements of the inner dimension into a 32-bit word, and has an
// instruction that multiplies words and adds the result to 32-bit sums. All else is the same for each.
#pragma once

#include "parallel.h"
#include "prefetch.h"

namespace lasar::LASAR_ISA {

struct Float32Format {
  using Element = float;
  using Sums = Floats;
  LASAR_INLINE static Floats add(Words a, Words b, Floats sums) { return fma(Floats(a), Floats(b), sums); }
};

struct Bfloat16Format {
  using Element = Bfloat16;
  using Sums = Floats;
  LASAR_INLINE static Floats add(Words a, Words b, Floats sums) { return fma_pairs(a, b, sums); }
};

#ifdef __AVX2__
struct Int16Format {
  using Element = std::int16_t;
  using Sums = Words;
  LASAR_INLINE static Words add(Words a, Words b, Words sums) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // Around the intrinsic, GCC 12 copies every sum.
    return sums;
#elif defined(__AVX512F__)
    return sums + Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
    return sums + Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
  }
};
#endif

#ifdef __AVX512VNNI__
// The left operand is unsigned.
struct Int8Format {
  using Element = std::int8_t;
  using Sums = Words;
  LASAR_INLINE static Words add(Words a, Words b, Words sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};
#endif

template <class Format>
constexpr Index kPerWord = 4 / sizeof(typename Format::Element);

// Rows of words, with strides in bytes.
struct WordRows {
  const char* data;
  Index rows, row_stride, word_stride = 4;
};

// The inner dimension is taken this many words at a time, so that both operands of a tile come from the second cache.
constexpr Index kDepthBlock = 384;

// The right operand, as panels of a few vectors' width. Each panel is contiguous, in the order that a tile reads it.
class Panels {
 public:
  static constexpr int kMaxVectors = kRegisters / 8;

  Panels(Index depth, Index columns)
      : depth(depth),
        columns(columns),
        width(round_up(ceil_div(columns, ceil_div(columns, kMaxVectors * kLanes)), kLanes)),
        words_(depth * round_up(columns, kLanes)) {}

  const Index depth, columns, width;  // The depth is in words.

  // The panel that starts at `column`, and the number of words in each of its rows.
  std::uint32_t* panel(Index column) const { return words_ + column * depth; }
  Index stride(Index column) const { return std::min(width, round_up(columns - column, kLanes)); }

  // Sets up to `kLanes` columns, from `column` on, to the rows of `source`.
  void set_columns(Index column, const WordRows& source) const {
    const Index first = column / width * width, step = stride(first);
    std::uint32_t* target = panel(first) + (column - first);
    for_vectors(depth, [&](Index word, auto lanes) LASAR_LAMBDA {
      Words tile[kLanes];
      LASAR_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const char* row = source.data + std::min<Index>(i, source.rows - 1) * source.row_stride;
        tile[i] = read<Words>(reinterpret_cast<const UnalignedWord*>(row) + word, lanes);
      }
      transpose(tile);
      LASAR_UNROLL
      for (int i = 0; i < kLanes; ++i)
        if (std::is_same_v<decltype(lanes), Whole> || word + i < depth) write(target + (word + i) * step, tile[i]);
    });
  }

 private:
  struct UnalignedWord {
    char bytes[4];
  };
  Scratch<std::uint32_t> words_;
};

constexpr int tile_rows(Index vectors) { return vectors == Panels::kMaxVectors ? 6 : 8; }

// Multiplies all rows of `a` by `depth` words of one panel. The sums of a tile never leave the registers.
template <class Format, int Vectors>
[[gnu::noinline]] void multiply_panel(const WordRows a, const std::uint32_t* panel, Index depth, float* out,
                                      Index out_stride, Index columns, bool accumulate, Upcoming& upcoming) {
  using Sums = typename Format::Sums;
  constexpr int kRows = tile_rows(Vectors);
  for (Index first = 0; first < a.rows; first += kRows) {
    const char* rows[kRows];
    LASAR_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Index row = std::min(first + i, a.rows - 1);  // A short tile repeats its last row.
      rows[i] = a.data + row * a.row_stride;
      LASAR_UNROLL
      for (int v = 0; v < Vectors; ++v) __builtin_prefetch(out + row * out_stride + v * kLanes);
    }

    Sums sums[kRows][Vectors] = {};
    Prefetcher ahead = upcoming.take(depth, out);
    Index offset = 0;
    for (const std::uint32_t* words = panel; words != panel + depth * Vectors * kLanes; words += Vectors * kLanes) {
      Words b[Vectors];
      LASAR_UNROLL
      for (int v = 0; v < Vectors; ++v) b[v] = read<Words>(words + v * kLanes);
      LASAR_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Words word = splat<Words>(read<std::uint32_t>(rows[i] + offset));
        LASAR_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[i][v] = Format::add(word, b[v], sums[i][v]);
      }
      offset += a.word_stride;
      ahead.step();
    }

    LASAR_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (first + i >= a.rows) break;
      LASAR_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* target = out + (first + i) * out_stride + v * kLanes;
        const auto finish = [&](auto lanes) LASAR_LAMBDA {
          write(target, accumulate ? sums[i][v] + read<Sums>(target, lanes) : sums[i][v], lanes);
        };
        if (v < Vectors - 1 || columns == Vectors * kLanes) finish(Whole{});
        else finish(Part{int(columns - v * kLanes)});
      }
    }
  }
}

// out (+)= a · b, for a block of rows that fits the cache. An integer format leaves the bits of int32 sums in `out`.
template <class Format>
void multiply_panels(const WordRows& a, const Panels& b, const Matrix& out, bool accumulate, Upcoming upcoming = {}) {
  upcoming.pace(b.depth * ceil_div(b.columns, b.width) * ceil_div(a.rows, tile_rows(b.width / kLanes)));
  const Index blocks = ceil_div(b.depth, kDepthBlock);
  for (Index block = 0; block < blocks; ++block) {
    const Span words = share(b.depth, block, blocks);
    const WordRows slice{a.data + words.start * a.word_stride, a.rows, a.row_stride, a.word_stride};
    for (Index column = 0; column < b.columns; column += b.width) {
      const Index stride = b.stride(column);
      [&]<int... V>(std::integer_sequence<int, V...>) {
        constexpr decltype(&multiply_panel<Format, 1>) by_width[] = {multiply_panel<Format, V + 1>...};
        by_width[stride / kLanes - 1](slice, b.panel(column) + words.start * stride, words.size, out.row(0) + column,
                                      out.row_stride, std::min(b.width, b.columns - column), accumulate || block > 0,
                                      upcoming);
      }(std::make_integer_sequence<int, Panels::kMaxVectors>{});
    }
  }
}

}  // namespace lasar::LASAR_ISA
