#include "direct.h"

#include "activations.h"
#include "gemm.h"

namespace scanfuse::direct {
namespace {

constexpr i64 kMost = 64;  // pixels, in the whole batch
constexpr i64 kRows = 24;  // of a weight, at once

// An (outputs, inputs, 9) weight as a matrix, with a row per entry of the axis that lies outermost.
struct Flattened {
  int major;
  i64 channel_step, tap_step;  // along a row
  View matrix;

  explicit Flattened(const View& w)
      : major(w.stride[1] > w.stride[0]),
        channel_step(w.stride[1 - major]),
        tap_step(w.stride[2]),
        matrix{w.data, w.type, 2, {w.shape[major], 9 * w.shape[1 - major]}, {w.stride[major], 1}} {}

  bool is_dense() const {
    return (channel_step == 9 && tap_step == 1) ||
           (channel_step == 1 && 9 * tap_step == matrix.shape[1]);
  }
  i64 column(i64 channel, int tap) const { return channel * channel_step + tap * tap_step; }

  // For a left operand, which needs no whole vectors.
  Tile rows(Range some, Tile spare) const {
    if (matrix.type == DType::f32)
      return Tile{matrix.as<float>(), matrix.stride[0]}.from(some.first);
    read(matrix, some, all_columns(matrix), spare);
    return spare;
  }
};

// Rows of all the batch's pixels, with room for a shift to either side.
class Lanes : public Tile {
 public:
  Lanes(i64 rows, i64 pixels) : room_(rows + 2 * ceil_div(2 * kMost, padded(pixels)), pixels) {
    static_cast<Tile&>(*this) = room_.from(ceil_div(2 * kMost, room_.pitch));
  }

 private:
  Scratch room_;
};

// Each pixel's nine neighbours.
class Taps {
 public:
  explicit Taps(const View& maps) : pixels(row_count(maps)), width_(maps.shape[2]) {
    for (i64 p = 0; p < pixels; ++p)
      for (int tap = 0; tap < 9; ++tap) {
        const i64 y = p / width_ % maps.shape[1] + tap / 3 - 1, x = p % width_ + tap % 3 - 1;
        on_map_[tap][p / kLanes][p % kLanes] =
            -(y >= 0 && y < maps.shape[1] && x >= 0 && x < width_);
      }
  }

  SF_INLINE Vec of(const float* row, i64 p, int tap) const {
    return on_map_[tap][p / kLanes] ? load(row + p + (tap / 3 - 1) * width_ + tap % 3 - 1) : Vec{};
  }

  const i64 pixels;

 private:
  const i64 width_;
  IntVec on_map_[9][kMost / kLanes] = {};
};

Scratch read_pixels(const View& maps) {
  const i64 each = row_count(maps[0]);
  Scratch tile(row_count(maps), maps.shape[3]);
  for (i64 b = 0; b < maps.shape[0]; ++b)
    read(maps[b], {0, each}, all_columns(maps), tile.from(b * each));
  return tile;
}

Lanes read_lanes(const View& maps) {
  Lanes lanes(maps.shape[3], row_count(maps));
  transpose(lanes, read_pixels(maps), row_count(maps), maps.shape[3]);
  return lanes;
}

// A row per column of the weight: that channel's values under that tap.
Scratch unfold(const View& x, const Flattened& weight, bool flipped) {
  const Taps taps(x);
  const Lanes lanes = read_lanes(x);
  Scratch unfolded(9 * x.shape[3], taps.pixels);
  for (int tap = 0; tap < 9; ++tap)
    for_vectors(x.shape[3], taps.pixels, [&](i64 c, i64 p) {
      store(unfolded[weight.column(c, flipped ? 8 - tap : tap)] + p, taps.of(lanes[c], p, tap));
    });
  return unfolded;
}

// Both fill (outputs, pixels).

void multiply_unfolded(Tile result, const View& x, const Flattened& weight, bool flipped) {
  const Scratch unfolded = unfold(x, weight, flipped);
  const i64 pixels = row_count(x), depth = weight.matrix.shape[1];
  parallel_for(
      weight.matrix.shape[0], grain_for(depth * padded(pixels) / 4), [&](i64 begin, i64 end) {
        const Scratch spare(kRows, depth);
        for (i64 first = begin; first < end; first += kRows) {
          const Range some = block(first, kRows, end);
          gemm(result.from(first), weight.rows(some, spare), unfolded, some.count, depth, pixels);
        }
      });
}

void multiply_then_fold(Tile result, const View& x, const Flattened& weight, bool flipped) {
  const Taps taps(x);
  const i64 inputs = x.shape[3], count = weight.matrix.shape[1];
  const Lanes lanes = read_lanes(x), parts(count, taps.pixels);
  const Scratch spare(weight.matrix.type == DType::f32 ? 0 : inputs, count);
  const Tile matrix = weight.rows({0, inputs}, spare);
  parallel_for(count, grain_for(inputs * padded(taps.pixels) / 4), [&](i64 begin, i64 end) {
    gemm(parts.from(begin), Left::transposed(matrix.from(0, begin)), lanes, end - begin, inputs,
         taps.pixels);
  });
  for_vectors(count / 9, taps.pixels, [&](i64 c, i64 p) {
    Vec sum{};
    for (int tap = 0; tap < 9; ++tap)
      sum += taps.of(parts[weight.column(c, flipped ? 8 - tap : tap)], p, tap);
    store(result[c] + p, sum);
  });
}

}  // namespace

bool suits(const View& x, const View& weight) {
  return row_count(x) <= kMost && weight.shape[0] > 1 && weight.shape[1] > 1 &&
         Flattened(weight).is_dense();
}

void conv3x3(const View& out, const View& x, const View& weight, const View& bias,
             const View& residual, bool with_relu, bool flipped) {
  const Flattened flattened(weight);
  const i64 pixels = row_count(x), each = row_count(x[0]), outputs = out.shape[3];
  const Scratch lanes(outputs, pixels), y(pixels, outputs),
      shift = read_all(bias), more = residual ? read_pixels(residual) : Scratch();
  (flattened.major ? multiply_then_fold : multiply_unfolded)(lanes, x, flattened, flipped);
  transpose(y, lanes, outputs, pixels);
  for_vectors(pixels, outputs, [&](i64 p, i64 c) {
    const Vec v = load(y[p] + c) + (bias ? load(shift.data + c) : Vec{}) +
                  (residual ? load(more[p] + c) : Vec{});
    store(y[p] + c, with_relu ? relu(v) : v);
  });
  for (i64 b = 0; b < x.shape[0]; ++b) write_all(out[b], y.from(b * each));
}

void conv3x3_backward(const View& dweight, const View& dbias, const View& x, const View& dy) {
  const Flattened flattened(dweight);
  const i64 pixels = row_count(x), outputs = dy.shape[3], depth = 9 * x.shape[3];
  const Scratch incoming = read_pixels(dy), patches(pixels, depth),
                total = Scratch::zeros(1, outputs);
  transpose(patches, unfold(x, flattened, false), depth, pixels);
  parallel_for(outputs, grain_for(depth * padded(pixels) / 4), [&](i64 begin, i64 end) {
    const Scratch rows(kRows, depth);
    for (i64 first = begin; first < end; first += kRows) {
      const Range some = block(first, kRows, end);
      gemm(rows, Left::transposed(incoming.from(0, first)), patches, some.count, pixels, depth);
      write(flattened.matrix, some, {0, depth}, rows);
    }
  });
  add_rows(total.data, incoming, pixels, outputs);
  write_all(dbias, total);
}

}  // namespace scanfuse::direct
