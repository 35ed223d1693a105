// Moves data between tensors and float32 tiles. Dtypes and strides end here: the kernels
// themselves see only tiles.
#pragma once

#include <vector>

#include "runtime.h"

namespace scanfuse {

struct Range {
  i64 first, count;

  i64 end() const { return first + count; }
};

// The `size` items from `first`, cut off at `end`.
inline Range block(i64 first, i64 size, i64 end) { return {first, std::min(size, end - first)}; }

// Rows of a matrix: a run of them, or the ones listed.
struct Rows {
  i64 first, count;
  const i64* list = nullptr;

  Rows(i64 first, i64 count) : first(first), count(count) {}
  Rows(Range run) : Rows(run.first, run.count) {}
  static Rows listed(const i64* list, i64 count) {
    Rows rows(0, count);
    rows.list = list;
    return rows;
  }

  i64 operator[](i64 i) const { return list ? list[i] : first + i; }
};

// In all that follows, `matrix` is (rows, columns); or (columns), as one row; or, for a run of
// rows, a map (height, width, columns) whose pixels are the rows.

// Zeroes each row of the tile from there up to a whole vector.
void read(const View& matrix, Rows rows, Range columns, Tile tile);

enum class Write { set, add };
void write(const View& matrix, Rows rows, Range columns, Tile tile, Write mode = Write::set);

// The rows where they lie if they already form a tile of whole vectors; else read into `spare`.
Tile borrow(const View& matrix, Range rows, Range columns, Tile spare);

// The same test alone: a null tile if they do not.
Tile in_place(const View& matrix, Range rows, Range columns);

i64 row_count(const View& matrix);
inline Range all_rows(const View& matrix) { return {0, row_count(matrix)}; }
inline Range all_columns(const View& matrix) { return {0, matrix.shape[matrix.rank - 1]}; }
inline Scratch read_all(const View& matrix) {
  if (!matrix) return {};
  Scratch tile(row_count(matrix), all_columns(matrix).count);
  read(matrix, all_rows(matrix), all_columns(matrix), tile);
  return tile;
}
inline void write_all(const View& matrix, Tile tile) {
  if (matrix) write(matrix, all_rows(matrix), all_columns(matrix), tile);
}

// Of a (rows, columns) matrix. A (columns) vector stays as it is.
View transposed(View matrix);

// Cache lines that will be wanted soon. An arithmetic loop requests a few per turn, so that
// memory and arithmetic overlap.
class Lookahead {
 public:
  void clear() { lines_.clear(), next_ = 0; }
  void add(const View& matrix, Rows rows, Range columns);
  void spread_over(i64 turns) { per_turn_ = ceil_div(i64(lines_.size()), std::max<i64>(turns, 1)); }

  SF_INLINE void request() {
    const i64 end = std::min(next_ + per_turn_, i64(lines_.size()));
    for (i64 i = next_; i < end; ++i) __builtin_prefetch(lines_[i], 0, 2);
    next_ = end;
  }

 private:
  std::vector<const char*> lines_;
  i64 next_ = 0, per_turn_ = 0;
};

}  // namespace scanfuse
