// 3×3 convolution by Winograd's F(4×4, 3×3), at a quarter of the multiplications.
//
// Channels lie on the lanes. A thread transforms a batch of 6×6 patches and makes 36 matrix
// products of them, all in cache. The points 0, ±5/8, ±3/2 and ∞ round less than the usual 0, ±1,
// ±2 and ∞.
#pragma once

#include <array>

#include "cpu/core/gemm.h"

namespace scanfuse::winograd {

constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr float at_0 = 1 / (a2 * b2), at_a = 1 / (2 * a2 * (a2 - b2)),
                at_b = 1 / (2 * b2 * (b2 - a2));
constexpr i64 kBatch = 24;  // patches

template <int Count>
using Vecs = std::array<Vec, Count>;

SF_INLINE Vecs<6> transform_input(const Vecs<6>& d) {
  const Vec even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1], even_b = d[4] - a2 * d[2],
            odd_b = d[3] - a2 * d[1];
  return {d[4] + a2 * b2 * d[0] - (a2 + b2) * d[2],
          even_a + a * odd_a,
          even_a - a * odd_a,
          even_b + b * odd_b,
          even_b - b * odd_b,
          d[5] + a2 * b2 * d[1] - (a2 + b2) * d[3]};
}

// Applies a transform down the columns and then along the rows of get(i, j).
template <int From, int To, Vecs<To> (*Transform)(const Vecs<From>&), class Get, class Put>
SF_INLINE void transform_square(Get get, Put put) {
  Vecs<To> columns[From];
  SF_UNROLL
  for (int j = 0; j < From; ++j) {
    Vecs<From> column;
    SF_UNROLL
    for (int i = 0; i < From; ++i) column[i] = get(i, j);
    columns[j] = Transform(column);
  }
  SF_UNROLL
  for (int i = 0; i < To; ++i) {
    Vecs<From> row;
    SF_UNROLL
    for (int j = 0; j < From; ++j) row[j] = columns[j][i];
    const Vecs<To> result = Transform(row);
    SF_UNROLL
    for (int j = 0; j < To; ++j) put(i, j, result[j]);
  }
}

// The 4×4 patches of a batch of maps, numbered by rows.
struct Patches {
  i64 height, width, down, across, count;

  explicit Patches(const View& maps)
      : height(maps.shape[1]),
        width(maps.shape[2]),
        down(ceil_div(height, 4)),
        across(ceil_div(width, 4)),
        count(maps.shape[0] * down * across) {}

  // Calls body(item, top row, columns, patches before these) for each row of patches in a batch.
  template <class Body>
  void for_runs(Range batch, Body body) const {
    for (i64 done = 0; done < batch.count;) {
      const i64 patch = batch.first + done;
      const Range run = block(patch % across, batch.count - done, across);
      body(patch / across / down, patch / across % down * 4, Range{4 * run.first, 4 * run.count},
           done);
      done += run.count;
    }
  }

  void want(Lookahead& ahead, const View& maps, Range batch, i64 shift = 0) const {
    if (!is_beyond_cache(maps)) return;
    for_runs(batch, [&](i64 item, i64 top, Range columns, i64) {
      for (i64 y = top + shift; y < std::min(top + shift + 4, height); ++y)
        ahead.add(maps[item][y], block(columns.first, columns.count, width));
    });
  }
};

// A batch of transformed patches: for each of their 36 points, a (patches, channels) plane.
class Transformed {
 public:
  static constexpr i64 kRow = 4 * kBatch + 2;  // pixels

  // There is one spare plane, before the first. Their odd length spreads them over the cache.
  explicit Transformed(i64 channels)
      : pitch_(padded(channels)),
        planes_(37, kBatch * pitch_ + kLanes),
        staged_(6 * kRow, pitch_) {}

  Tile plane(int point) const { return {planes_[point + 1], pitch_}; }
  i64 stride() const { return planes_.pitch; }
  Tile staged_row(int i) const { return staged_.from(i * kRow); }

  // From the Side × Side pixels around each patch, with zeros beyond the map. It shows each run
  // of them to see(pixels, how many).
  template <int Side, Vecs<6> (*Transform)(const Vecs<Side>&), class See = void (*)(Tile, i64)>
  void fill(
      const Patches& patches, const View& maps, Range batch, See see = [](Tile, i64) {}) const {
    constexpr i64 kMargin = (Side - 4) / 2;
    const Range channels = all_columns(maps);
    patches.for_runs(batch, [&](i64 item, i64 top, Range columns, i64 done) {
      const i64 left = std::max<i64>(columns.first - kMargin, 0),
                skipped = left - columns.first + kMargin, wanted = columns.count + 2 * kMargin;
      const Range inside = block(left, wanted - skipped, patches.width);
      Tile rows[Side];
      for (int i = 0; i < Side; ++i) {
        const i64 y = top + i - kMargin;
        const bool on_map = y >= 0 && y < patches.height;
        rows[i] = staged_row(i);
        if (on_map && inside.count == wanted) {
          rows[i] = borrow(maps[item][y], inside, channels, rows[i]);
          continue;
        }
        std::fill(rows[i][0], rows[i][on_map ? skipped : 0], 0.f);
        std::fill(rows[i][on_map ? skipped + inside.count : 0], rows[i][wanted], 0.f);
        if (on_map) read(maps[item][y], inside, channels, rows[i].from(skipped));
      }
      for (const Tile row : rows) see(row, wanted);
      for_vectors(columns.count / 4, channels.count,
                  [&, first = plane(0), step = stride()](i64 patch, i64 c) {
                    float* const to = first[done + patch] + c;
                    transform_square<Side, 6, Transform>(
                        [&](int i, int j) { return load(rows[i][4 * patch + j] + c); },
                        [&](int i, int j, Vec v) { store(to + (6 * i + j) * step, v); });
                  });
    });
  }

 private:
  i64 pitch_;
  Scratch planes_, staged_;
};

}  // namespace scanfuse::winograd
