// 3×3 convolution by Winograd's F(4×4, 3×3), at a quarter of the multiplications.
//
// Channels lie on the lanes. A thread transforms a batch of 6×6 patches, multiplies them by the
// transformed weights in 36 matrix products, and transforms the results back, all in cache. The
// points 0, ±5/8, ±3/2 and ∞ round less than the usual 0, ±1, ±2 and ∞.
#include <array>

#include "activations.h"
#include "gemm.h"
#include "kernels.h"

namespace scanfuse {
namespace {

constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr i64 kBatch = 24;  // patches

template <int Count>
using Vecs = std::array<Vec, Count>;

SF_INLINE Vecs<6> transform_input(const Vecs<6>& d) {
  const Vec even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1], even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
  return {d[4] + a2 * b2 * d[0] - (a2 + b2) * d[2], even_a + a * odd_a, even_a - a * odd_a,
          even_b + b * odd_b, even_b - b * odd_b, d[5] + a2 * b2 * d[1] - (a2 + b2) * d[3]};
}

SF_INLINE Vecs<6> transform_weight(const Vecs<3>& g) {
  constexpr float at_a = 1 / (2 * a2 * (a2 - b2)), at_b = 1 / (2 * b2 * (b2 - a2));
  const Vec even_a = g[0] + a2 * g[2], even_b = g[0] + b2 * g[2];
  return {g[0] * (1 / (a2 * b2)), (even_a + a * g[1]) * at_a, (even_a - a * g[1]) * at_a,
          (even_b + b * g[1]) * at_b, (even_b - b * g[1]) * at_b, g[2]};
}

SF_INLINE Vecs<4> transform_output(const Vecs<6>& m) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b, a * odd_a + b * odd_b, a2 * even_a + b2 * even_b, m[5] + a2 * a * odd_a + b2 * b * odd_b};
}

// Applies a transform down the columns and then along the rows of get(i, j).
template <int From, int To, Vecs<To> (*Transform)(const Vecs<From>&), class Get, class Put>
SF_INLINE void transform_square(Get get, Put put) {
  Vecs<To> columns[From];
  SF_UNROLL for (int j = 0; j < From; ++j) {
    Vecs<From> column;
    SF_UNROLL for (int i = 0; i < From; ++i) column[i] = get(i, j);
    columns[j] = Transform(column);
  }
  SF_UNROLL for (int i = 0; i < To; ++i) {
    Vecs<From> row;
    SF_UNROLL for (int j = 0; j < From; ++j) row[j] = columns[j][i];
    const Vecs<To> result = Transform(row);
    SF_UNROLL for (int j = 0; j < To; ++j) put(i, j, result[j]);
  }
}

// One (36·inputs, outputs) matrix from a weight of (outputs, inputs, 3, 3).
PackedMatrix transform_weights(const View& weight) {
  const i64 outputs = weight.shape[0], inputs = weight.shape[1];
  PackedMatrix packed(36 * inputs, outputs);
  parallel_for(ceil_div(outputs, kLanes), grain_for(200 * kLanes * inputs), [&](i64 begin, i64 end) {
    const Scratch taps(9 * inputs, kLanes);
    for (i64 c = begin * kLanes; c < end * kLanes; c += kLanes) {
      const View by_output{weight.data, weight.type, 2, {9 * inputs, outputs}, {1, weight.stride[0]}};
      read(by_output, all_rows(by_output), block(c, kLanes, outputs), taps);
      const Tile out = packed.at(0, c);
      for (i64 k = 0; k < inputs; ++k)
        transform_square<3, 6, transform_weight>([&](int i, int j) { return load(taps[9 * k + 3 * i + j]); },
                                                 [&](int i, int j, Vec v) { store(out[(6 * i + j) * inputs + k], v); });
    }
  });
  return packed;
}

}  // namespace

