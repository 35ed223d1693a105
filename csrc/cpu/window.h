// What the forward and backward kernels of "1×1, depthwise 3×3, activation" share.
//
// A thread walks down a strip of columns and keeps the last three rows of the wide tensor in a
// ring in cache, so that tensor never reaches memory. With an output weight the activation is the
// gated FFN's, and the wide channels are ordered in groups: some gates, then their values.
#pragma once

#include "activations.h"
#include "gemm.h"
#include "kernels.h"

namespace scanfuse {

constexpr i64 kGroup = kPanel / 2;  // gates per panel

struct WindowLayout {
  bool gated;
  i64 inputs, hidden, wide;

  explicit WindowLayout(const WindowWeights& w)
      : gated(w.out_weight),
        inputs(w.in_weight.shape[1]),
        hidden(w.in_weight.shape[0] / (gated ? 2 : 1)),
        wide(padded(hidden) * (gated ? 2 : 1)) {}

  // Calls body(channels of the weights, the first column of the wide tensor that holds them), on
  // several threads.
  template <class Body>
  void for_groups(Body body) const {
    const i64 size = gated ? kGroup : kPanel;
    parallel_for(ceil_div(hidden, size), grain_for(16 * kPanel * inputs), [&](i64 begin, i64 end) {
      for (i64 c = begin * size; c < end * size; c += size) {
        const Range channels = block(c, size, hidden);
        body(channels, gated ? 2 * c : c);
        if (gated) body(Range{hidden + c, channels.count}, 2 * c + padded(channels.count));
      }
    });
  }
};

// The weights of the first two steps, in the wide tensor's order.
struct Expansion : WindowLayout {
  static constexpr i64 kDepthwiseBias = 9, kInBias = 10, kRows = 11;
  PackedMatrix matrix;
  Scratch vectors;  // nine taps and the two biases

  explicit Expansion(const WindowWeights& w)
      : WindowLayout(w), matrix(inputs, wide), vectors(Scratch::zeros(kRows, wide)) {
    for_groups([&](Range channels, i64 column) {
      read(transposed(w.in_weight), {0, inputs}, channels, matrix.at(0, column));
      read(transposed(w.depthwise), {0, 9}, channels, vectors.from(0, column));
      if (w.depthwise_bias)
        read(w.depthwise_bias, {0, 1}, channels, vectors.from(kDepthwiseBias, column));
      if (w.in_bias) read(w.in_bias, {0, 1}, channels, vectors.from(kInBias, column));
    });
  }
};

// Three rows of the wide tensor, a panel at a time.
class Ring {
 public:
  Ring(i64 pixels, i64 wide)
      : pixels_(pixels + 1), rows_(3 * ceil_div(wide, kPanel) * pixels_, kPanel) {}

  Tile at(i64 y, i64 column) const {
    return rows_.from((column / kPanel * 3 + (y + 3) % 3) * pixels_, column % kPanel);
  }

 private:
  i64 pixels_;
  Scratch rows_;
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

// Puts a panel of row y of the wide tensor in the ring. `x` is null for a row beyond the map.
inline void expand(const Ring& ring, i64 y, i64 column, const Margins& margins, Tile x,
                   const Expansion& e, Lookahead* ahead = nullptr) {
  const Tile row = ring.at(y, column);
  margins.pad(row, !x.data);
  if (x.data)
    gemm(row.from(margins.skipped()), x, e.matrix.from(0, column), margins.inside.count, e.inputs,
         std::min(kPanel, e.wide - column), repeated(e.vectors[Expansion::kInBias] + column),
         ahead);
}

// Calls emit(p, the depthwise convolution at pixel p + 1 of the ring's row y) for one vector of
// channels. Each pixel is loaded once, and adds to the three results that it is part of.
template <bool Flipped = false, class Emit>
SF_INLINE void depthwise(const Ring& ring, i64 y, i64 column, i64 count, const Expansion& e,
                         Emit emit) {
  const float *top = ring.at(y - 1, column).data, *middle = ring.at(y, column).data,
              *bottom = ring.at(y + 1, column).data;
  Vec w[9];
  SF_UNROLL
  for (int i = 0; i < 9; ++i) w[i] = load(e.vectors[Flipped ? 8 - i : i] + column);
  const Vec bias = Flipped ? Vec{} : load(e.vectors[Expansion::kDepthwiseBias] + column);
  const auto add = [&](Vec sum, i64 p, int j) {
    return sum + load(top + p * kPanel) * w[j] + load(middle + p * kPanel) * w[3 + j] +
           load(bottom + p * kPanel) * w[6 + j];
  };
  Vec two_thirds = add(add(bias, 0, 0), 1, 1), one_third = add(bias, 1, 0);
  for (i64 p = 0; p < count; ++p) {
    const Vec done = add(two_thirds, p + 2, 2);
    two_thirds = add(one_third, p + 2, 1);
    one_third = add(bias, p + 2, 0);
    emit(p, done);
  }
}

// A map as strips of at most `widest` columns, whose rows are the units of work.
struct Strips {
  i64 height, width, per_item, count;

  Strips(const View& maps, i64 widest)
      : height(maps.shape[1]),
        width(maps.shape[2]),
        per_item(ceil_div(width, widest)),
        count(maps.shape[0] * per_item * height) {}

  i64 widest() const { return ceil_div(width, per_item); }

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

}  // namespace scanfuse
