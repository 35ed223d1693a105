// The gradient of the 3×3 convolution's weight, summed over the patches while it is still
// transformed. See winograd.h.
#include "kernels.h"
#include "winograd.h"

namespace scanfuse {
namespace {

using namespace winograd;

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

void conv3x3_backward(const View& dweight, const View& x, const View& dy) {
  const Patches patches(x);
  const i64 inputs = x.shape[3], outputs = dy.shape[3];
  const Slots slots(patches.count, std::max(kBatch, grain_for(36 * inputs * padded(outputs))));
  std::vector<LongSum> sums(slots.slots);
  slots.run([&](i64 slot, i64 begin, i64 end) {
    const Transformed left(inputs), right(outputs);
    LongSum& sum = sums[slot] = LongSum(36 * inputs, outputs);
    Lookahead ahead;
    for (i64 first = begin; first < end; first += kBatch) {
      const Range batch = block(first, kBatch, end), next = block(batch.end(), kBatch, end);
      left.fill<6, transform_input>(patches, x, batch),
          right.fill<4, spread_output>(patches, dy, batch);
      ahead.clear();
      patches.want(ahead, x, next, 1), patches.want(ahead, dy, next);
      ahead.spread_over(36 * gemm_turns(inputs, batch.count, outputs));
      for (int i = 0; i < 36; ++i)
        gemm(sum.from(i * inputs), Left::transposed(left.plane(i)), right.plane(i), inputs,
             batch.count, outputs, sum.from(i * inputs), &ahead);
      sum.count(batch.count);
    }
  });
  const Tile total = combine(sums);
  const Scratch taps(9 * inputs, outputs);
  for_vectors(inputs, outputs, [&](i64 k, i64 c) {
    transform_square<6, 3, gather_weight>(
        [&](int i, int j) { return load(total[(6 * i + j) * inputs + k] + c); },
        [&](int i, int j, Vec v) { store(taps[9 * k + 3 * i + j] + c, v); });
  });
  write_all(transposed(dweight), taps);
}

}  // namespace scanfuse
