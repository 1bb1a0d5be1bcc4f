// Views of PyTorch's memory. They own nothing, and strides count elements.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lasar {

using Index = std::int64_t;

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

enum class DType { float32, bfloat16, float16 };

constexpr Index size_of(DType dtype) { return dtype == DType::float32 ? 4 : 2; }
constexpr Index ceil_div(Index n, Index divisor) { return (n + divisor - 1) / divisor; }
constexpr Index round_up(Index n, Index multiple) { return ceil_div(n, multiple) * multiple; }

// Calls `body.operator()<T>()` with the element type of `dtype`.
template <class Body>
decltype(auto) with_type(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body.template operator()<float>();
  if (dtype == DType::bfloat16) return body.template operator()<Bfloat16>();
  return body.template operator()<Float16>();
}

// A contiguous tensor whose shape the kernel knows. Null for None and for an output that is not wanted.
template <class T>
struct Pointer {
  T* data;
  operator T*() const { return data; }
};

struct Tensor {
  void* data;
  DType dtype;
  Index size[4], stride[4];
};

struct Span {
  Index start, size;
  Index end() const { return start + size; }
};

// The piece of [0, total) that begins at `start` and is at most `size` long.
constexpr Span span_at(Index start, Index size, Index total) {
  return {std::min(start, total), std::clamp<Index>(total - start, 0, size)};
}

// One of `parts` nearly equal pieces of [0, total).
constexpr Span share(Index total, Index part, Index parts) {
  return {total * part / parts, total * (part + 1) / parts - total * part / parts};
}

// One of the two strides is 1.
struct Matrix {
  void* data;
  DType dtype;
  Index rows, columns, row_stride, column_stride = 1;

  explicit operator bool() const { return data != nullptr; }
  char* address(Index row, Index column = 0) const {
    return static_cast<char*>(data) + (row * row_stride + column * column_stride) * size_of(dtype);
  }
  template <class T = float>
  T* row(Index index) const {
    return static_cast<T*>(data) + index * row_stride;
  }
  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  Matrix slice_rows(Span span) const {
    if (!data) return *this;
    return {address(span.start), dtype, span.size, columns, row_stride, column_stride};
  }
  Matrix slice_columns(Span span) const { return transposed().slice_rows(span).transposed(); }
};

}  // namespace lasar
