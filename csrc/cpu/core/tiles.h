// Moves data between tensors and float32 tiles. Dtypes and strides end here: the kernels
// themselves see only tiles.
#pragma once

#include <tuple>
#include <vector>

#include "cpu/core/threads.h"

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

// The padding is each row of the tile from there up to a whole vector.
enum class Padding { zero, keep };
void read(const View& matrix, Rows rows, Range columns, Tile tile, Padding padding = Padding::zero);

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

inline bool is_same(const View& a, const View& b) {
  return a.data == b.data && a.type == b.type && std::equal(a.shape, a.shape + a.rank, b.shape) &&
         std::equal(a.stride, a.stride + a.rank, b.stride);
}

// Cuts down any one axis of a view.
View narrow(View view, int axis, Range range);

// Of a tile of whole vectors. Each row of `out` is zeroed from there up to a whole vector.
void transpose(Tile out, Tile tile, i64 rows, i64 columns);

// Of a (rows, columns) matrix. A (columns) vector stays as it is.
View transposed(View matrix);

// Whether a tensor is large enough to be worth asking for ahead.
inline bool is_beyond_cache(const View& tensor) {
  return tensor && row_count(tensor) * all_columns(tensor).count > 1 << 17;
}

class Lookahead;

constexpr i64 kPixels = 96;  // per block; a multiple of each height of the micro-kernel

// A (batch, H, W, channels) tensor as blocks of pixels.
struct PixelBlocks {
  i64 pixels, largest, per_item, count;

  explicit PixelBlocks(const View& maps)
      : pixels(row_count(maps[0])),
        largest(std::min(pixels, kPixels)),
        per_item(ceil_div(pixels, kPixels)),
        count(per_item * maps.shape[0]) {}

  // Starts `ahead` on the block after this one, in each of the maps.
  void look_past(Lookahead& ahead, i64 b, Range done, std::initializer_list<const View*> maps,
                 i64 turns) const;

  // Calls body(batch item, pixels) for the blocks [begin, end).
  template <class Body>
  void visit(i64 begin, i64 end, Body body) const {
    for (i64 i = begin; i < end; ++i)
      body(i / per_item, block(i % per_item * kPixels, kPixels, pixels));
  }
};

// Where to compute rows of an output: in it, if they form a tile there, or else in `spare`.
struct Destination : Tile {
  Destination(const View& matrix, Range rows, Tile spare)
      : Tile(in_place(matrix, rows, all_columns(matrix))),
        matrix_(matrix),
        rows_(rows),
        direct_(data) {
    if (!direct_) static_cast<Tile&>(*this) = spare;
  }

  void commit() const {
    if (!direct_) write(matrix_, rows_, all_columns(matrix_), *this);
  }

 private:
  View matrix_;
  Range rows_;
  bool direct_;
};

// Memory that will be wanted soon. An arithmetic loop requests a few cache lines per turn, so
// that memory and arithmetic overlap.
class Lookahead {
 public:
  void clear() { runs_.clear(), next_run_ = 0, lines_ = 0, next_ = end_ = 0; }
  void add(const View& matrix, Rows rows, Range columns);
  void add(const View& matrix, Rows rows) {
    if (matrix) add(matrix, rows, all_columns(matrix));
  }
  void spread_over(i64 turns) { per_turn_ = ceil_div(lines_, std::max<i64>(turns, 1)); }

  SF_INLINE void request() {
    std::uintptr_t next = next_;
    for (i64 i = 0; i < per_turn_; ++i, next += kLine) {
      if (next >= end_) {
        if (next_run_ == runs_.size()) break;
        std::tie(next, end_) = runs_[next_run_++];
      }
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
    next_ = next;
  }

 private:
  static constexpr std::uintptr_t kLine = 64;
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> runs_;
  std::size_t next_run_ = 0;
  std::uintptr_t next_ = 0, end_ = 0;
  i64 lines_ = 0, per_turn_ = 0;
};

}  // namespace scanfuse
