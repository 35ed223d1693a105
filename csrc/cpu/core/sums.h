// Sums over very many pixels, which round little and come out the same each time.
#pragma once

#include "cpu/core/gemm.h"

namespace scanfuse {

// Terms go to the tile itself, which is set aside now and then, so that rounding errors stay small.
class LongSum : public Scratch {
 public:
  LongSum(i64 rows, i64 columns, bool in_bfloat16 = false)
      : Scratch(zeros(rows, columns)), rows_(rows), columns_(columns), in_bfloat16_(in_bfloat16) {}

  // Follows terms that the caller has added itself.
  void count(i64 terms);

  // To the first row.
  void add_rows(Tile tile, i64 terms);

  // Adds leftᵀ @ right. A few rows wait for more, as their product would be all loads and stores.
  void add_products(Tile left, Tile right, i64 terms, Lookahead* ahead = nullptr);

  // Makes the tile the whole sum.
  LongSum& finish();

 private:
  void multiply(Tile left, Tile right, i64 terms, Lookahead* ahead);

  i64 rows_, columns_, terms_ = 0, waiting_ = 0;
  bool in_bfloat16_;  // the operands of `add_products`
  Scratch earlier_, waiting_left_, waiting_right_, left_pairs_, right_pairs_;
};

using Sums = std::vector<LongSum>;

inline void add(Sums& sums, const Sums& more) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += more[i];
}

// A parallel_for in which each run adds to sums of its own, of these (rows, columns). Returns
// their totals.
Sums parallel_sums(i64 count, i64 grain, const std::vector<std::pair<i64, i64>>& shapes,
                   const std::function<void(Sums& sums, i64 begin, i64 end)>& body,
                   bool in_bfloat16 = false);

}  // namespace scanfuse