void conv3x3(const View& out, const View& x, const View& weight, const View& bias, const View& residual, bool with_relu) {
  advise_huge_pages(out);
  const i64 height = x.shape[1], width = x.shape[2], down = ceil_div(height, 4), across = ceil_div(width, 4);
  const Range inputs = all_columns(x), outputs = all_columns(out);
  const i64 pitch = padded(std::max(inputs.count, outputs.count)), patches = x.shape[0] * down * across;
  const PackedMatrix weights = transform_weights(weight);
  const Scratch shift = bias ? read_all(bias) : Scratch::zeros(1, outputs.count);

  // Calls body(item, top row, columns, patches before these) for each row of patches in a batch.
  const auto for_runs = [&](Range batch, auto body) {
    for (i64 done = 0; done < batch.count;) {
      const i64 patch = batch.first + done;
      const Range run = block(patch % across, batch.count - done, across);
      body(patch / across / down, patch / across % down * 4, Range{4 * run.first, 4 * run.count}, done);
      done += run.count;
    }
  };

  parallel_for(patches, grain_for(36 * inputs.count * padded(outputs.count)), [&](i64 begin, i64 end) {
    // Product i reads plane i + 1 and overwrites plane i. The odd length spreads them over the cache.
    const Scratch planes(37, kBatch * pitch + kLanes), staged(6 * (4 * kBatch + 2), pitch);
    Lookahead ahead;
    const auto plane = [&](int i) { return Tile{planes[i], pitch}; };
    const auto staged_row = [&](int i) { return staged.from(i * (4 * kBatch + 2)); };
    for (i64 first = begin; first < end; first += kBatch) {
      const Range batch = block(first, kBatch, end);
      for_runs(batch, [&](i64 item, i64 top, Range columns, i64 done) {
        const i64 left = std::max<i64>(columns.first - 1, 0), skipped = left - columns.first + 1;
        const Range inside = block(left, columns.count + 2 - skipped, width);
        Tile rows[6];
        for (int i = 0; i < 6; ++i) {
          const i64 y = top + i - 1;
          const bool on_map = y >= 0 && y < height;
          rows[i] = staged_row(i);
          if (on_map && inside.count == columns.count + 2) {
            rows[i] = borrow(x[item][y], inside, inputs, rows[i]);
            continue;
          }
          std::fill(rows[i][0], rows[i][on_map ? skipped : 0], 0.f);
          std::fill(rows[i][on_map ? skipped + inside.count : 0], rows[i][columns.count + 2], 0.f);
          if (on_map) read(x[item][y], inside, inputs, rows[i].from(skipped));
        }
        for_vectors(columns.count / 4, inputs.count, [&, stride = planes.pitch](i64 patch, i64 c) {
          float* const to = plane(1)[done + patch] + c;
          transform_square<6, 6, transform_input>([&](int i, int j) { return load(rows[i][4 * patch + j] + c); },
                                                  [&](int i, int j, Vec v) { store(to + (6 * i + j) * stride, v); });
        });
      });

      ahead.clear();
      const auto want = [&](const View& map, Range patches, i64 first_row, i64 end_row) {
        for_runs(patches, [&](i64 item, i64 top, Range columns, i64) {
          for (i64 y = top + first_row; y < std::min(top + end_row, height); ++y) ahead.add(map[item][y], block(columns.first, columns.count, width));
        });
      };
      want(residual, batch, 0, 4), want(out, batch, 0, 4), want(x, block(batch.end(), kBatch, end), 1, 5);
      ahead.spread_over(36 * gemm_turns(batch.count, inputs.count, outputs.count));
      for (int i = 0; i < 36; ++i) gemm(plane(i), plane(i + 1), weights.from(i * inputs.count), batch.count, inputs.count, outputs.count, {}, &ahead);

      for_runs(batch, [&](i64 item, i64 top, Range columns, i64 done) {
        for_vectors(columns.count / 4, outputs.count, [&, stride = planes.pitch, rows = staged_row(0)](i64 patch, i64 c) {
          const float* const from = plane(0)[done + patch] + c;
          transform_square<6, 4, transform_output>([&](int i, int j) { return load(from + (6 * i + j) * stride); },
                                                   [&](int i, int j, Vec v) { store(rows[i * (4 * kBatch + 2) + 4 * patch + j] + c, v); });
        });
        const Range inside = block(columns.first, columns.count, width);
        for (int i = 0; i < 4 && top + i < height; ++i) {
          const Tile values = staged_row(i), more = residual ? borrow(residual[item][top + i], inside, outputs, staged_row(5)) : Tile{};
          const Destination row(out[item][top + i], inside, values);
          for_vectors(inside.count, outputs.count, [=, to = Tile(row), biases = shift.data](i64 p, i64 c) {
            Vec v = load(values[p] + c) + load(biases + c);
            if (more.data) v += load(more[p] + c);
            store(to[p] + c, with_relu ? relu(v) : v);
          });
          row.commit();
        }
      });
    }
  });
}

}  // namespace scanfuse
