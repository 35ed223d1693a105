// LayerNorm and RMS norm over the channels of each row of a tile.
#pragma once

#include "cpu/kernels.h"
#include "cpu/core/sums.h"

namespace scanfuse {

// Calls body(first row, sums) for each kLanes rows, with lane i the sum of term(row, column) over
// the vectors of row first + i. Lanes past the last row repeat it.
template <class Term, class Body>
SF_INLINE void for_row_sums(i64 rows, i64 columns, Term term, Body body) {
  for (i64 first = 0; first < rows; first += kLanes) {
    Vec partial[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const i64 row = std::min(first + i, rows - 1);
      Vec sum = term(row, 0);
      for (i64 c = kLanes; c < columns; c += kLanes) sum += term(row, c);
      partial[i] = sum;
    }
    body(first, sum_rows([&](int i) { return partial[i]; }));
  }
}

class RowNorm {
 public:
  explicit RowNorm(const Norm& norm);

  explicit operator bool() const { return channels > 0; }

  // Both take at most kPixels rows, whose padding is zero, and `out` may be `x`.
  void apply(Tile out, Tile x, i64 rows) const;
  // The same before the weight and bias. Gives each row's factor too.
  void standardise(Tile out, Tile x, i64 rows, float* factors) const;

  // Of standardised rows.
  void scale_and_shift(Tile out, Tile unit, i64 rows) const;
  // From the gradient of `apply`'s result, which it overwrites, to that of x, plus any `more`. The
  // two rows of `dparameters` get the weight's and the bias's.
  void backward(Tile dx, Tile dy, Tile unit, const float* factors, i64 rows, LongSum& dparameters,
                Tile more = {}) const;

  const i64 channels;

 private:
  Tile find_factors(Tile out, Tile x, i64 rows, float* factors) const;

  const bool centred_;
  const float eps_;
  const Scratch weight_, bias_;
  Scratch real_;  // 1 for a channel, 0 for padding
};

}  // namespace scanfuse
