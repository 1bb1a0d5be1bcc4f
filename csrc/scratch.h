// Temporary memory. Each thread keeps some for its next call: faulting in fresh pages costs more than most kernels.
#pragma once

#include <memory>

#include "tensor.h"

namespace lasar {

struct FreeBlock {
  void operator()(void* data) const;
};
struct MemoryBlock {
  std::unique_ptr<void, FreeBlock> data;
  std::size_t bytes = 0;
};

MemoryBlock take_block(std::size_t bytes);
void return_block(MemoryBlock block);

// An uninitialized array, aligned to a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : block_(take_block(count * sizeof(T))) {}
  Scratch(Index count, T value) : Scratch(count) { std::fill_n(data(), count, value); }
  Scratch(Scratch&&) = default;
  ~Scratch() { return_block(std::move(block_)); }

  T* data() const { return static_cast<T*>(block_.data.get()); }
  operator T*() const { return data(); }

 private:
  MemoryBlock block_;
};

// An uninitialized matrix. Its rows are an odd number of cache lines apart, so that they fall in different cache sets.
class ScratchMatrix : public Matrix {
 public:
  ScratchMatrix(Index rows, Index columns, DType dtype = DType::float32)
      : Matrix{nullptr, dtype, rows, columns, (ceil_div(columns * size_of(dtype), 64) | 1) * 64 / size_of(dtype)},
        memory_(rows * row_stride * size_of(dtype)) {
    data = memory_;
  }

 private:
  Scratch<char> memory_;
};

}  // namespace lasar
