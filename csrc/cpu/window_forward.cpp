// Norm, 1×1, depthwise 3×3, and then SiLU, or the gate, 1×1 and residual. See window.h.
#include "norm.h"
#include "window.h"

namespace scanfuse {

void window_forward(const View& out, const View& x, const Norm& parameters,
                    const WindowWeights& weights, bool residual) {
  advise_huge_pages(out);
  const Expansion e(weights);
  const RowNorm norm(parameters);
  const PackedMatrix to_out =
      e.gated ? PackedMatrix(transposed(weights.out_weight)) : PackedMatrix();
  const Strips strips(x, 64);
  const Range inputs = all_columns(x), outputs = all_columns(out);
  const i64 widest = strips.widest();

  parallel_for(strips.count, std::max<i64>(4, grain_for(widest * e.wide * (e.inputs + 16))),
               [&](i64 begin, i64 end) {
                 const Ring ring(widest + 2, e.wide);
                 const Scratch input(widest + 2, e.inputs), hidden(widest, e.hidden),
                     gates(widest, kLanes), result(widest, outputs.count);
                 Lookahead ahead;
                 strips.visit(begin, end, [&](i64 b, Range rows, Range columns) {
                   const Margins margins(columns, 1, strips.width);
                   const i64 count = columns.count;
                   for (i64 newest = rows.first - 1; newest <= rows.end(); ++newest) {
                     Tile source;
                     if (newest >= 0 && newest < strips.height) {
                       source = borrow(x[b][newest], margins.inside, inputs, input);
                       if (norm) norm.apply(input, source, margins.inside.count), source = input;
                     }
                     const i64 y = newest - 1;
                     if (y < rows.first) {
                       for (i64 panel = 0; panel < e.wide; panel += kPanel)
                         expand(ring, newest, panel, margins, source, e);
                       continue;
                     }
                     ahead.clear();
                     if (newest + 1 < strips.height)
                       ahead.add(x[b][newest + 1], margins.inside, inputs);
                     if (newest < rows.end()) ahead.add(out[b][newest], columns, outputs);
                     ahead.spread_over(gemm_turns(count, e.inputs, e.wide));

                     const Destination row(out[b][y], columns, result);
                     for (i64 panel = 0; panel < e.wide; panel += kPanel) {
                       expand(ring, newest, panel, margins, source, e, &ahead);
                       const i64 size = std::min(kPanel, e.wide - panel);
                       for (i64 c = 0; c < (e.gated ? size / 2 : size); c += kLanes) {
                         float* const gate = gates.data;
                         depthwise(ring, y, panel + c, count, e,
                                   [=](i64 p, Vec v) { store(gate + p * kLanes, v); });
                         if (e.gated) {
                           const Tile to = hidden.from(0, panel / 2 + c);
                           for (i64 p = 0; p < count; ++p)
                             store(gate + p * kLanes, gelu(load(gate + p * kLanes)));
                           depthwise(ring, y, panel + size / 2 + c, count, e, [=](i64 p, Vec v) {
                             store(to[p], v * load(gate + p * kLanes));
                           });
                         } else {
                           const Tile to = row.from(0, panel + c);
                           for (i64 p = 0; p < count; ++p)
                             store(to[p], silu(load(gate + p * kLanes)));
                         }
                       }
                     }
                     if (e.gated)
                       gemm(row, hidden, to_out, count, e.hidden, outputs.count,
                            starting_point(row, residual ? x[b][y] : View{}, columns, nullptr));
                     row.commit();
                   }
                 });
               });
}

}  // namespace scanfuse
