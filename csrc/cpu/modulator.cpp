// All that the modulator's gates need of a map, in one pass over it: each channel's mean and
// maximum, and each pixel's. A second pass, with pixels on the lanes, convolves the latter.
#include <limits>

#include "activations.h"
#include "norm.h"

namespace scanfuse {

void modulator_pools(const View& pools, const View& gate, const View& x, const View& weight) {
  constexpr i64 kReach = 3, kSide = 2 * kReach + 1;
  const Vec lowest = splat(-std::numeric_limits<float>::infinity());
  const i64 batch = x.shape[0], height = x.shape[1], width = x.shape[2];
  const Range channels = all_columns(x);
  const Scratch planes(2 * batch * height, width + 2 * kLanes + kReach);  // a row of means, then one of maxima
  const Scratch by_row(2 * batch * height, channels.count);

  parallel_for(batch * height, grain_for(16 * width * channels.count), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, channels.count);
    for (i64 row = begin; row < end; ++row) {
      float *means = planes[2 * row] + kReach, *maxima = planes[2 * row + 1] + kReach;
      for (i64 c = 0; c < channels.count; c += kLanes) store(by_row[2 * row] + c, Vec{}), store(by_row[2 * row + 1] + c, lowest);
      for (i64 first = 0; first < width; first += kPixels) {
        const Range pixels = block(first, kPixels, width);
        const Tile values = borrow(x[row / height][row % height], pixels, channels, spare);
        Vec largest[kPixels];
        std::fill_n(largest, padded(pixels.count), lowest);
        for (i64 c = 0; c < channels.count; c += kLanes) {
          const IntVec real = lane_numbers() < int(channels.count - c);
          Vec sum{}, most = lowest;
          for (i64 p = 0; p < pixels.count; ++p) {  // a NaN reaches both gates through the means
            const Vec v = load(values[p] + c);
            sum += v, most = max(most, v), largest[p] = max(largest[p], real ? v : lowest);
          }
          add_to(by_row[2 * row] + c, sum);
          store(by_row[2 * row + 1] + c, max(load(by_row[2 * row + 1] + c), most));
        }
        for_row_sums(pixels.count, channels.count, [&](i64 p, i64 c) { return load(values[p] + c); }, [&](i64 p, Vec sums) {
          store(means + first + p, sums / float(channels.count));
          store(maxima + first + p, reduce_rows([&](int i) { return largest[p + i]; }, [](Vec a, Vec b) { return max(a, b); }));
        });
      }
      for (float* plane : {means, maxima}) std::fill(plane - kReach, plane, 0.f), std::fill(plane + width, plane - kReach + planes.pitch, 0.f);
    }
  });

  const Scratch taps = read_all(weight);  // (2·7, 7)
  parallel_for(batch * height, grain_for(100 * width), [&](i64 begin, i64 end) {
    const Scratch result(1, width);
    for (i64 row = begin; row < end; ++row) {
      const i64 y = row % height;
      for (i64 p = 0; p < width; p += kLanes) {
        Vec sums[kSide] = {};
        for (i64 i = std::max<i64>(0, kReach - y); i < std::min(kSide, height + kReach - y); ++i)
          for (i64 plane = 0; plane < 2; ++plane)
            SF_UNROLL for (int j = 0; j < kSide; ++j)
              sums[j] += load(planes[2 * (row + i - kReach) + plane] + p + j) * taps[plane * kSide + i][j];
        SF_UNROLL for (int j = 1; j < kSide; ++j) sums[0] += sums[j];
        store(result.data + p, sigmoid(sums[0]));
      }
      write_all(gate[row / height][y], result);
    }
  });

  for (i64 b = 0; b < batch; ++b) {
    const Tile rows = by_row.from(2 * b * height);
    for (i64 c = 0; c < channels.count; c += kLanes) {
      Vec sum{}, most = lowest;
      for (i64 y = 0; y < height; ++y) sum += load(rows[2 * y] + c), most = max(most, load(rows[2 * y + 1] + c));
      store(rows[0] + c, sum / float(height * width)), store(rows[1] + c, most);
    }
    write_all(pools[b], rows);
  }
}

}  // namespace scanfuse
