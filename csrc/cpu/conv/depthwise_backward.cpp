// The backward pass of depthwise_forward, after its norm. See depthwise.h.
//
// As a row of the wide tensor is recomputed, the row above it gets the gradient of its
// convolution, in a second ring, and the row above that gets its own gradient.
#include "cpu/conv/depthwise.h"

namespace scanfuse {
namespace {

struct Transposes {
  PackedMatrix from_out, to_input;  // (outputs, hidden) and (wide, inputs)

  Transposes(const DepthwiseWeights& w, const Expansion& e, bool in_bfloat16)
      : from_out(e.gated ? PackedMatrix(w.out_weight, in_bfloat16) : PackedMatrix()),
        to_input(e.wide, e.inputs) {
    e.for_groups([&](Range channels, i64 row) {
      for (i64 c = 0; c < e.inputs; c += kPanel) {
        const Tile rows = to_input.at(row, c);
        read(w.in_weight, channels, block(c, kPanel, e.inputs), rows);
        std::fill(rows[channels.count], rows[padded(channels.count)], 0.f);
      }
    });
    if (in_bfloat16) to_input.pair();
  }
};

class Backward {
 public:
  Backward(const Expansion& e, const Transposes& transposes, const Strips& strips, i64 outputs,
           Sums& sums)
      : e(e),
        transposes(transposes),
        height(strips.height),
        width(strips.width),
        outputs(outputs),
        dvectors(sums[0]),
        dmatrix(sums[1]),
        dout(sums[2]),
        expander(e, strips, no_norm, 2),
        dconv(strips.widest() + 2, e.wide),
        incoming(strips, outputs, 1),
        dwide(strips, transposes.to_input, e.wide, e.inputs),
        input(strips.widest(), e.inputs),
        hidden(e.gated ? strips.most_pixels(1) : 0, e.hidden),
        gates(strips.widest() + 2, kLanes) {}

  void run(const View& dx, const View& x, const View& dy, Range rows, Range columns) {
    const Margins outer(columns, 2, width), inner(columns, 1, width);
    expander.restart(), incoming.restart();
    for (i64 y = rows.first - 2; y < rows.end() + 2; ++y) {
      expander.reach(x, y, rows.end() + 2, outer);
      for (i64 panel = 0; panel < e.wide; panel += kPanel) expander.put(panel, outer);
      if (y >= rows.first) {
        const bool on_map = y > 0 && y <= height;
        if (on_map) through_activation(dy, y - 1, rows, inner);
        for (i64 panel = 0; panel < e.wide; panel += kPanel)
          inner.pad(dconv.at(y - 1, panel), !on_map);
      }
      if (y - 2 >= rows.first) {
        through_convolutions(x[y - 2], y - 2, columns);
        dwide.finish_row(dx, {}, y - 2, rows.end(), columns);
      }
    }
  }

 private:
  // Fills row y of dconv. One of the walk's `own` rows also adds to the output weight's gradient.
  void through_activation(const View& dy, i64 y, Range own, const Margins& margins) {
    const i64 count = margins.all.count, skipped = margins.skipped(), real = margins.inside.count;
    const i64 fresh = incoming.reach(dy, y, own.end() + 1, margins.inside);
    if (e.gated && fresh > 0)
      gemm(hidden, incoming.values, transposes.from_out, fresh, outputs, e.hidden);
    const Tile rows = incoming.values.from(incoming.offset);
    const Tile dhidden = e.gated ? hidden.from(incoming.offset) : rows;
    float* const gate = gates.data;
    for (i64 panel = 0; panel < e.wide; panel += kPanel) {
      const i64 size = std::min(kPanel, e.wide - panel) / (e.gated ? 2 : 1);
      for (i64 c = 0; c < size; c += kLanes) {
        const Tile dgate = dconv.at(y, panel + c),
                   g = dhidden.from(0, (e.gated ? panel / 2 : panel) + c);
        depthwise(wide, y, panel + c, count, e, [=](i64 p, Vec v) { store(gate + p * kLanes, v); });
        if (!e.gated) {
          for (i64 p = 0; p < real; ++p)
            store(dgate[skipped + p],
                  load(g[p]) * silu_with_slope(load(gate + (skipped + p) * kLanes)).slope);
          continue;
        }
        const Tile dvalue = dconv.at(y, panel + size + c);
        depthwise(wide, y, panel + size + c, count, e, [=](i64 p, Vec v) { store(dvalue[p], v); });
        for (i64 p = 0; p < real; ++p) {  // the activation takes its gradient's place
          const WithSlope act = gelu_with_slope(load(gate + (skipped + p) * kLanes));
          const Vec value = load(dvalue[skipped + p]), dact = load(g[p]);
          store(dgate[skipped + p], dact * value * act.slope);
          store(dvalue[skipped + p], dact * act.value);
          store(g[p], act.value * value);
        }
      }
    }
    if (e.gated && y >= own.first && y < own.end())
      dout.add_products(rows.from(1 - skipped), dhidden.from(1 - skipped), count - 2);
  }

