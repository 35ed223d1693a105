// The norm, gate and projection that close a state-space layer. Threads take blocks of pixels,
// which stay in cache from the first step to the last. The backward pass recomputes the steps.
#include "cpu/core/activations.h"
#include "cpu/norm/norm.h"

namespace scanfuse {
namespace {

// What both passes start from.
struct Inputs {
  const View &y, &x;
  const Range narrow, wide;
  const RowNorm norm;
  const PackedMatrix to_gate;
  const Scratch shift, gate_bias;

  Inputs(const View& y, const View& x, const Norm& norm, const GateWeights& weights,
         bool in_bfloat16)
      : y(y),
        x(x),
        narrow(all_columns(x)),
        wide(all_columns(y)),
        norm(norm),
        to_gate(transposed(weights.gate_weight), in_bfloat16),
        shift(read_all(weights.shift)),
        gate_bias(read_all(weights.gate_bias)) {}

  Tile shifted(i64 b, Range pixels, Tile spare) const {
    return starting_point(spare, y[b], pixels, shift.data);
  }

  // Returns the rows of x.
  Tile gate(Tile z, i64 b, Range pixels, Tile spare, Lookahead& ahead) const {
    const Tile rows = borrow(x[b], pixels, narrow, spare);
    gemm(z, rows, to_gate, pixels.count, narrow.count, wide.count, repeated(gate_bias.data),
         &ahead);
    return rows;
  }
};

}  // namespace

void norm_gate(const View& out, const View& y, const View& x, const Norm& norm,
               const GateWeights& weights, const View& residual, bool in_bfloat16) {
  advise_huge_pages(out);
  const PixelBlocks blocks(y);
  const Inputs in(y, x, norm, weights, in_bfloat16);
  const i64 inputs = in.narrow.count, wide = in.wide.count, outputs = out.shape[3];
  const PackedMatrix to_out(transposed(weights.out_weight), in_bfloat16);
  const Scratch out_bias = read_all(weights.out_bias);
  const auto run = [&](i64 begin, i64 end) {
    const Scratch spare(blocks.largest, std::max(inputs, outputs)), normed(blocks.largest, wide),
        z(blocks.largest, wide);
    Lookahead ahead;
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const i64 rows = pixels.count;
      in.norm.apply(normed, in.shifted(b, pixels, normed), rows);
      blocks.look_past(ahead, b, pixels, {&y, &x, &residual, &out},
                       gemm_turns(rows, inputs, wide) + gemm_turns(rows, wide, outputs));
      in.gate(z, b, pixels, spare, ahead);
      for_vectors(rows, wide, [gate = Tile(z), value = Tile(normed)](i64 p, i64 c) {
        store(gate[p] + c, silu(load(gate[p] + c)) * load(value[p] + c));
      });
      const Destination result(out[b], pixels, spare);
      const Tile start = starting_point(result, residual[b], pixels, out_bias.data);
      gemm(result, z, to_out, rows, wide, outputs, start, &ahead);
      result.commit();
    });
  };
  parallel_for(blocks.count, grain_for(blocks.largest * wide * (inputs + outputs)), run);
}

void norm_gate_backward(const View& dy, const View& dx, const Norm& dnorm, const GateWeights& grads,
                        const View& y, const View& x, const Norm& norm, const GateWeights& weights,
                        const View& dout, bool in_bfloat16) {
  advise_huge_pages(dy), advise_huge_pages(dx);
  const PixelBlocks blocks(y);
  const Inputs in(y, x, norm, weights, in_bfloat16);
  const i64 inputs = in.narrow.count, wide = in.wide.count, outputs = dout.shape[3],
            most = blocks.largest;
  const PackedMatrix from_out(weights.out_weight, in_bfloat16),
      from_gate(weights.gate_weight, in_bfloat16);
  enum { kShift, kGateWeight, kGateBias, kOutWeight, kOutBias, kNorm };
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    const Scratch spare(most, inputs), incoming(most, outputs), unit(most, wide),
        normed(most, wide), z(most, wide), g(most, wide);
    float factors[kPixels];
    Lookahead ahead;
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const i64 rows = pixels.count;
      in.norm.standardise(unit, in.shifted(b, pixels, unit), rows, factors);
      in.norm.scale_and_shift(normed, unit, rows);
      blocks.look_past(ahead, b, pixels, {&y, &x, &dout, &dy, &dx},
                       gemm_turns(rows, inputs + outputs, wide));
      const Tile source = in.gate(z, b, pixels, spare, ahead),
                 given = borrow(dout[b], pixels, {0, outputs}, incoming);
      gemm(g, given, from_out, rows, outputs, wide, {}, &ahead);
      // The three become the gated value, the gate's gradient and the norm's.
      for_vectors(rows, wide, [normed = Tile(normed), z = Tile(z), g = Tile(g)](i64 p, i64 c) {
        const WithSlope gate = silu_with_slope(load(z[p] + c));
        const Vec value = load(normed[p] + c), dgated = load(g[p] + c);
        store(normed[p] + c, value * gate.value);
        store(z[p] + c, dgated * value * gate.slope);
        store(g[p] + c, dgated * gate.value);
      });
      sums[kOutWeight].add_products(given, normed, rows), sums[kOutBias].add_rows(given, rows);
      sums[kGateWeight].add_products(z, source, rows), sums[kGateBias].add_rows(z, rows);

      const Destination to_x(dx[b], pixels, spare), to_y(dy[b], pixels, g);
      gemm(to_x, z, from_gate, rows, wide, inputs);
      in.norm.backward(to_y, g, unit, factors, rows, sums[kNorm]);
      sums[kShift].add_rows(to_y, rows);
      to_x.commit(), to_y.commit();
    });
  };
  const Sums totals = parallel_sums(
      blocks.count, grain_for(3 * most * wide * (inputs + outputs)),
      {{1, wide}, {wide, inputs}, {1, wide}, {outputs, wide}, {1, outputs}, {2, wide}}, run,
      in_bfloat16);
  const View* targets[] = {&grads.shift,      &grads.gate_weight, &grads.gate_bias,
                           &grads.out_weight, &grads.out_bias,    &dnorm.weight};
  for (int i = kShift; i <= kNorm; ++i) write_all(*targets[i], totals[i]);
  write_all(dnorm.bias, totals[kNorm].from(1));
}

}  // namespace scanfuse
