// Floating-point matrix products. Two bfloat16 operands use the CPU's bfloat16 instruction; all else is float32.
#pragma once

#include <optional>

#include "kernels.h"
#include "panels.h"

namespace lasar::LASAR_ISA {

// The dtype in which to hold softmax weights that will multiply data of `dtype`.
constexpr DType weight_dtype(DType dtype) { return kHasBfloat16 && dtype == DType::bfloat16 ? dtype : DType::float32; }

// Splits the rows that meet a codebook into blocks that stay in the cache from one step of an op to the next.
class RowBlocks {
 public:
  static constexpr Index kMaxRows = 120;

  RowBlocks(Index rows, const Matrix& codes, int threads) : rows_(rows), threads_(threads) {
    // With few rows, the threads do better to divide a large codebook than to read all of it each.
    const bool divide_codes = rows <= (codes.rows * codes.columns > 1 << 17 ? kMaxRows : 12);
    size_ = divide_codes ? rows : round_up(ceil_div(rows, round_up(ceil_div(rows, kMaxRows), threads)), 6);
  }

  // How many rows to gather before adding their part to a gradient of the codebook, `width` wide. A wide one has left
  // the cache by then, and is worth visiting less often.
  static Index wave_rows(Index width, int threads) { return kMaxRows * threads * (width > 256 ? 3 : 1); }

  Index count() const { return ceil_div(rows_, size_); }
  Span operator[](Index block) const { return span_at(block * size_, size_, rows_); }

  // Runs `task(block, team)`. A block that is alone has all the threads as its team.
  template <class Task>
  void run(const Task& task) const {
    parallel_for(count(), threads_, [&](Index block) { task(block, count() == 1 ? threads_ : 1); });
  }

 private:
  Index rows_, size_;
  int threads_;
};

// The right operand of one product for each row block. It is packed once if there are several.
class Multiplier {
 public:
  Multiplier(const Matrix& b, DType left_dtype, const RowBlocks& blocks, int threads);

  // out = a · b
  void apply(const Matrix& a, const Matrix& out, int threads) const;

 private:
  Matrix b_;
  std::optional<Panels> panels_;
};

}  // namespace lasar::LASAR_ISA
