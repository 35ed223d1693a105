// What the forward and backward kernels of "1×1, depthwise 3×3, activation" share.
//
// A thread walks down a strip of columns and keeps the last three rows of the wide tensor in a
// ring in cache, so that tensor never reaches memory. With an output weight the activation is the
// gated FFN's, and the wide channels are ordered in groups: some gates, then their values.
#pragma once

#include "cpu/core/activations.h"
#include "cpu/norm/norm.h"
#include "cpu/conv/strips.h"

namespace scanfuse {

constexpr i64 kGroup = kPanel / 2;  // gates per panel

struct DepthwiseLayout {
  bool gated;
  i64 inputs, hidden, wide;

  explicit DepthwiseLayout(const DepthwiseWeights& w)
      : gated(w.out_weight),
        inputs(w.in_weight.shape[1]),
        hidden(w.in_weight.shape[0] / (gated ? 2 : 1)),
        wide(padded(hidden) * (gated ? 2 : 1)) {}

  // Calls body(channels of the weights, the first column of the wide tensor that holds them).
  template <class Body>
  void for_groups(Body body) const {
    for (i64 c = 0; c < hidden; c += gated ? kGroup : kPanel) {
      const Range channels = block(c, gated ? kGroup : kPanel, hidden);
      body(channels, gated ? 2 * c : c);
      if (gated) body(Range{hidden + c, channels.count}, 2 * c + padded(channels.count));
    }
  }
};

// The weights of the first two steps, in the wide tensor's order.
struct Expansion : DepthwiseLayout {
  static constexpr i64 kDepthwiseBias = 9, kInBias = 10, kRows = 11;
  PackedMatrix matrix;
  Scratch vectors;  // nine taps and the two biases

  Expansion(const DepthwiseWeights& w, bool in_bfloat16)
      : DepthwiseLayout(w), matrix(inputs, wide), vectors(Scratch::zeros(kRows, wide)) {
    for_groups([&](Range channels, i64 column) {
      read(transposed(w.in_weight), {0, inputs}, channels, matrix.at(0, column));
      read(transposed(w.depthwise), {0, 9}, channels, vectors.from(0, column));
      if (w.depthwise_bias)
        read(w.depthwise_bias, {0, 1}, channels, vectors.from(kDepthwiseBias, column));
      if (w.in_bias) read(w.in_bias, {0, 1}, channels, vectors.from(kInBias, column));
    });
    if (in_bfloat16) matrix.pair();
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

// Makes the rows of the wide tensor.
class Expander {
 public:
  Expander(const Expansion& e, const Strips& strips, const RowNorm& norm, i64 margin)
      : ring(strips.widest() + 2 * margin, e.wide),
        e_(e),
        norm_(norm),
        height_(strips.height),
        x_(strips, e.inputs, margin),
        several_(strips.rows_at_once() > 1),
        products_(several_ ? strips.most_pixels(0) : 0, e.wide) {}

  void restart() { x_.restart(); }

  // Moves on to row y, which may be beyond the map. The walk ends before row `end`.
  void reach(const View& x, i64 y, i64 end, const Margins& margins) {
    y_ = y, on_map_ = y >= 0 && y < height_;
    const i64 count = on_map_ ? x_.reach(x, y, end, margins.inside) : 0;
    if (count > 0 && norm_) norm_.apply(x_.spare, x_.values, count), x_.values = x_.spare;
    if (count > 0 && several_) multiply(products_, 0, count, e_.wide, nullptr);
  }

  // Puts a panel of that row in the ring.
  void put(i64 column, const Margins& margins, Lookahead* ahead = nullptr) const {
    const Tile row = ring.at(y_, column), inside = row.from(margins.skipped());
    const i64 count = margins.inside.count, columns = std::min(kPanel, e_.wide - column);
    margins.pad(row, !on_map_);
    if (on_map_ && several_) copy_tile(inside, products_.from(x_.offset, column), count, columns);
    else if (on_map_) multiply(inside, column, count, columns, ahead);
  }

  const Ring ring;

 private:
  void multiply(Tile out, i64 column, i64 count, i64 columns, Lookahead* ahead) const {
    gemm(out, x_.values, e_.matrix.from(0, column), count, e_.inputs, columns,
         repeated(e_.vectors[Expansion::kInBias] + column), ahead);
  }

  const Expansion& e_;
  const RowNorm& norm_;
  const i64 height_;
  RowsAhead x_;
  const bool several_;
  const Scratch products_;
  i64 y_ = 0;
  bool on_map_ = false;
};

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

}  // namespace scanfuse
