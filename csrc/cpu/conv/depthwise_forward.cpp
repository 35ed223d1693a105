// Norm, 1×1, depthwise 3×3, and then SiLU, or the gate, 1×1 and residual. See depthwise.h.
#include "cpu/conv/depthwise.h"

namespace scanfuse {
namespace {

// The convolution and the activation, for one panel of row y. `gate` has room for a vector per
// pixel.
void activate(Tile out, const Ring& ring, i64 y, i64 panel, i64 count, const Expansion& e,
              float* gate) {
  const i64 size = std::min(kPanel, e.wide - panel);
  for (i64 c = 0; c < (e.gated ? size / 2 : size); c += kLanes) {
    const Tile to = out.from(0, (e.gated ? panel / 2 : panel) + c);
    depthwise(ring, y, panel + c, count, e, [=](i64 p, Vec v) { store(gate + p * kLanes, v); });
    if (!e.gated) {
      for (i64 p = 0; p < count; ++p) store(to[p], silu(load(gate + p * kLanes)));
      continue;
    }
    for (i64 p = 0; p < count; ++p) store(gate + p * kLanes, gelu(load(gate + p * kLanes)));
    depthwise(ring, y, panel + size / 2 + c, count, e,
              [=](i64 p, Vec v) { store(to[p], v * load(gate + p * kLanes)); });
  }
}

}  // namespace

void depthwise_forward(const View& out, const View& x, const Norm& parameters,
                       const DepthwiseWeights& weights, bool residual, bool in_bfloat16) {
  advise_huge_pages(out);
  const Expansion e(weights, in_bfloat16);
  const RowNorm norm(parameters);
  const PackedMatrix to_out =
      e.gated ? PackedMatrix(transposed(weights.out_weight), in_bfloat16) : PackedMatrix();
  const Strips strips(x, 64);
  const Range inputs = all_columns(x), outputs = all_columns(out);
  const bool is_large = is_beyond_cache(x);

  const auto run = [&](i64 begin, i64 end) {
    Expander wide(e, strips, norm, 1);
    RowsBehind hidden(strips, to_out, e.hidden, e.gated ? outputs.count : 0);
    const Scratch gates(strips.widest(), kLanes);
    Lookahead ahead;
    strips.visit(begin, end, [&](i64 b, Range rows, Range columns) {
      const Margins margins(columns, 1, strips.width);
      const View source = x[b], target = out[b];
      wide.restart();
      for (i64 y = rows.first - 2; y < rows.end(); ++y) {
        wide.reach(source, y + 1, rows.end() + 1, margins);
        if (y < rows.first) {
          for (i64 panel = 0; panel < e.wide; panel += kPanel) wide.put(panel, margins);
          continue;
        }
        ahead.clear();
        if (is_large && y + 2 < strips.height) ahead.add(source[y + 2], margins.inside, inputs);
        if (is_large && y + 1 < rows.end()) ahead.add(target[y + 1], columns, outputs);
        ahead.spread_over(gemm_turns(columns.count, e.inputs, e.wide));

        const auto make_row = [&](Tile row) {
          for (i64 panel = 0; panel < e.wide; panel += kPanel) {
            wide.put(panel, margins, &ahead);
            activate(row, wide.ring, y, panel, columns.count, e, gates.data);
          }
        };
        if (e.gated) {
          make_row(hidden.next());
          hidden.finish_row(target, residual ? source : View{}, y, rows.end(), columns);
        } else {
          const Destination row(target[y], columns, hidden.next());
          make_row(row);
          row.commit();
        }
      }
    });
  };
  parallel_for(strips.count,
               std::max<i64>(4, grain_for(strips.widest() * e.wide * (e.inputs + 16))), run);
}

}  // namespace scanfuse
