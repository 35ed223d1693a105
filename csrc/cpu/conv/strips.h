// Walks down strips of a map's columns, row by row. On a narrow map the products of several rows
// are made at once, as each streams its whole matrix from memory.
#pragma once

#include "cpu/core/gemm.h"

namespace scanfuse {

// A map as strips of at most `widest` columns, whose rows are the units of work.
struct Strips {
  i64 height, width, per_item, count;

  Strips(const View& maps, i64 widest)
      : height(maps.shape[1]),
        width(maps.shape[2]),
        per_item(ceil_div(width, widest)),
        count(maps.shape[0] * per_item * height) {}

  i64 widest() const { return ceil_div(width, per_item); }

  i64 rows_at_once() const { return width <= 24 ? std::min(height, 64 / width) : 1; }
  // In that many rows, with a margin on each side.
  i64 most_pixels(i64 margin) const {
    return std::max(rows_at_once() * width * (rows_at_once() > 1), widest() + 2 * margin);
  }
  // Of a map: those columns of one row, or several whole rows.
  Range pixels(Range rows, Range columns) const {
    return {rows.first * width + columns.first, rows.count * columns.count};
  }

  // Calls body(batch item, rows, columns) for the units [begin, end).
  template <class Body>
  void visit(i64 begin, i64 end, Body body) const {
    while (begin < end) {
      const i64 strip = begin / height % per_item, first = width * strip / per_item;
      const Range rows = block(begin % height, end - begin, height);
      body(begin / height / per_item, rows, Range{first, width * (strip + 1) / per_item - first});
      begin += rows.count;
    }
  }
};

// The columns of a strip, with a margin on each side, and the part of them that is on the map.
struct Margins {
  Range all, inside;

  Margins(Range strip, i64 margin, i64 width)
      : all{strip.first - margin, strip.count + 2 * margin} {
    const i64 first = std::max<i64>(all.first, 0);
    inside = {first, std::min(all.end(), width) - first};
  }

  i64 skipped() const { return inside.first - all.first; }

  // Zeroes what the convolution sees beyond the map, in one panel of a row.
  void pad(Tile row, bool whole_row) const {
    const i64 before = whole_row ? all.count : skipped(),
              after = whole_row ? all.count : skipped() + inside.count;
    std::fill(row[0], row[before], 0.f);
    std::fill(row[after], row[all.count], 0.f);
  }
};

// The rows of a map that a walk has come to.
class RowsAhead {
 public:
  RowsAhead(const Strips& strips, i64 channels, i64 margin)
      : spare(strips.most_pixels(margin), channels), strips_(strips) {}

  void restart() { held_ = {}; }

  // Moves on to row y. Returns how many pixels it had to read for that, none of them from row
  // `end`.
  i64 reach(const View& map, i64 y, i64 end, Range columns) {
    const bool is_new = y >= held_.end();
    if (is_new) {
      held_ = block(y, strips_.rows_at_once(), std::min(end, strips_.height));
      values = borrow(map, strips_.pixels(held_, columns), all_columns(map), spare);
    }
    offset = (y - held_.first) * columns.count;
    return is_new ? held_.count * columns.count : 0;
  }

  const Scratch spare;
  Tile values;
  i64 offset = 0;  // of row y among the pixels held

 private:
  const Strips& strips_;
  Range held_{};
};

// Rows that wait to be multiplied by a matrix and written to a map.
class RowsBehind {
 public:
  RowsBehind(const Strips& strips, Right matrix, i64 depth, i64 outputs)
      : strips_(strips),
        matrix_(matrix),
        depth_(depth),
        left_(strips.most_pixels(0), depth),
        result_(strips.most_pixels(0), outputs) {}

  // Where the next row goes.
  Tile next() const { return left_.from(waiting_ * strips_.width); }

  // Follows the filling of row y. The row before `end` is the walk's last.
  void finish_row(const View& out, const View& residual, i64 y, i64 end, Range columns) {
    if (++waiting_ < strips_.rows_at_once() && y + 1 < end) return;
    const Range pixels = strips_.pixels({y + 1 - waiting_, waiting_}, columns);
    const Destination rows(out, pixels, result_);
    gemm(rows, left_, matrix_, pixels.count, depth_, all_columns(out).count,
         starting_point(rows, residual, pixels, nullptr));
    rows.commit();
    waiting_ = 0;
  }

 private:
  const Strips& strips_;
  const Right matrix_;
  const i64 depth_;
  const Scratch left_, result_;
  i64 waiting_ = 0;
};

}  // namespace scanfuse
