// The nearest code of each row, screened by the cheapest product that separates the codes well enough.
#include "centre.h"
#include "matmul.h"
#include "nearest.h"

namespace lasar::LASAR_ISA {
namespace {

// For few rows: float32 distances to every code, with nothing done to the codebook first.
void lookup_directly(const Matrix& x, const Matrix& codes, Index* indices, int threads) {
  constexpr Index kChunk = 32;
  const ScratchMatrix rows = float_copy(x), distances(x.rows, codes.rows);
  parallel_spans(ceil_div(codes.rows, kChunk), kChunk * (x.rows + 3) * x.columns, threads, [&](Span chunks) {
    for (Index chunk = chunks.start; chunk < chunks.end(); ++chunk) {
      const Span span = span_at(chunk * kChunk, kChunk, codes.rows);
      with_type(codes.dtype, [&]<class T>() {
        const auto many = list_rows<T>(codes.slice_rows(span));
        compare_rows<SquaredDistance, float>(rows, many.data(), span.size, distances.slice_columns(span));
      });
    }
  });
  NearestSearch search(x, codes);
  for (Index row = 0; row < x.rows; ++row) indices[row] = search.from_distances(row, distances.row(row));
}

// Screens by a floating-point product, which needs no quantizing and seldom leaves two candidates.
void lookup_by_floats(const Matrix& x, const Matrix& codes, const Centre& centre, Index* indices, int threads) {
  const RowBlocks blocks(x.rows, codes, threads);
  const Centred centred_codes(codes, centre, nullptr, threads);
  const CodeExtents extents(centred_codes, threads);
  const Multiplier by_codes(centred_codes.transposed(), Centred::dtype_of(x, centre), blocks, threads);
  blocks.run([&](Index block, int team) {
    const Span span = blocks[block];
    const Centred rows(x.slice_rows(span), centre, nullptr, team);
    const ScratchMatrix products(span.size, codes.rows);
    by_codes.apply(rows, products, team, x.slice_rows(blocks[block + 1]));
    NearestSearch(x.slice_rows(span), codes).from_products(rows, products, extents, nullptr, indices + span.start);
  });
}

#ifdef __AVX2__

// A centred row as integers: row ≈ step · integers.
struct Quantized {
  Extent extent;
  float step;
};

// Writes the integers of row `row`, plus `bias`, in whole vectors. `centred` is room for the row in float32.
template <class Element>
Quantized quantize(const Matrix& x, Index row, const float* centre, int bias, float* centred, Element* integers) {
  const Index size = x.columns;
  Floats largest{};
  const float square = with_type(x.dtype, [&]<class T>() LASAR_LAMBDA {
    const T* source = x.row<T>(row);
    return sum_over(size, [&](Floats sum, Index i, auto lanes) LASAR_LAMBDA {
      const Floats value = load(source + i, lanes) - load(centre + i, lanes);
      store(centred + i, value);
      if constexpr (sizeof(Element) == 1) largest = max(abs(value), largest);
      return fma(value, value, sum);
    });
  });
  // Bytes are limited by the largest element. Shorts are limited by the norm, which keeps every sum inside an int32.
  const float step =
      sizeof(Element) == 1 ? std::max(max_of(largest), 0x1p-40f) / 127 : norm_bound(square, size) / 32000;
  const Floats inverse = splat(1 / step), rounder = splat(kRounder + bias);
  const float error = sum_over(round_up(size, kLanes), [&](Floats sum, Index i, auto) LASAR_LAMBDA {
    const Floats value = load(centred + i), rounded = fma(value, inverse, rounder);
    write(integers + i, narrow<Element>(Words(rounded)));
    const Floats difference = fma(step, rounder - rounded, value);
    return fma(difference, difference, sum);
  });
  return {{square, norm_bound(error, size)}, step};
}

// The codebook in an integer format, and the search of row blocks against it.
template <class Format>
class IntegerScreen {
 public:
  IntegerScreen(const Matrix& codes, const Centre& centre, int threads)
      : codes_(codes),
        centre_(centre),
        panels_(ceil_div(codes.columns, kPerWord<Format>), codes.rows),
        extents_(codes.rows),
        steps_(codes.rows),
        biases_(codes.rows) {
    parallel_spans(ceil_div(codes.rows, kLanes), 16 * kLanes * codes.columns, threads, [&](Span groups) {
      const ScratchMatrix centred(1, codes.columns), words = integer_rows(kLanes);
      for (Index first = groups.start * kLanes; first < groups.end() * kLanes; first += kLanes) {
        const Index count = std::min<Index>(kLanes, codes.rows - first);
        for (Index i = 0; i < count; ++i) {
          const auto [extent, step] = quantize(codes, first + i, centre.point(), 0, centred.row(0), elements(words, i));
          extents_.set(first + i, extent, codes.columns);
          steps_[first + i] = step;
        }
        panels_.set_columns(first, {words.address(0), count, 4 * words.row_stride});
      }
    });
    // What the rows' bias adds to each product is the product with a row of nothing but bias.
    const Scratch<Element> bias(panels_.depth * kPerWord<Format>, Element(kBias));
    const Matrix biases{biases_.data(), DType::float32, 1, codes.rows, codes.rows};
    multiply_panels<Format>({reinterpret_cast<const char*>(bias.data()), 1, 0}, panels_, biases, false);
  }

