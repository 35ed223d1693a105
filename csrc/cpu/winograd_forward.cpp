// The 3×3 convolution. See winograd.h.
#include "activations.h"
#include "kernels.h"
#include "winograd.h"

namespace scanfuse {
namespace {

using namespace winograd;

SF_INLINE Vecs<6> transform_weight(const Vecs<3>& g) {
  const Vec even_a = g[0] + a2 * g[2], even_b = g[0] + b2 * g[2];
  return {g[0] * at_0,
          (even_a + a * g[1]) * at_a,
          (even_a - a * g[1]) * at_a,
          (even_b + b * g[1]) * at_b,
          (even_b - b * g[1]) * at_b,
          g[2]};
}

SF_INLINE Vecs<4> transform_output(const Vecs<6>& m) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b, a * odd_a + b * odd_b, a2 * even_a + b2 * even_b,
          m[5] + a2 * a * odd_a + b2 * b * odd_b};
}

// One (36·inputs, outputs) matrix from a weight of (outputs, inputs, 9).
PackedMatrix transform_weights(const View& weight, bool flipped) {
  const i64 outputs = weight.shape[0], inputs = weight.shape[1];
  // The taps are read as a map, in the order in which they lie.
  const bool by_tap = weight.stride[1] < weight.stride[2] && weight.stride[0] > weight.stride[1];
  const int outer = by_tap ? 2 : 1, inner = 3 - outer;
  const View map{weight.data,
                 weight.type,
                 3,
                 {weight.shape[outer], weight.shape[inner], outputs},
                 {weight.stride[outer], weight.stride[inner], weight.stride[0]}};
  const i64 input_step = by_tap ? 1 : 9, tap_step = by_tap ? inputs : 1;
  PackedMatrix packed(36 * inputs, outputs);
  const auto run = [&](i64 begin, i64 end) {
    const Scratch taps(9 * inputs, kLanes);
    const Tile from{taps[flipped ? 8 * tap_step : 0], (flipped ? -tap_step : tap_step) * kLanes};
    for (i64 c = begin * kLanes; c < end * kLanes; c += kLanes) {
      read(map, all_rows(map), block(c, kLanes, outputs), taps);
      const Tile out = packed.at(0, c);
      for (i64 k = 0; k < inputs; ++k)
        transform_square<3, 6, transform_weight>(
            [&](int i, int j) { return load(from[3 * i + j] + k * input_step * kLanes); },
            [&](int i, int j, Vec v) { store(out[(6 * i + j) * inputs + k], v); });
    }
  };
  parallel_for(ceil_div(outputs, kLanes), grain_for(200 * kLanes * inputs), run);
  return packed;
}

}  // namespace

void conv3x3(const View& out, const View& x, const View& weight, const View& bias,
             const View& residual, bool with_relu, bool flipped) {
  advise_huge_pages(out);
  const Patches patches(x);
  const Range inputs = all_columns(x), outputs = all_columns(out);
  const PackedMatrix weights = transform_weights(weight, flipped);
  const Scratch shift = bias ? read_all(bias) : Scratch::zeros(1, outputs.count);

  const auto run = [&](i64 begin, i64 end) {
    const Transformed work(std::max(inputs.count, outputs.count));
    Lookahead ahead;
    for (i64 first = begin; first < end; first += kBatch) {
      const Range batch = block(first, kBatch, end);
      work.fill<6, transform_input>(patches, x, batch);
      ahead.clear();
      patches.want(ahead, residual, batch), patches.want(ahead, out, batch),
          patches.want(ahead, x, block(batch.end(), kBatch, end), 1);
      ahead.spread_over(36 * gemm_turns(batch.count, inputs.count, outputs.count));
      for (int i = 0; i < 36; ++i)  // each into the plane before it
        gemm(work.plane(i - 1), work.plane(i), weights.from(i * inputs.count), batch.count,
             inputs.count, outputs.count, {}, &ahead);

      patches.for_runs(batch, [&](i64 item, i64 top, Range columns, i64 done) {
        for_vectors(columns.count / 4, outputs.count,
                    [&, stride = work.stride(), rows = work.staged_row(0)](i64 patch, i64 c) {
                      const float* const from = work.plane(-1)[done + patch] + c;
                      transform_square<6, 4, transform_output>(
                          [&](int i, int j) { return load(from + (6 * i + j) * stride); },
                          [&](int i, int j, Vec v) {
                            store(rows[i * Transformed::kRow + 4 * patch + j] + c, v);
                          });
                    });
        const Range inside = block(columns.first, columns.count, patches.width);
        for (int i = 0; i < 4 && top + i < patches.height; ++i) {
          const Tile values = work.staged_row(i),
                     more = residual ? borrow(residual[item][top + i], inside, outputs,
                                              work.staged_row(5))
                                     : Tile{};
          const Destination row(out[item][top + i], inside, values);
          for_vectors(inside.count, outputs.count,
                      [=, to = Tile(row), biases = shift.data](i64 p, i64 c) {
                        Vec v = load(values[p] + c) + load(biases + c);
                        if (more.data) v += load(more[p] + c);
                        store(to[p] + c, with_relu ? relu(v) : v);
                      });
          row.commit();
        }
      });
    }
  };
  parallel_for(patches.count, grain_for(36 * (inputs.count + 8) * padded(outputs.count)), run);
}

}  // namespace scanfuse
