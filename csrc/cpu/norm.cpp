// Norms over channels, and the norm, gate and projection that close a state-space layer. Threads
// take blocks of pixels, which stay in cache from the first step to the last.
#include "norm.h"

#include "activations.h"
#include "gemm.h"

namespace scanfuse {

RowNorm::RowNorm(const Norm& norm)
    : channels(norm.weight.shape[0]),
      centred(norm.centred),
      weight(read_all(norm.weight)),
      eps_(norm.eps),
      bias_(read_all(norm.bias)),
      real_(Scratch::zeros(1, channels)) {
  std::fill_n(real_.data, channels, 1.f);
}

// Returns the rows to scale: x itself, or x less its means in `out`.
Tile RowNorm::find_factors(Tile out, Tile x, i64 rows, float* factors) const {
  const float share = 1.f / channels;
  if (centred) {
    const float* real = real_.data;
    for_row_sums(
        rows, channels, [=](i64 p, i64 c) { return load(x[p] + c); },
        [=](i64 p, Vec sums) { store(factors + p, sums * share); });
    for_vectors(rows, channels, [=](i64 p, i64 c) {
      store(out[p] + c, load(x[p] + c) - load(real + c) * factors[p]);
    });
    x = out;
  }
  for_row_sums(
      rows, channels, [=](i64 p, i64 c) { return load(x[p] + c) * load(x[p] + c); },
      [&](i64 p, Vec sums) { store(factors + p, 1.f / sqrt(sums * share + eps_)); });
  return x;
}

void RowNorm::apply(Tile out, Tile x, i64 rows) const {
  float factors[kPixels];
  x = find_factors(out, x, rows, factors);
  const float *scale = weight.data, *shift = bias_.data;
  for_vectors(rows, channels, [&](i64 p, i64 c) {
    store(out[p] + c, load(x[p] + c) * factors[p] * load(scale + c) + load(shift + c));
  });
}

void RowNorm::standardise(Tile out, Tile x, i64 rows, float* factors) const {
  x = find_factors(out, x, rows, factors);
  for_vectors(rows, channels,
              [=](i64 p, i64 c) { store(out[p] + c, load(x[p] + c) * factors[p]); });
}

void channel_norm(const View& out, const View& x, const Norm& parameters) {
  advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const RowNorm norm(parameters);
  parallel_for(blocks.count, grain_for(16 * kPixels * norm.channels), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, norm.channels);
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const Destination y(out[b], pixels, spare);
      norm.apply(y, borrow(x[b], pixels, all_columns(x), spare), pixels.count);
      y.commit();
    });
  });
}

void channel_norm_backward(const View& dx, const View& dweight, const View& dbias, const View& x,
                           const Norm& parameters, const View& dy, const View& extra) {
  advise_huge_pages(dx);
  const PixelBlocks blocks(x);
  const RowNorm norm(parameters);
  const Range channels = all_columns(x);
  const Slots slots(blocks.count, grain_for(32 * kPixels * channels.count));
  std::vector<LongSum> sums(slots.slots);
  slots.run([&](i64 slot, i64 begin, i64 end) {
    const Scratch unit(kPixels, channels.count), g(kPixels, channels.count),
        spare(kPixels, channels.count);
    LongSum& sum = sums[slot] = LongSum(2, channels.count);
    float factors[kPixels], along[kPixels], mean[kPixels] = {};
    const float share = 1.f / channels.count;
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const i64 rows = pixels.count;
      norm.standardise(unit, borrow(x[b], pixels, channels, unit), rows, factors);
      const Tile incoming = borrow(dy[b], pixels, channels, g);
      for (i64 c = 0; c < channels.count; c += kLanes) {
        Vec dscale{}, dshift{};
        for (i64 p = 0; p < rows; ++p) {
          const Vec value = load(incoming[p] + c);
          dscale += value * load(unit[p] + c), dshift += value;
          store(g[p] + c, value * load(norm.weight.data + c));
        }
        add_to(sum[0] + c, dscale), add_to(sum[1] + c, dshift);
      }
      sum.count(rows);
      for_row_sums(
          rows, channels.count, [&](i64 p, i64 c) { return load(g[p] + c) * load(unit[p] + c); },
          [&](i64 p, Vec total) { store(along + p, total * share); });
      if (norm.centred)
        for_row_sums(
            rows, channels.count, [&](i64 p, i64 c) { return load(g[p] + c); },
            [&](i64 p, Vec total) { store(mean + p, total * share); });
      const Tile more = extra ? borrow(extra[b], pixels, channels, spare) : Tile{};
      const Destination result(dx[b], pixels, g);
      for_vectors(rows, channels.count, [&](i64 p, i64 c) {
        const Vec value = (load(g[p] + c) - mean[p] - load(unit[p] + c) * along[p]) * factors[p];
        store(result[p] + c, more.data ? value + load(more[p] + c) : value);
      });
      result.commit();
    });
  });
  const Tile total = combine(sums);
  write_all(dweight, total);
  write_all(dbias, total.from(1));
}

void norm_gate(const View& out, const View& y, const View& x, const Norm& parameters,
               const GateWeights& weights, const View& residual) {
  advise_huge_pages(out);
  const PixelBlocks blocks(y);
  const RowNorm norm(parameters);
  const Range inputs = all_columns(x), wide = all_columns(y), outputs = all_columns(out);
  const PackedMatrix to_gate(transposed(weights.gate_weight)),
      to_out(transposed(weights.out_weight));
  const Scratch shift = read_all(weights.shift), gate_bias = read_all(weights.gate_bias),
                out_bias = read_all(weights.out_bias);
  parallel_for(blocks.count, grain_for(kPixels * wide.count * (inputs.count + outputs.count)),
               [&](i64 begin, i64 end) {
                 const Scratch spare(kPixels, std::max(inputs.count, outputs.count)),
                     normed(kPixels, wide.count), z(kPixels, wide.count);
                 Lookahead ahead;
                 blocks.visit(begin, end, [&](i64 b, Range pixels) {
                   const i64 rows = pixels.count;
                   Tile values = borrow(y[b], pixels, wide, normed);
                   if (shift.data) {
                     for_vectors(rows, wide.count, [&](i64 p, i64 c) {
                       store(normed[p] + c, load(values[p] + c) + load(shift.data + c));
                     });
                     values = normed;
                   }
                   norm.apply(normed, values, rows);
                   blocks.look_past(ahead, b, pixels, {&y, &x, &residual, &out},
                                    gemm_turns(rows, inputs.count, wide.count) +
                                        gemm_turns(rows, wide.count, outputs.count));
                   gemm(z, borrow(x[b], pixels, inputs, spare), to_gate, rows, inputs.count,
                        wide.count, repeated(gate_bias.data), &ahead);
                   for_vectors(rows, wide.count,
                               [&, gate = Tile(z), value = Tile(normed)](i64 p, i64 c) {
                                 store(gate[p] + c, silu(load(gate[p] + c)) * load(value[p] + c));
                               });
                   const Destination result(out[b], pixels, spare);
                   const Tile start = starting_point(result, residual[b], pixels, out_bias.data);
                   gemm(result, z, to_out, rows, wide.count, outputs.count, start, &ahead);
                   result.commit();
                 });
               });
}

}  // namespace scanfuse
