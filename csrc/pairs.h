// The pairs of an indexed contrast: each anchor with each of its candidates in the bank, numbered row by row.
#pragma once

#include "matmul.h"

namespace lasar::LASAR_ISA {

class Pairs {
 public:
  Pairs(const Index* candidates, Index anchors, Index per_anchor, Index bank_rows)
      : count(anchors * per_anchor), per_anchor(per_anchor), bank_rows_(bank_rows), rows_(count) {
    const auto in_bank = [=](Index row) { return row >= 0 && row < bank_rows; };
    Index* rows = rows_;
    for (Index first = 0; first < anchors * per_anchor; first += per_anchor) {
      for (Index pair = first; pair < first + per_anchor; ++pair)
        rows[pair] = in_bank(candidates[first]) && in_bank(candidates[pair]) ? candidates[pair] : -1;
    }
  }

  const Index count, per_anchor;

  Index anchor(Index pair) const { return pair / per_anchor; }

  // The pair's row of the bank, or −1 if it is absent or its anchor has no positive.
  Index row(Index pair) const { return rows_[pair]; }

  // Calls `body(pair, row)` for each of an anchor's pairs that is present.
  template <class Body>
  void for_each(Index anchor, const Body& body) const {
    for (Index pair = anchor * per_anchor; pair < (anchor + 1) * per_anchor; ++pair)
      if (row(pair) >= 0) body(pair, row(pair));
  }

  // Whether the pairs are so large a share of all anchors × all rows that a dense product takes less time.
  bool nearly_all(const Matrix& anchors, const Matrix& bank) const {
    const bool halves = weight_dtype(anchors.dtype) == DType::bfloat16 && bank.dtype == anchors.dtype;
    return anchors.rows >= 32 && bank.rows <= (halves ? 6 : 3) * per_anchor;
  }
  static constexpr Index kDenseRows = 512;  // The anchors in one such product.

  Groups by_row() const { return {rows_, count, bank_rows_}; }

 private:
  Index bank_rows_;
  Scratch<Index> rows_;
};

}  // namespace lasar::LASAR_ISA
