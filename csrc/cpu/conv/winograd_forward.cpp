// The 3×3 convolution. See winograd.h. Threads take batches of patches and share the transformed
// weights; or, where those are the larger, take some outputs and share the transformed patches.
#include "cpu/core/activations.h"
#include "cpu/kernels.h"
#include "cpu/conv/winograd.h"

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

constexpr i64 kOutputs = 2 * kLanes;  // that a thread takes at once

// From a weight of (outputs, inputs, 9) to 36 (inputs, outputs) matrices, for the vectors [begin,
// end). Each has an odd number of rows, which spreads them over the cache.
void transform_weights(const PackedMatrix& packed, const View& weight, bool flipped, i64 begin,
                       i64 end) {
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
  const Scratch taps(9 * inputs, kLanes);
  const Tile from{taps[flipped ? 8 * tap_step : 0], (flipped ? -tap_step : tap_step) * kLanes};
  for (i64 c = begin * kLanes; c < end * kLanes; c += kLanes) {
    read(map, all_rows(map), block(c, kLanes, outputs), taps);
    const Tile out = packed.at(0, c);
    for (i64 k = 0; k < inputs; ++k)
      transform_square<3, 6, transform_weight>(
          [&](int i, int j) { return load(from[3 * i + j] + k * input_step * kLanes); },
          [&](int i, int j, Vec v) { store(out[(6 * i + j) * (inputs | 1) + k], v); });
  }
}

// The rest of the convolution, for some or all of its outputs.
class Outputs {
 public:
  Outputs(const View& out, const View& bias, const View& residual, bool with_relu, Range some)
      : out_(narrow(out, 3, some)),
        residual_(narrow(residual, 3, some)),
        with_relu_(with_relu),
        patches_(out),
        channels_{0, some.count},
        shift_(bias ? read_all(narrow(bias, 0, some)) : Scratch::zeros(1, some.count)) {}

  // `work` may be `source`, as each product goes to the plane before its own.
  void run(const Transformed& work, const Transformed& source, i64 inputs,
           const PackedMatrix& weights, Range batch, Lookahead* ahead) const {
    for (int i = 0; i < 36; ++i)
      gemm(work.plane(i - 1), source.plane(i), weights.from(i * (inputs | 1)), batch.count, inputs,
           channels_.count, {}, ahead);
    patches_.for_runs(batch, [&](i64 item, i64 top, Range columns, i64 done) {
      const Tile planes = work.plane(-1).from(done), rows = work.staged_row(0);
      for_vectors(
          columns.count / 4, channels_.count, [=, stride = work.stride()](i64 patch, i64 c) {
            transform_square<6, 4, transform_output>(
                [&](int i, int j) { return load(planes[patch] + c + (6 * i + j) * stride); },
                [&](int i, int j, Vec v) {
                  store(rows[i * Transformed::kRow + 4 * patch + j] + c, v);
                });
          });
      for (int i = 0; i < 4 && top + i < patches_.height; ++i)
        write_row(item, top + i, block(columns.first, columns.count, patches_.width),
                  work.staged_row(i), work.staged_row(5));
    });
  }

 private:
  void write_row(i64 item, i64 y, Range pixels, Tile values, Tile spare) const {
    const Tile more = residual_ ? borrow(residual_[item][y], pixels, channels_, spare) : Tile{};
    const Destination row(out_[item][y], pixels, values);
    for_vectors(pixels.count, channels_.count,
                [=, to = Tile(row), shift = shift_.data, with_relu = with_relu_](i64 p, i64 c) {
                  Vec v = load(values[p] + c) + load(shift + c);
                  if (more.data) v += load(more[p] + c);
                  store(to[p] + c, with_relu ? relu(v) : v);
                });
    row.commit();
  }

  const View out_, residual_;
  const bool with_relu_;
  const Patches patches_;
  const Range channels_;
  const Scratch shift_;
};

}  // namespace

void conv3x3(const View& out, const View& x, const View& weight, const View& bias,
             const View& residual, bool with_relu, bool flipped) {
  if (out.data != residual.data) advise_huge_pages(out);
  const Patches patches(x);
  const i64 inputs = x.shape[3], outputs = out.shape[3], depth = 36 * (inputs | 1);

  if (outputs > std::max(patches.count, kOutputs)) {
    std::vector<Transformed> sources;
    for (i64 first = 0; first < patches.count; first += kBatch) sources.emplace_back(inputs);
    const auto batch = [&](i64 i) { return block(i * kBatch, kBatch, patches.count); };
    parallel_for(sources.size(), 1, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i) sources[i].fill<6, transform_input>(patches, x, batch(i));
    });
    const auto run = [&](i64 begin, i64 end) {
      const PackedMatrix weights(depth, kOutputs);
      const Transformed work(kOutputs);
      for (i64 c = begin * kLanes; c < end * kLanes; c += kOutputs) {
        const Range some = block(c, kOutputs, std::min(outputs, end * kLanes));
        transform_weights(weights, narrow(weight, 0, some), flipped, 0,
                          ceil_div(some.count, kLanes));
        const Outputs rest(out, bias, residual, with_relu, some);
        for (std::size_t i = 0; i < sources.size(); ++i)
          rest.run(work, sources[i], inputs, weights, batch(i), nullptr);
      }
    };
    return parallel_for(ceil_div(outputs, kLanes), grain_for(depth * kLanes * (patches.count + 8)),
                        run);
  }

  const PackedMatrix weights(depth, outputs);
  parallel_for(ceil_div(outputs, kLanes), grain_for(8 * depth * kLanes), [&](i64 begin, i64 end) {
    transform_weights(weights, weight, flipped, begin, end);
  });
  const Outputs rest(out, bias, residual, with_relu, {0, outputs});
  const auto run = [&](i64 begin, i64 end) {
    const Transformed work(std::max(inputs, outputs));
    Lookahead ahead;
    for (i64 first = begin; first < end; first += kBatch) {
      const Range batch = block(first, kBatch, end);
      work.fill<6, transform_input>(patches, x, batch);
      ahead.clear();
      patches.want(ahead, residual, batch), patches.want(ahead, out, batch);
      patches.want(ahead, x, block(batch.end(), kBatch, end), 1);
      ahead.spread_over(36 * gemm_turns(batch.count, inputs, outputs));
      rest.run(work, work, inputs, weights, batch, &ahead);
    }
  };
  parallel_for(patches.count, grain_for(36 * (inputs + 8) * padded(outputs)), run);
}

}  // namespace scanfuse
