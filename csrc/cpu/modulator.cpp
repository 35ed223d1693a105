// The modulator's two gates. One pass over the map finds each channel's mean and maximum, and each
// pixel's. A second pass, with pixels on the lanes, convolves the latter.
#include <limits>

#include "cpu/core/activations.h"
#include "cpu/norm/norm.h"

namespace scanfuse {
namespace {

constexpr i64 kReach = 3, kSide = 2 * kReach + 1;
constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Rows of values per pixel, numbered through the batch, with zeros on both sides.
struct Planes {
  const i64 count, height, width;
  Scratch values;

  Planes(i64 count, const View& x)
      : count(count),
        height(x.shape[1]),
        width(x.shape[2]),
        values(Scratch::zeros(count * x.shape[0] * height, width + 2 * kLanes + kReach)) {}

  float* at(i64 row, i64 plane = 0) const { return values[count * row + plane] + kReach; }
  void end_row(i64 row, i64 plane) const { std::fill_n(at(row, plane) + width, kLanes, 0.f); }

  // Calls body(i, the row i − kReach below this one, from kReach pixels to the left) inside the
  // map.
  template <class Body>
  SF_INLINE void for_window(i64 row, i64 plane, Body body) const {
    for (i64 y = row % height, i = std::max<i64>(0, kReach - y);
         i < std::min(kSide, height + kReach - y); ++i)
      body(i, at(row + i - kReach, plane) - kReach);
  }

  template <bool Flipped>
  SF_INLINE Vec convolve(i64 row, i64 plane, i64 p, Tile taps) const {
    Vec sums[kSide] = {};
    for_window(row, plane, [&](i64 i, const float* line) {
      SF_UNROLL
      for (int j = 0; j < kSide; ++j)
        sums[j] += load(line + p + j) * (Flipped ? taps[kSide - 1 - i][kSide - 1 - j] : taps[i][j]);
    });
    SF_UNROLL
    for (int j = 1; j < kSide; ++j) sums[0] += sums[j];
    return sums[0];
  }
};

// Calls body(row, pixels, their values) for each block of the rows [begin, end).
template <class Body>
void for_blocks(const View& x, i64 begin, i64 end, Body body) {
  const Scratch spare(kPixels, x.shape[3]);
  for (i64 row = begin; row < end; ++row)
    for (i64 first = 0; first < x.shape[2]; first += kPixels) {
      const Range pixels = block(first, kPixels, x.shape[2]);
      body(row, pixels,
           borrow(x[row / x.shape[1]][row % x.shape[1]], pixels, all_columns(x), spare));
    }
}

i64 rows_of(const View& x) { return x.shape[0] * x.shape[1]; }
i64 row_grain(const View& x) {
  return grain_for(16 * x.shape[2] * padded(x.shape[3]) + 100 * x.shape[2]);
}
Vec where(IntVec condition, Vec value) { return condition ? value : Vec{}; }

// Fills the planes of means and of maxima. For each vector of channels of each block, calls
// see(row, first channel, the values there, how many pixels).
template <class See>
void pool_pixels(const Planes& planes, const View& x, See see) {
  const i64 channels = x.shape[3];
  parallel_for(rows_of(x), row_grain(x), [&](i64 begin, i64 end) {
    for_blocks(x, begin, end, [&](i64 row, Range pixels, Tile values) {
      Vec largest[kPixels];
      std::fill_n(largest, padded(pixels.count), splat(kLowest));
      for (i64 c = 0; c < channels; c += kLanes) {
        const IntVec real =
            lane_numbers() < int(channels - c);  // a NaN reaches both gates through the means
        for (i64 p = 0; p < pixels.count; ++p)
          largest[p] = max(largest[p], real ? load(values[p] + c) : splat(kLowest));
        see(row, c, values.from(0, c), pixels.count);
      }
      for_row_sums(
          pixels.count, channels, [&](i64 p, i64 c) { return load(values[p] + c); },
          [&](i64 p, Vec sums) {
            store(planes.at(row, 0) + pixels.first + p, sums / float(channels));
            store(planes.at(row, 1) + pixels.first + p,
                  reduce_rows([&](int i) { return largest[p + i]; },
                              [](Vec a, Vec b) { return max(a, b); }));
          });
      planes.end_row(row, 0), planes.end_row(row, 1);
    });
  });
}

// The two 1×1 convolutions of the channel gate. Pools are two rows per item.
class Excitation {
 public:
  Excitation(const ModulatorWeights& weights, Tile pools, i64 batch)
      : batch_(batch),
        narrow_(weights.squeeze.shape[0]),
        channels_(weights.squeeze.shape[1]),
        pools_(pools),
        squeeze_(read_all(transposed(weights.squeeze))),
        excite_(read_all(transposed(weights.excite))),
        hidden_(2 * batch, narrow_),
        joined_(batch, narrow_) {
    gemm(hidden_, pools, squeeze_, 2 * batch, channels_, narrow_);
    for_vectors(batch, narrow_, [&](i64 b, i64 c) {
      store(joined_[b] + c, relu(load(hidden_[2 * b] + c)) + relu(load(hidden_[2 * b + 1] + c)));
    });
  }

