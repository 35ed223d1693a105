// All that the modulator's gates need of a map, in one pass over it: each channel's mean and
// maximum, and each pixel's. A second pass, with pixels on the lanes, convolves the latter.
#include <limits>

#include "activations.h"
#include "norm.h"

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
    SF_UNROLL for (int j = 0; j < kSide; ++j) sums[j] += load(line + p + j) * (Flipped ? taps[kSide - 1 - i][kSide - 1 - j] : taps[i][j]);
    });
    SF_UNROLL for (int j = 1; j < kSide; ++j) sums[0] += sums[j];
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
      body(row, pixels, borrow(x[row / x.shape[1]][row % x.shape[1]], pixels, all_columns(x), spare));
    }
}

i64 rows_of(const View& x) { return x.shape[0] * x.shape[1]; }
i64 row_grain(const View& x) { return grain_for(16 * x.shape[2] * padded(x.shape[3]) + 100 * x.shape[2]); }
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
        const IntVec real = lane_numbers() < int(channels - c);  // a NaN reaches both gates through the means
        for (i64 p = 0; p < pixels.count; ++p) largest[p] = max(largest[p], real ? load(values[p] + c) : splat(kLowest));
        see(row, c, values.from(0, c), pixels.count);
      }
      for_row_sums(pixels.count, channels, [&](i64 p, i64 c) { return load(values[p] + c); }, [&](i64 p, Vec sums) {
        store(planes.at(row, 0) + pixels.first + p, sums / float(channels));
        store(planes.at(row, 1) + pixels.first + p, reduce_rows([&](int i) { return largest[p + i]; }, [](Vec a, Vec b) { return max(a, b); }));
      });
      planes.end_row(row, 0), planes.end_row(row, 1);
    });
  });
}

}  // namespace

void modulator_pools(const View& pools, const View& gate, const View& x, const View& weight) {
  const i64 height = x.shape[1], width = x.shape[2], channels = x.shape[3];
  const Planes planes(2, x);
  const Scratch sums = Scratch::zeros(rows_of(x), channels), maxima(rows_of(x), channels), taps = read_all(weight);
  std::fill(maxima[0], maxima[rows_of(x)], kLowest);
  pool_pixels(planes, x, [&](i64 row, i64 c, Tile values, i64 count) {
    Vec sum{}, most = load(maxima[row] + c);
    for (i64 p = 0; p < count; ++p) sum += load(values[p]), most = max(most, load(values[p]));
    add_to(sums[row] + c, sum), store(maxima[row] + c, most);
  });

  parallel_for(rows_of(x), grain_for(100 * width), [&](i64 begin, i64 end) {
    const Scratch result(1, width);
    for (i64 row = begin; row < end; ++row) {
      for (i64 p = 0; p < width; p += kLanes) store(result.data + p, sigmoid(planes.convolve<false>(row, 0, p, taps) + planes.convolve<false>(row, 1, p, taps.from(kSide))));
      write_all(gate[row / height][row % height], result);
    }
  });

  const Scratch both(2, channels);
  for (i64 b = 0; b < x.shape[0]; ++b) {
    for (i64 c = 0; c < channels; c += kLanes) {
      Vec sum{}, most = splat(kLowest);
      for (i64 row = b * height; row < (b + 1) * height; ++row) sum += load(sums[row] + c), most = max(most, load(maxima[row] + c));
      store(both[0] + c, sum / float(height * width)), store(both[1] + c, most);
    }
    write_all(pools[b], both);
  }
}

// As in PyTorch, values that tie for a maximum share its gradient.
void modulator_pools_backward(const View& dx, const View& dweight, const View& x, const View& weight, const View& pools, const View& dpools, const View& dlogits) {
  advise_huge_pages(dx);
  const i64 height = x.shape[1], width = x.shape[2], channels = x.shape[3];
  const Planes planes(2, x), incoming(1, x);
  const Scratch taps = read_all(weight), pooled = read_all(pools), dpooled = read_all(dpools), ties = Scratch::zeros(rows_of(x), channels);
  pool_pixels(planes, x, [&](i64 row, i64 c, Tile values, i64 count) {
    for (i64 p = 0; p < count; ++p) add_to(ties[row] + c, where(load(values[p]) == load(pooled[row / height * 2 + 1] + c), splat(1.f)));
  });
  for_vectors(x.shape[0], channels, [&](i64 b, i64 c) {
    Vec count{};
    for (i64 y = 0; y < height; ++y) count += load(ties[b * height + y] + c);
    store(dpooled[2 * b] + c, load(dpooled[2 * b] + c) / float(height * width)), store(dpooled[2 * b + 1] + c, load(dpooled[2 * b + 1] + c) / count);
  });
  for (i64 row = 0; row < rows_of(x); ++row) read(dlogits[row / height][row % height], {0, 1}, {0, width}, {incoming.at(row), 0});

  const Slots slots(rows_of(x), row_grain(x));
  std::vector<LongSum> dtaps(slots.slots);  // lane by lane
  slots.run([&](i64 slot, i64 begin, i64 end) {
    LongSum& sum = dtaps[slot] = LongSum(2 * kSide, kSide * kLanes);
    const Scratch result(kPixels, channels);
    for_blocks(x, begin, end, [&](i64 row, Range pixels, Tile values) {
      const float *maxima = planes.at(row, 1) + pixels.first, *most = pooled[row / height * 2 + 1];
      const auto is_largest = [&](i64 p, i64 c) { return (load(values[p] + c) == maxima[p]) & (lane_numbers() < int(channels - c)); };
      float dmean[kPixels], dmax[kPixels];
      for_row_sums(pixels.count, channels, [&](i64 p, i64 c) { return where(is_largest(p, c), splat(1.f)); }, [&](i64 p, Vec count) {
        store(dmean + p, incoming.convolve<true>(row, 0, pixels.first + p, taps) / float(channels));
        store(dmax + p, incoming.convolve<true>(row, 0, pixels.first + p, taps.from(kSide)) / count);
        const Vec dlogit = load(incoming.at(row) + pixels.first + p);
        for (i64 plane = 0; plane < 2; ++plane)
          planes.for_window(row, plane, [&](i64 i, const float* line) {
            SF_UNROLL for (int j = 0; j < kSide; ++j) add_to(sum[plane * kSide + i] + j * kLanes, dlogit * load(line + pixels.first + p + j));
          });
      });
      sum.count(pixels.count / kLanes + 1);
      const Tile own = dpooled.from(row / height * 2);
      for_vectors(pixels.count, channels, [&](i64 p, i64 c) {
        store(result[p] + c, load(own[0] + c) + dmean[p] + where(load(values[p] + c) == load(most + c), load(own[1] + c)) + where(is_largest(p, c), splat(dmax[p])));
      });
      write(dx[row / height][row % height], pixels, {0, channels}, result);
    });
  });
  const Tile total = combine(dtaps);
  for (i64 i = 0; i < 2 * kSide; ++i)
    for (i64 j = 0; j < kSide; ++j) total[i][j] = sum_lanes(load(total[i] + j * kLanes))[0];
  write_all(dweight, total);
}

}  // namespace scanfuse
