// A soft assignment's two activations, each of `dot · factor + shift`: the sigmoid, and the softmax
// over a head's centroids. Pixels lie on the lanes, and threads take blocks of one head's.
#include "activations.h"
#include "kernels.h"
#include "tiles.h"

namespace scanfuse {
namespace {

constexpr i64 kBlock = 256;

// Tensors are (batch, heads, K or 1, pixels).
struct Block {
  i64 b, head;
  Range pixels;

  static i64 count(const View& dots) {
    return dots.shape[0] * dots.shape[1] * ceil_div(dots.shape[3], kBlock);
  }

  Block(const View& dots, i64 index) {
    const i64 per_head = ceil_div(dots.shape[3], kBlock);
    b = index / per_head / dots.shape[1], head = index / per_head % dots.shape[1];
    pixels = block(index % per_head * kBlock, kBlock, dots.shape[3]);
  }

  Tile get(const View& tensor, Tile spare) const {
    return borrow(tensor[b][head], {0, tensor.shape[2]}, pixels, spare);
  }
  void put(const View& tensor, Tile tile) const {
    write(tensor[b][head], {0, tensor.shape[2]}, pixels, tile);
  }
};

}  // namespace

void soft_scores(const View& gates, const View& shares, const View& dots, const View& factors,
                 const View& shift) {
  advise_huge_pages(gates), advise_huge_pages(shares);
  const i64 centroids = dots.shape[2];
  const float offset = *shift.as<float>();
  parallel_for(Block::count(dots), grain_for(40 * kBlock * centroids), [&](i64 begin, i64 end) {
    const Scratch gate(centroids, kBlock), share(centroids, kBlock), spare(1, kBlock);
    for (i64 i = begin; i < end; ++i) {
      const Block here(dots, i);
      const Tile dot = here.get(dots, gate), factor = here.get(factors, spare);
      for (i64 p = 0; p < here.pixels.count; p += kLanes) {
        const auto logit = [&, by = load(factor.data + p)](i64 k) { return load(dot[k] + p) * by; };
        Vec most = logit(0), total{};
        for (i64 k = 1; k < centroids; ++k) most = max(most, logit(k));
        for (i64 k = 0; k < centroids; ++k) {
          const Vec value = logit(k), weight = exp2((value - most) * kLog2E);
          store(gate[k] + p, sigmoid(value + offset)), store(share[k] + p, weight), total += weight;
        }
        total = 1.f / total;
        for (i64 k = 0; k < centroids; ++k) store(share[k] + p, load(share[k] + p) * total);
      }
      here.put(gates, gate), here.put(shares, share);
    }
  });
}

void soft_scores_backward(const View& ddots, const View& dfactors, const View& dshift,
                          const View& dots, const View& factors, const View& gates,
                          const View& shares, const View& dgates, const View& dshares) {
  advise_huge_pages(ddots);
  const i64 centroids = dots.shape[2];
  parallel_for(Block::count(dots), grain_for(20 * kBlock * centroids), [&](i64 begin, i64 end) {
    const Scratch spare(5 * centroids, kBlock), by_pixel(2, kBlock);
    for (i64 i = begin; i < end; ++i) {
      const Block here(dots, i);
      const auto get = [&](const View& tensor, int slot) {
        return here.get(tensor, spare.from(slot * centroids));
      };
      const Tile dot = get(dots, 0), gate = get(gates, 1), share = get(shares, 2),
                 dgate = get(dgates, 3), dshare = get(dshares, 4);
      const Tile factor = here.get(factors, by_pixel);
      for (i64 p = 0; p < here.pixels.count; p += kLanes) {
        Vec mean{}, dfactor{}, doffset{};
        for (i64 k = 0; k < centroids; ++k) mean += load(share[k] + p) * load(dshare[k] + p);
        for (i64 k = 0; k < centroids; ++k) {
          const Vec s = load(gate[k] + p), through_gate = load(dgate[k] + p) * s * (1.f - s);
          const Vec dlogit = through_gate + load(share[k] + p) * (load(dshare[k] + p) - mean);
          doffset += through_gate, dfactor += dlogit * load(dot[k] + p);
          store(spare[k] + p, dlogit * load(factor.data + p));
        }
        store(by_pixel[0] + p, dfactor), store(by_pixel[1] + p, doffset);
      }
      here.put(ddots, spare), here.put(dfactors, by_pixel), here.put(dshift, by_pixel.from(1));
    }
  });
}

}  // namespace scanfuse
