// The gradients of the 3×3 convolution's weight and bias. A batch of patches is summed while it is
// still transformed. See winograd.h.
#include "cpu/kernels.h"
#include "cpu/core/sums.h"
#include "cpu/conv/winograd.h"

namespace scanfuse {
namespace {

using namespace winograd;

constexpr i64 kInputs = 24;  // at once

// The transposes of the forward pass's transforms of the output and of the weight.

SF_INLINE Vecs<6> spread_output(const Vecs<4>& y) {
  const Vec even_a = y[0] + a2 * y[2], odd_a = a * y[1] + a2 * a * y[3], even_b = y[0] + b2 * y[2],
            odd_b = b * y[1] + b2 * b * y[3];
  return {y[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, y[3]};
}

SF_INLINE Vecs<3> gather_weight(const Vecs<6>& m) {
  const Vec even_a = (m[1] + m[2]) * at_a, odd_a = (m[1] - m[2]) * at_a,
            even_b = (m[3] + m[4]) * at_b, odd_b = (m[3] - m[4]) * at_b;
  return {m[0] * at_0 + even_a + even_b, a * odd_a + b * odd_b, m[5] + a2 * even_a + b2 * even_b};
}

}  // namespace

void conv3x3_backward(const View& dweight, const View& dbias, const View& x, const View& dy) {
  const Patches patches(x);
  const i64 inputs = x.shape[3], outputs = dy.shape[3];
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    const Transformed left(inputs), right(outputs);
    const Scratch products(36 * kInputs, kPanel);
    const Tile taps = sums[0];
    Lookahead ahead;
    for (i64 first = begin; first < end; first += kBatch) {
      const Range batch = block(first, kBatch, end), next = block(batch.end(), kBatch, end);
      left.fill<6, transform_input>(patches, x, batch);
      right.fill<4, spread_output>(patches, dy, batch, [&](Tile row, i64 count) {
        if (dbias) sums[1].add_rows(row, count);
      });
      ahead.clear();
      patches.want(ahead, x, next, 1), patches.want(ahead, dy, next);
      ahead.spread_over(36 * gemm_turns(inputs, batch.count, outputs));
      for (i64 panel = 0; panel < outputs; panel += kPanel)
        for (i64 top = 0; top < inputs; top += kInputs) {
          const i64 rows = std::min(kInputs, inputs - top),
                    columns = std::min(kPanel, outputs - panel);
          for (int i = 0; i < 36; ++i)
            gemm({products[i], 36 * kPanel}, Left::transposed(left.plane(i).from(0, top)),
                 right.plane(i).from(0, panel), rows, batch.count, columns, {}, &ahead);
          for_vectors(rows, columns, [=, from = products.data](i64 k, i64 c) {
            transform_square<6, 3, gather_weight>(
                [&](int i, int j) { return load(from + (36 * k + 6 * i + j) * kPanel + c); },
                [&](int i, int j, Vec v) {
                  add_to(taps[9 * (top + k) + 3 * i + j] + panel + c, v);
                });
          });
        }
      sums[0].count(batch.count);
    }
  };
  const i64 grain = std::max<i64>(4, grain_for(36 * (inputs + 8) * padded(outputs)));
  const Sums totals =
      parallel_sums(patches.count, grain, {{9 * inputs, outputs}, {1, outputs}}, run);
  const View by_tap{dweight.data,
                    dweight.type,
                    3,
                    {inputs, 9, outputs},
                    {dweight.stride[1], dweight.stride[2], dweight.stride[0]}};
  write_all(by_tap, totals[0]), write_all(dbias, totals[1]);
}

}  // namespace scanfuse
