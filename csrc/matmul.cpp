#include "matmul.h"

#include "direct.h"

namespace lasar::LASAR_ISA {
namespace {

template <class Body>
void with_format(DType left, DType right, const Body& body) {
  if constexpr (kHasBfloat16) {
    if (left == DType::bfloat16 && right == DType::bfloat16) return body.template operator()<Bfloat16Format>();
  }
  body.template operator()<Float32Format>();
}

// For an `x` whose rows run across the inner dimension: calls `put(column, words)` along row `word` of its words.
template <class Format, class Put>
LASAR_INLINE void words_across(const Matrix& x, Index word, Span columns, const Put& put) {
  if constexpr (kPerWord<Format> == 2) {
    const Bfloat16* even = x.row<Bfloat16>(2 * word) + columns.start;
    const bool paired = 2 * word + 1 < x.rows;
    for_vectors(columns.size, [&](Index i, auto lanes) LASAR_LAMBDA {
      const Words odd = paired ? Words(load(even + x.row_stride + i, lanes)) : Words{};
      put(i, widen(read<Shorts>(even + i, lanes)) | odd);
    });
  } else {
    with_type(x.dtype, [&]<class T>() LASAR_LAMBDA {
      const T* row = x.row<T>(word) + columns.start;
      for_vectors(columns.size, [&](Index i, auto lanes) LASAR_LAMBDA { put(i, Words(load(row + i, lanes))); });
    });
  }
}

// Calls `use` with the rows of `a` as words: in place if they already are, or else converted.
template <class Format, class Use>
void with_words(const Matrix& a, const Use& use) {
  const Index depth = ceil_div(a.columns, kPerWord<Format>), element = size_of(a.dtype);
  if (a.column_stride != 1) {
    const ScratchMatrix words(depth, a.rows);
    for (Index word = 0; word < depth; ++word) {
      float* target = words.row(word);
      words_across<Format>(a.transposed(), word, {0, a.rows}, [&](Index i, Words value) { write(target + i, value); });
    }
    use(WordRows{words.address(0), a.rows, 4, 4 * words.row_stride});
  } else if (element == sizeof(typename Format::Element) && a.columns % kPerWord<Format> == 0) {
    use(WordRows{a.address(0), a.rows, a.row_stride * element});
  } else {
    const ScratchMatrix words(a.rows, depth);
    for (Index row = 0; row < a.rows; ++row) {
      words.row(row)[depth - 1] = 0;
      if constexpr (kPerWord<Format> == 2) std::memcpy(words.row(row), a.address(row), a.columns * element);
      else load_row(a, row, words.row(row));
    }
    use(WordRows{words.address(0), a.rows, 4 * words.row_stride});
  }
}

template <class Format>
void pack(const Matrix& b, const Panels& panels, int threads) {
  if (b.row_stride == 1) {
    parallel_spans(ceil_div(b.columns, kLanes), 4 * kLanes * b.rows, threads, [&](Span groups) {
      for (Index column = groups.start * kLanes; column < groups.end() * kLanes; column += kLanes) {
        const Matrix group = b.slice_columns(span_at(column, kLanes, b.columns)).transposed();
        with_words<Format>(group, [&](const WordRows& words) { panels.set_columns(column, words); });
      }
    });
    return;
  }
  parallel_spans(panels.depth, 4 * b.columns, threads, [&, b](Span words) {
    for (Index word = words.start; word < words.end(); ++word) {
      for (Index column = 0; column < b.columns; column += panels.width) {
        std::uint32_t* target = panels.panel(column) + word * panels.stride(column);
        const Span columns = span_at(column, panels.width, b.columns);
        words_across<Format>(b, word, columns, [&](Index i, Words value) { write(target + i, value); });
      }
    }
  });
}

template <class Format>
void multiply_packed(const Matrix& a, const Panels& b, const Matrix& out, bool accumulate,
                     const Upcoming& upcoming = {}) {
  for (Index first = 0; first < a.rows; first += RowBlocks::kMaxRows) {
    const Span rows = span_at(first, RowBlocks::kMaxRows, a.rows);
    with_words<Format>(a.slice_rows(rows), [&](const WordRows& words) {
      multiply_panels<Format>(words, b, out.slice_rows(rows), accumulate, upcoming);
    });
  }
}

// Packs `b` a block at a time, each small enough to stay in the second cache while all of `a` passes.
template <class Format>
void multiply_blocked(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate) {
  constexpr Index kBlockWords = 144 << 10;
  const Index depth = round_up(ceil_div(b.rows, ceil_div(b.rows, kDepthBlock * kPerWord<Format>)), 32);
  const Index slabs = ceil_div(b.columns * depth / kPerWord<Format>, kBlockWords);
  const Index width = round_up(ceil_div(b.columns, slabs), Panels::kMaxVectors * kLanes);
  for (Index column = 0; column < b.columns; column += width) {
    const Span columns = span_at(column, width, b.columns);
    for (Index start = 0; start < b.rows; start += depth) {
      const Span inner = span_at(start, depth, b.rows);
      const Panels panels(ceil_div(inner.size, kPerWord<Format>), columns.size);
      pack<Format>(b.slice_rows(inner).slice_columns(columns), panels, 1);
      multiply_packed<Format>(a.slice_columns(inner), panels, out.slice_columns(columns), accumulate || start > 0);
    }
  }
}

// For a few rows in `a`, and a `b` whose columns are contiguous.
template <class T>
void multiply_by_dots(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate) {
  constexpr Index kChunk = 32;
  const bool paired = weight_dtype(a.dtype) == DType::bfloat16 && b.dtype == a.dtype && a.column_stride == 1;
  const ScratchMatrix left = float_copy(paired ? a.slice_rows({0, 0}) : a), dots(a.rows, kChunk);
  const auto columns = list_rows<T>(b.transposed());
  DistancePrefetcher ahead(16 * b.column_stride * sizeof(T));
  for (Index first = 0; first < b.columns; first += kChunk) {
    const Index count = std::min(kChunk, b.columns - first);
    if (!paired) compare_rows<Dot, float>(left, columns + first, count, dots, ahead);
    else if constexpr (kHasBfloat16 && std::is_same_v<T, Bfloat16>)
      compare_rows<Bfloat16Dot, T>(a, columns + first, count, dots, ahead);
    const Into finish(out, accumulate);
    for (Index row = 0; row < a.rows; ++row)
      for_vectors(count, [&](Index i, auto lanes) { finish(row, first + i, load(dots.row(row) + i, lanes), lanes); });
  }
}

// For a few rows in `a`, and a `b` whose rows are contiguous.
template <class T>
void multiply_by_sums(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate) {
  constexpr Index kChunk = 16;
  DistancePrefetcher ahead(kChunk * b.row_stride * sizeof(T));
  const ScratchMatrix left = float_copy(a);
  const auto rows = list_rows<T>(b);
  for (Index first = 0; first < b.rows; first += kChunk) {
    const Matrix weights = left.slice_columns(span_at(first, kChunk, b.rows));
    combine_rows(weights, rows + first, b.columns, Into(out, accumulate || first > 0), ahead);
  }
}

void multiply(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate) {
  const bool by_dots = b.row_stride == 1 && (b.column_stride != 1 || b.columns == 1);
  const Index few_rows = by_dots ? 24 : weight_dtype(b.dtype) == DType::bfloat16 ? 4 : 8;
  if (a.rows > few_rows)
    return with_format(a.dtype, b.dtype, [&]<class Format>() { multiply_blocked<Format>(a, b, out, accumulate); });
  with_type(b.dtype, [&]<class T>() {
    by_dots ? multiply_by_dots<T>(a, b, out, accumulate) : multiply_by_sums<T>(a, b, out, accumulate);
  });
}

}  // namespace

// Each thread owns a rectangle of `out`, as square as possible because it packs what it reads for itself.
void matmul(Matrix a, Matrix b, Matrix out, bool accumulate, int threads) {
  threads = threads_for((a.rows + 3) * a.columns * b.columns, threads);
  Index down = 1;
  const auto perimeter = [&](Index parts) { return out.rows / parts + out.columns * parts / threads; };
  for (Index parts = 2; parts <= threads; ++parts)
    if (threads % parts == 0 && perimeter(parts) < perimeter(down)) down = parts;
  const Index across = threads / down, width = round_up(ceil_div(out.columns, across), kLanes);
  parallel_for(threads, threads, [&](Index part) {
    const Span rows = share(out.rows, part / across, down),
               columns = span_at(part % across * width, width, out.columns);
    if (rows.size == 0 || columns.size == 0) return;
    multiply(a.slice_rows(rows), b.slice_columns(columns), out.slice_rows(rows).slice_columns(columns), accumulate);
  });
}

Multiplier::Multiplier(const Matrix& b, DType left_dtype, const RowBlocks& blocks, int threads) : b_(b) {
  if (blocks.count() == 1) return;
  with_format(left_dtype, b.dtype, [&]<class Format>() {
    pack<Format>(b, panels_.emplace(ceil_div(b.rows, kPerWord<Format>), b.columns), threads);
  });
}

void Multiplier::apply(const Matrix& a, const Matrix& out, int threads, const Upcoming& upcoming) const {
  if (!panels_ || threads > 1) return matmul(a, b_, out, false, threads);
  with_format(a.dtype, b_.dtype, [&]<class Format>() { multiply_packed<Format>(a, *panels_, out, false, upcoming); });
}

}  // namespace lasar::LASAR_ISA
