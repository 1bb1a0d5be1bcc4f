// Floating-point matrix products. Two bfloat16 operands use the CPU's bfloat16 instruction; all else is float32.
#pragma once

#include <optional>

#include "kernels.h"
#include "panels.h"
#include "rows.h"

namespace lasar::LASAR_ISA {

// The dtype in which to hold softmax weights that will multiply data of `dtype`.
constexpr DType weight_dtype(DType dtype) { return kHasBfloat16 && dtype == DType::bfloat16 ? dtype : DType::float32; }

// Splits the rows that meet a codebook into blocks that stay in the cache from one step of an op to the next.
class RowBlocks {
 public:
  static constexpr Index kMaxRows = 120;

  RowBlocks(Index rows, const Matrix& codes, int threads) : rows_(rows), threads_(threads) {
    if (rows <= few_rows(codes)) size_ = rows;
    else size_ = round_up(ceil_div(rows, round_up(ceil_div(rows, max_rows(codes)), threads)), 6);
  }

  Index count() const { return ceil_div(rows_, size_); }
  Span operator[](Index block) const { return span_at(block * size_, size_, rows_); }

  // Runs `task(block, team)`. A block that is alone has all the threads as its team. A thread takes a run of blocks,
  // so that it knows which to fetch ahead.
  template <class Task>
  void run(const Task& task) const {
    const Index runs = std::min(count(), threads_ * std::clamp<Index>(count() / (6 * threads_), 1, 16));
    parallel_for(runs, threads_, [&](Index run) {
      const Span blocks = share(count(), run, runs);
      for (Index block = blocks.start; block < blocks.end(); ++block) task(block, count() == 1 ? threads_ : 1);
    });
  }

 private:
  // So few that the threads do better to divide the codebook than to pack it and read all of it each.
  static Index few_rows(const Matrix& codes) {
    const Index elements = codes.rows * codes.columns;
    return elements <= 1 << 17   ? 12
           : elements <= 1 << 20 ? kMaxRows
                                 : std::clamp<Index>(codes.columns / 2, kMaxRows, 512);
  }

  // Against few codes the time goes into moving the rows, and the next block must fit the cache beside this one.
  static Index max_rows(const Matrix& codes) {
    if (codes.rows == 0 || codes.rows > 128) return kMaxRows;
    return std::clamp<Index>((192 << 10) / (codes.columns * size_of(codes.dtype)) / 24 * 24, 24, kMaxRows);
  }

  Index rows_, size_;
  int threads_;
};

// How a backward pass adds up the gradient of a codebook, a sum over all rows. The rows go by in waves: a team of
// threads first shares out a wave's rows, and then the elements of the gradient. Where the gradient is so small that
// each thread can have a copy, the threads instead work apart, each on its own part of the rows.
class Waves {
 public:
  static bool work_apart(Index rows, const Matrix& codes, int threads) {
    return codes.rows * codes.columns <= kSmallCodebook && rows >= 48 * threads;
  }

  Waves(Index rows, const Matrix& codes, int parts, int team)
      : parts(parts),
        team(team),
        // A large gradient has left the cache by the next wave, and is worth visiting less often.
        max_rows(
            std::min(rows, RowBlocks::kMaxRows * team * (codes.rows * codes.columns <= kSmallCodebook / 4 ? 1 : 3))),
        rows_(rows) {}

  static constexpr Index kSmallCodebook = 5 << 16;
  const int parts, team;
  const Index max_rows;

  // Calls `body(wave, first)` for each wave of a part.
  template <class Body>
  void for_each(Index part, const Body& body) const {
    const Span own = share(rows_, part, parts);
    for (Index start = own.start; start < own.end(); start += max_rows)
      body(span_at(start, max_rows, own.end()), start == own.start);
  }

 private:
  Index rows_;
};

// A float32 gradient, if it is wanted, with a copy for each further part of the rows.
class PartialSums {
 public:
  PartialSums(const Matrix& total, Index parts) : total_(total), copies_((parts - 1) * total.rows, total.columns) {}

  Matrix operator[](Index part) const {
    return part == 0 ? total_ : copies_.slice_rows({(part - 1) * total_.rows, total_.rows});
  }

  void add_up(int threads) const {
    parallel_spans(total_.rows, 4 * copies_.rows * total_.columns / std::max<Index>(total_.rows, 1), threads,
                   [&](Span span) {
                     for (Index k = span.start; k < span.end(); ++k)
                       for (Index row = k; row < copies_.rows; row += total_.rows)
                         add_row(copies_.row(row), 1, total_.row(k), total_.columns);
                   });
  }

 private:
  Matrix total_;
  ScratchMatrix copies_;
};

// The right operand of one product for each row block. It is packed once if there are several.
class Multiplier {
 public:
  Multiplier(const Matrix& b, DType left_dtype, const RowBlocks& blocks, int threads);

  // out = a · b
  void apply(const Matrix& a, const Matrix& out, int threads, const Upcoming& upcoming = {}) const;

 private:
  Matrix b_;
  std::optional<Panels> panels_;
};

}  // namespace lasar::LASAR_ISA