  // Gives up, and returns false, once it has had to measure more than `budget` codes a row.
  bool search(const Matrix& all, Span span, Index* indices, Index budget) const {
    const Matrix x = all.slice_rows(span), next = all.slice_rows(span_at(span.end(), span.size, all.rows));
    const ScratchMatrix centred(1, x.columns), words = integer_rows(x.rows), sums(x.rows, codes_.rows);
    const Scratch<Quantized> rows(x.rows);
    for (Index r = 0; r < x.rows; ++r)
      rows[r] = quantize(x, r, centre_.point(), kBias, centred.row(0), elements(words, r));
    multiply_panels<Format>({words.address(0), x.rows, 4 * words.row_stride}, panels_, sums, false, next);

    NearestSearch search(x, codes_);
    const Scratch<float> ceilings(x.rows);
    for (Index r = 0; r < x.rows; ++r) {
      const auto products = [row = sums.row(r), step = rows[r].step, steps = steps_.data(), biases = biases_.data()](
                                Index k, auto lanes) LASAR_LAMBDA {
        const Ints sum = Ints(read<Words>(row + k, lanes) - read<Words>(biases + k, lanes));
        return __builtin_convertvector(sum, Floats) * (step * load(steps + k, lanes));
      };
      ceilings[r] = search.bound_keys(rows[r].extent, extents_, rounding_bound(0), products, sums.row(r));
    }
    for (Index r = 0; r < x.rows; ++r) {
      indices[span.start + r] = search.from_bounds(r, rows[r].extent.square, sums.row(r), ceilings[r]);
      if (search.measured() > budget * (r + 16)) return false;
    }
    return true;
  }

 private:
  using Element = typename Format::Element;
  static constexpr int kBias = sizeof(Element) == 1 ? 128 : 0;

  ScratchMatrix integer_rows(Index count) const { return {count, round_up(codes_.columns, kLanes) / kPerWord<Format>}; }
  static Element* elements(const Matrix& words, Index row) { return reinterpret_cast<Element*>(words.address(row)); }

  Matrix codes_;
  const Centre& centre_;
  Panels panels_;
  CodeExtents extents_;
  Scratch<float> steps_, biases_;  // The biases are int32.
};

// The screen's margin grows with the root of the width. Bytes let too many codes through beyond this.
bool tries_bytes(const Matrix& codes) { return kHasBfloat16 && codes.columns <= 5000; }

void lookup_by_integers(const Matrix& x, const Matrix& codes, const Centre& centre, Index* indices, int threads) {
  const RowBlocks blocks(x.rows, Matrix{}, threads);
  const Scratch<bool> done(blocks.count(), false);
#ifdef __AVX512VNNI__
  // Bytes are twice as fast as shorts, unless they let too many codes through, as a few large dimensions make them do.
  if (tries_bytes(codes)) {
    const IntegerScreen<Int8Format> screen(codes, centre, threads);
    std::atomic<bool> worthwhile = true;
    blocks.run([&](Index block, int) {
      if (worthwhile) done[block] = screen.search(x, blocks[block], indices, 2 + codes.rows / 24);
      if (!done[block]) worthwhile = false;
    });
    if (worthwhile) return;
  }
#endif
  const IntegerScreen<Int16Format> screen(codes, centre, threads);
  blocks.run([&](Index block, int) {
    if (!done[block]) screen.search(x, blocks[block], indices, 1 + codes.rows);
  });
}

// Whether the cheaper product repays quantizing the rows and the codebook, and measuring more candidates.
// The costs are cycles for each element of `x`, measured on Zen 5.
bool integers_pay(const Matrix& x, const Matrix& codes, const Centre& centre) {
  const bool halves = weight_dtype(x.dtype) == DType::bfloat16 && codes.dtype == x.dtype && !centre.far();
  const double per_code = 0.5 / kLanes, K = codes.rows;
  const double saved = per_code * K * ((halves ? 0.5 : 1) - (tries_bytes(codes) ? 0.25 : 0.5));
  return saved > 0.8 + 200.0 / x.columns + 0.5 * K / x.rows;
}

#endif

}  // namespace

void lookup(Matrix x, Matrix codes, Pointer<Index> indices, int threads) {
  constexpr Index kFewRows = 24;
  if (x.rows <= kFewRows) return lookup_directly(x, codes, indices, threads);
  threads = threads_for(x.rows * (codes.rows + 16) * (x.columns + 64) / 2, threads);
  const Centre centre(codes);
#ifdef __AVX2__
  if (integers_pay(x, codes, centre)) return lookup_by_integers(x, codes, centre, indices, threads);
#endif
  lookup_by_floats(x, codes, centre, indices, threads);
}

}  // namespace lasar::LASAR_ISA
