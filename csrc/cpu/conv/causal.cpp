// A depthwise causal convolution along a path through a sequence, with its SiLU. Threads take
// blocks of steps, and gather each with the few steps around it, so a path is only an index.
#include "cpu/core/activations.h"
#include "cpu/core/sums.h"
#include "cpu/kernels.h"

namespace scanfuse {
namespace {

constexpr i64 kSteps = 32;  // per block

struct Plan {
  const View& order;
  const i64 length, channels, width, per_item, blocks;
  const Scratch taps, bias;

  Plan(const View& x, const View& weight, const View& given_bias, const View& order)
      : order(order),
        length(x.shape[1]),
        channels(x.shape[2]),
        width(weight.shape[1]),
        per_item(ceil_div(length, kSteps)),
        blocks(x.shape[0] * per_item),
        taps(read_all(transposed(weight))),
        bias(given_bias ? read_all(given_bias) : Scratch::zeros(1, channels)) {}

  Range steps(i64 index) const { return block(index % per_item * kSteps, kSteps, length); }

  Rows rows(Range run) const {
    return order ? Rows::listed(order.as<i64>() + run.first, run.count) : Rows(run);
  }

  // The steps [first, end), with zeros for those outside the sequence.
  void gather(const View& sequence, i64 first, i64 end, Tile tile) const {
    const i64 low = std::max<i64>(first, 0), high = std::min(end, length);
    std::fill(tile[0], tile[low - first], 0.f),
        std::fill(tile[high - first], tile[end - first], 0.f);
    read(sequence, rows({low, high - low}), {0, channels}, tile.from(low - first));
  }

  // Before the SiLU, at the step whose window starts at row t.
  SF_INLINE Vec convolve(Tile x, i64 t, i64 c) const {
    Vec sum = load(bias.data + c);
    for (i64 w = 0; w < width; ++w) sum += load(taps[w] + c) * load(x[t + w] + c);
    return sum;
  }

  i64 grain() const { return grain_for(kSteps * channels * (width + 20)); }
};

}  // namespace

void causal_conv(const View& out, const View& x, const View& weight, const View& bias,
                 const View& order, bool activated) {
  advise_huge_pages(out);
  const Plan plan(x, weight, bias, order);
  const i64 halo = plan.width - 1, channels = plan.channels;
  parallel_for(plan.blocks, plan.grain(), [&](i64 begin, i64 end) {
    const Scratch window(kSteps + halo, channels);
    const Tile tile = window;
    for (i64 index = begin; index < end; ++index) {
      const Range steps = plan.steps(index);
      plan.gather(x[index / plan.per_item], steps.first - halo, steps.end(), tile);
      for_vectors(steps.count, channels, [&](i64 t, i64 c) {
        const Vec sum = plan.convolve(tile, t, c);
        store(tile[t] + c, activated ? silu(sum) : sum);  // no later step reads this row
      });
      write(out[index / plan.per_item], plan.rows(steps), {0, channels}, tile);
    }
  });
}

void causal_conv_backward(const View& dx, const View& dweight, const View& dbias, const View& x,
                          const View& weight, const View& bias, const View& order, bool activated,
                          const View& dy) {
  advise_huge_pages(dx);
  const Plan plan(x, weight, bias, order);
  const i64 width = plan.width, halo = width - 1, channels = plan.channels;
  const auto run = [&](Sums& sums, i64 begin, i64 end) {
    const Scratch inputs(kSteps + 2 * halo, channels), incoming(kSteps + halo, channels);
    const Tile window = inputs, g = incoming, taps = plan.taps;
    for (i64 index = begin; index < end; ++index) {
      const Range steps = plan.steps(index);
      const i64 b = index / plan.per_item, reach = std::min(steps.end() + halo, plan.length);
      plan.gather(x[b], steps.first - halo, reach, window);
      plan.gather(dy[b], steps.first, steps.end() + halo, g);
      for_vectors(activated ? reach - steps.first : 0, channels, [&](i64 t, i64 c) {
        store(g[t] + c, load(g[t] + c) * silu_with_slope(plan.convolve(window, t, c)).slope);
      });
      for_vectors(width, channels, [&](i64 w, i64 c) {
        Vec sum{};
        for (i64 t = 0; t < steps.count; ++t) sum += load(g[t] + c) * load(window[t + w] + c);
        add_to(sums[0][w] + c, sum);
      });
      add_rows(sums[0][width], g, steps.count, channels);
      sums[0].count(steps.count);
      for_vectors(steps.count, channels, [&](i64 t, i64 c) {
        Vec sum{};
        for (i64 w = 0; w < width; ++w) sum += load(taps[w] + c) * load(g[t + halo - w] + c);
        store(g[t] + c, sum);
      });
      write(dx[b], plan.rows(steps), {0, channels}, g);
    }
  };
  const Sums totals = parallel_sums(plan.blocks, plan.grain(), {{width + 1, channels}}, run);
  write_all(transposed(dweight), totals[0]), write_all(dbias, totals[0].from(width));
}

}  // namespace scanfuse