  void through_convolutions(const View& x, i64 y, Range columns) {
    const i64 count = columns.count;
    for (i64 c = 0; c < e.wide; c += kLanes) {
      const Tile to = dwide.next().from(0, c), values = wide.at(y, c).from(2);
      Vec dtaps[9] = {}, dbias{}, din_bias{};
      depthwise<true>(dconv, y, c, count, e, [&](i64 p, Vec v) { store(to[p], v), din_bias += v; });
      const float* around[] = {dconv.at(y - 1, c).data, dconv.at(y, c).data,
                               dconv.at(y + 1, c).data};
      for (i64 p = 0; p < count; ++p) {
        const Vec value = load(values[p]);
        SF_UNROLL
        for (int i = 0; i < 9; ++i)
          dtaps[8 - i] += value * load(around[i / 3] + (p + i % 3) * kPanel);
        dbias += load(around[1] + (p + 1) * kPanel);
      }
      SF_UNROLL
      for (int i = 0; i < 9; ++i) add_to(dvectors[i] + c, dtaps[i]);
      add_to(dvectors[Expansion::kDepthwiseBias] + c, dbias);
      add_to(dvectors[Expansion::kInBias] + c, din_bias);
    }
    dvectors.count(count);
    dmatrix.add_products(borrow(x, columns, {0, e.inputs}, input), dwide.next(), count);
  }

  const Expansion& e;
  const Transposes& transposes;
  const i64 height, width, outputs;
  LongSum &dvectors, &dmatrix, &dout;  // the first two are like those of Expansion
  const RowNorm no_norm{Norm{}};
  Expander expander;
  const Ring &wide = expander.ring, dconv;
  RowsAhead incoming;
  RowsBehind dwide;
  const Scratch input, hidden, gates;
};

}  // namespace

void depthwise_backward(const View& dx, const DepthwiseWeights& grads, const View& x,
                        const DepthwiseWeights& weights, const View& dy, bool in_bfloat16) {
  advise_huge_pages(dx);
  const Expansion e(weights, in_bfloat16);
  const Transposes transposes(weights, e, in_bfloat16);
  const Strips strips(x, 64);
  const i64 outputs = all_columns(dy).count;
  const i64 grain = std::max<i64>(6, grain_for(3 * strips.widest() * e.wide * (e.inputs + 16)));
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    Backward worker(e, transposes, strips, outputs, sums);
    strips.visit(begin, end, [&](i64 b, Range rows, Range columns) {
      worker.run(dx[b], x[b], dy[b], rows, columns);
    });
  };
  const Sums totals = parallel_sums(
      strips.count, grain,
      {{Expansion::kRows, e.wide}, {e.inputs, e.wide}, {e.gated ? outputs : 0, e.hidden}}, run,
      in_bfloat16);
  write_all(grads.out_weight, totals[2]);
  const Tile total = totals[0];
  e.for_groups([&](Range channels, i64 column) {
    write(transposed(grads.in_weight), {0, e.inputs}, channels, totals[1].from(0, column));
    write(transposed(grads.depthwise), {0, 9}, channels, total.from(0, column));
    if (grads.depthwise_bias)
      write(grads.depthwise_bias, {0, 1}, channels, total.from(Expansion::kDepthwiseBias, column));
    if (grads.in_bias)
      write(grads.in_bias, {0, 1}, channels, total.from(Expansion::kInBias, column));
  });
}

}  // namespace scanfuse
