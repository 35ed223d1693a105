// The one matrix micro-kernel, for operands that are in cache.
#pragma once

#include "cpu/core/pairs.h"
#include "cpu/core/tiles.h"

namespace scanfuse {

// Columns that the micro-kernel covers at once.
constexpr i64 kPanel = (kRegisters == 32 ? 4 : 2) * kLanes;

// The left operand. It is read one scalar at a time, so any strides do.
struct Left {
  const float* data;
  i64 row_stride, depth_stride;
  bool paired = false;

  Left(Tile tile) : data(tile.data), row_stride(tile.pitch), depth_stride(1) {}
  static Left transposed(Tile tile) {
    Left left(tile);
    std::swap(left.row_stride, left.depth_stride);
    return left;
  }
};

// The right operand: rows of whole vectors, in panels of kPanel columns.
struct Right {
  const float* data;
  i64 pitch, panel_stride;
  bool paired;  // whether it holds bfloat16 pairs of rows

  Right(Tile tile, i64 panel_stride = kPanel, bool paired = false)
      : data(tile.data), pitch(tile.pitch), panel_stride(panel_stride), paired(paired) {}
};

// A (depth, columns) matrix with each panel contiguous, for weights that serve many products.
class PackedMatrix {
 public:
  PackedMatrix() = default;
  PackedMatrix(i64 depth, i64 columns)
      : depth_(depth),
        columns_(columns),
        panels_(ceil_div(columns, kPanel) * depth, std::min(columns, kPanel)) {}
  explicit PackedMatrix(const View& matrix, bool in_bfloat16 = false)
      : PackedMatrix(matrix.shape[0], matrix.shape[1]) {
    for (i64 c = 0; c < matrix.shape[1]; c += kPanel)
      read(matrix, all_rows(matrix), block(c, kPanel, matrix.shape[1]), at(0, c));
    if (in_bfloat16) pair();
  }

  // Makes its products bfloat16 ones. They then start from its first row.
  void pair() {
    for (i64 c = 0; c < columns_; c += kPanel)
      pair_rows(at(0, c), at(0, c), depth_, std::min(kPanel, columns_ - c));
    paired_ = true;
  }

  // Valid up to the end of that column's panel.
  Tile at(i64 row, i64 column) const {
    return panels_.from(column / kPanel * depth_ + row, column % kPanel);
  }

  // The matrix from a row and from a panel's first column.
  Right from(i64 row, i64 column = 0) const {
    return {at(row, column), depth_ * panels_.pitch, paired_};
  }
  operator Right() const { return from(0); }

 private:
  i64 depth_ = 0, columns_ = 0;
  Scratch panels_;
  bool paired_ = false;
};

// The `start` of a product that adds a bias and some rows of a residual, either of which may be
// absent. `out` is used for their sum.
inline Tile starting_point(Tile out, const View& residual, Range rows, const float* bias) {
  if (!residual) return repeated(bias);
  const Range columns = all_columns(residual);
  const Tile start = borrow(residual, rows, columns, out);
  if (!bias) return start;
  for_vectors(rows.count, columns.count,
              [=](i64 p, i64 c) { store(out[p] + c, load(start[p] + c) + load(bias + c)); });
  return out;
}

// out = start + left @ right, over `columns` padded to whole vectors. `start` may be `out`, or
// null. If `right` is paired, so is `left`, or else it is a plain tile.
void gemm(Tile out, Left left, Right right, i64 rows, i64 depth, i64 columns, Tile start = {},
          Lookahead* ahead = nullptr);

// About how many requests such a product makes of `ahead`.
constexpr i64 kDepthPerRequest = 16;
constexpr i64 gemm_turns(i64 rows, i64 depth, i64 columns) {
  return rows / 8 * ceil_div(depth, kDepthPerRequest) * ceil_div(columns, kPanel);
}

}  // namespace scanfuse