  void write_gate(const View& gate) const {
    const Scratch logits(batch_, channels_);
    gemm(logits, joined_, excite_, batch_, narrow_, channels_);
    for_vectors(batch_, channels_,
                [&](i64 b, i64 c) { store(logits[b] + c, sigmoid(load(logits[b] + c))); });
    write_all(gate, logits);
  }

  // Returns the pools' gradient.
  Scratch backward(const ModulatorWeights& grads, const ModulatorWeights& weights,
                   Tile dlogits) const {
    const Scratch dweight(narrow_, channels_), djoined(batch_, narrow_),
        dhidden(2 * batch_, narrow_);
    gemm(dweight, Left::transposed(joined_), dlogits, narrow_, batch_, channels_);
    write_all(transposed(grads.excite), dweight);
    gemm(djoined, dlogits, read_all(weights.excite), batch_, channels_, narrow_);
    for_vectors(2 * batch_, narrow_, [&](i64 row, i64 c) {
      store(dhidden[row] + c, where(~(load(hidden_[row] + c) <= 0.f), load(djoined[row / 2] + c)));
    });
    gemm(dweight, Left::transposed(dhidden), pools_, narrow_, 2 * batch_, channels_);
    write_all(grads.squeeze, dweight);
    Scratch dpools(2 * batch_, channels_);
    gemm(dpools, dhidden, read_all(weights.squeeze), 2 * batch_, narrow_, channels_);
    return dpools;
  }

 private:
  const i64 batch_, narrow_, channels_;
  const Tile pools_;
  const Scratch squeeze_, excite_, hidden_, joined_;
};

// Some of a gate's gradient, before its sigmoid.
void read_dlogits(Tile out, const View& gate, const View& dgate, Range rows, Range columns) {
  const Scratch values(rows.count, columns.count);
  read(gate, rows, columns, values), read(dgate, rows, columns, out);
  for_vectors(rows.count, columns.count, [&](i64 row, i64 c) {
    const Vec value = load(values[row] + c);
    store(out[row] + c, load(out[row] + c) * value * (1.f - value));
  });
}

// A (batch, pixels) gate of an item, as (H, W).
View as_plane(const View& gate, i64 b, const View& x) {
  return {gate[b].data,
          gate.type,
          2,
          {x.shape[1], x.shape[2]},
          {x.shape[2] * gate.stride[1], gate.stride[1]}};
}

}  // namespace

void modulator_gates(const Gates& gates, const View& x, const ModulatorWeights& weights) {
  const i64 height = x.shape[1], width = x.shape[2], channels = x.shape[3];
  const Planes planes(2, x);
  const Scratch sums = Scratch::zeros(rows_of(x), channels), maxima(rows_of(x), channels),
                taps = read_all(weights.spatial);
  std::fill(maxima[0], maxima[rows_of(x)], kLowest);
  pool_pixels(planes, x, [&](i64 row, i64 c, Tile values, i64 count) {
    Vec sum{}, most = load(maxima[row] + c);
    for (i64 p = 0; p < count; ++p) sum += load(values[p]), most = max(most, load(values[p]));
    add_to(sums[row] + c, sum), store(maxima[row] + c, most);
  });

  parallel_for(rows_of(x), grain_for(100 * width), [&](i64 begin, i64 end) {
    const Scratch result(1, width);
    for (i64 row = begin; row < end; ++row) {
      for (i64 p = 0; p < width; p += kLanes)
        store(result.data + p, sigmoid(planes.convolve<false>(row, 0, p, taps) +
                                       planes.convolve<false>(row, 1, p, taps.from(kSide))));
      write(gates.by_pixel[row / height], {0, 1}, {row % height * width, width}, result);
    }
  });

  const Scratch pools(2 * x.shape[0], channels);
  for_vectors(x.shape[0], channels, [&](i64 b, i64 c) {
    Vec sum{}, most = splat(kLowest);
    for (i64 row = b * height; row < (b + 1) * height; ++row)
      sum += load(sums[row] + c), most = max(most, load(maxima[row] + c));
    store(pools[2 * b] + c, sum / float(height * width)), store(pools[2 * b + 1] + c, most);
  });
  write_all(gates.pools, pools);
  Excitation(weights, pools, x.shape[0]).write_gate(gates.by_channel);
}

// As in PyTorch, values that tie for a maximum share its gradient.
void modulator_gates_backward(const View& dx, const ModulatorWeights& grads, const View& x,
                              const ModulatorWeights& weights, const Gates& gates,
                              const Gates& dgates) {
  const i64 height = x.shape[1], width = x.shape[2], channels = x.shape[3];
  const Planes planes(2, x), incoming(1, x);
  const Scratch taps = read_all(weights.spatial), pooled = read_all(gates.pools),
                dlogits(x.shape[0], channels), ties = Scratch::zeros(rows_of(x), channels);
  read_dlogits(dlogits, gates.by_channel, dgates.by_channel, {0, x.shape[0]}, {0, channels});
  const Scratch dpooled = Excitation(weights, pooled, x.shape[0]).backward(grads, weights, dlogits);
  pool_pixels(planes, x, [&](i64 row, i64 c, Tile values, i64 count) {
    for (i64 p = 0; p < count; ++p)
      add_to(ties[row] + c,
             where(load(values[p]) == load(pooled[row / height * 2 + 1] + c), splat(1.f)));
  });
  for_vectors(x.shape[0], channels, [&](i64 b, i64 c) {
    Vec count{};
    for (i64 y = 0; y < height; ++y) count += load(ties[b * height + y] + c);
    store(dpooled[2 * b] + c, load(dpooled[2 * b] + c) / float(height * width)),
        store(dpooled[2 * b + 1] + c, load(dpooled[2 * b + 1] + c) / count);
  });
  for (i64 b = 0; b < x.shape[0]; ++b)
    read_dlogits({incoming.at(b * height), incoming.values.pitch}, as_plane(gates.by_pixel, b, x),
                 as_plane(dgates.by_pixel, b, x), {0, height}, {0, width});

  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    LongSum& sum = sums[0];  // the taps' gradient, lane by lane
    const Scratch result(kPixels, channels);
    for_blocks(x, begin, end, [&](i64 row, Range pixels, Tile values) {
      const float *maxima = planes.at(row, 1) + pixels.first, *most = pooled[row / height * 2 + 1];
      const auto is_largest = [&](i64 p, i64 c) {
        return (load(values[p] + c) == maxima[p]) & (lane_numbers() < int(channels - c));
      };
      float dmean[kPixels], dmax[kPixels];
      for_row_sums(
          pixels.count, channels, [&](i64 p, i64 c) { return where(is_largest(p, c), splat(1.f)); },
          [&](i64 p, Vec count) {
            store(dmean + p,
                  incoming.convolve<true>(row, 0, pixels.first + p, taps) / float(channels));
            store(dmax + p,
                  incoming.convolve<true>(row, 0, pixels.first + p, taps.from(kSide)) / count);
            const Vec dlogit = load(incoming.at(row) + pixels.first + p);
            for (i64 plane = 0; plane < 2; ++plane)
              planes.for_window(row, plane, [&](i64 i, const float* line) {
                SF_UNROLL
                for (int j = 0; j < kSide; ++j)
                  add_to(sum[plane * kSide + i] + j * kLanes,
                         dlogit * load(line + pixels.first + p + j));
              });
          });
      sum.count(pixels.count / kLanes + 1);
      const Tile own = dpooled.from(row / height * 2);
      for_vectors(pixels.count, channels, [&](i64 p, i64 c) {
        store(result[p] + c, load(own[0] + c) + dmean[p] +
                                 where(load(values[p] + c) == load(most + c), load(own[1] + c)) +
                                 where(is_largest(p, c), splat(dmax[p])));
      });
      write(dx[row / height][row % height], pixels, {0, channels}, result, Write::add);
    });
  };
  const Sums totals = parallel_sums(rows_of(x), row_grain(x), {{2 * kSide, kSide * kLanes}}, run);
  const Tile total = totals[0];
  for (i64 i = 0; i < 2 * kSide; ++i)
    for (i64 j = 0; j < kSide; ++j) total[i][j] = sum_lanes(load(total[i] + j * kLanes))[0];
  write_all(grads.spatial, total);
}

}  // namespace scanfuse
