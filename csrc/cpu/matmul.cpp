// Products of a map's pixels with a small matrix, and of two maps over their pixels. Threads take
// runs of pixels.
#include "gemm.h"
#include "kernels.h"

namespace scanfuse {
namespace {

constexpr i64 kPixels = 96;  // per block; a multiple of each height of the micro-kernel

// Calls body(batch item, pixels) for blocks [begin, end) of a (batch, …, channels) tensor.
struct PixelBlocks {
  i64 pixels, per_item, count;

  explicit PixelBlocks(const View& maps)
      : pixels(row_count(maps[0])), per_item(ceil_div(pixels, kPixels)), count(per_item * maps.shape[0]) {}

  template <class Body>
  void visit(i64 begin, i64 end, Body body) const {
    for (i64 i = begin; i < end; ++i) body(i / per_item, block(i % per_item * kPixels, kPixels, pixels));
  }
};

}  // namespace

void copy(const View& out, const View& x) {
  advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const Range channels = all_columns(x);
  parallel_for(blocks.count, grain_for(8 * kPixels * channels.count), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, channels.count);
    blocks.visit(begin, end, [&](i64 b, Range pixels) { write(out[b], pixels, channels, borrow(x[b], pixels, channels, spare)); });
  });
}

void matmul(const View& out, const View& x, const View& weight, bool add) {
  if (!add) advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const Range inputs = all_columns(x), outputs = all_columns(out);
  const PackedMatrix packed(weight);
  parallel_for(blocks.count, grain_for(kPixels * inputs.count * outputs.count), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, inputs.count), result(kPixels, outputs.count);
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const Tile rows = borrow(x[b], pixels, inputs, spare), direct = in_place(out[b], pixels, outputs);
      gemm(direct.data ? direct : result, rows, packed, pixels.count, inputs.count, outputs.count, add ? direct : Tile{});
      if (!direct.data) write(out[b], pixels, outputs, result, add ? Write::add : Write::set);
    });
  });
}

void outer_sum(const View& out, const View& x, const View& y) {
  constexpr i64 kBlocksPerSum = 64;  // summing in two levels keeps millions of terms accurate
  const PixelBlocks blocks(x);
  const Range rows = all_columns(x), columns = all_columns(y);
  const Slots slots(blocks.count, grain_for(kPixels * rows.count * columns.count));
  std::vector<Scratch> totals(slots.slots);
  slots.run([&](i64 slot, i64 begin, i64 end) {
    const Scratch left(kPixels, rows.count), right(kPixels, columns.count);
    Scratch sum(rows.count, columns.count);
    totals[slot] = Scratch::zeros(rows.count, columns.count);
    for (; begin < end; begin += kBlocksPerSum) {
      sum.clear();
      blocks.visit(begin, std::min(end, begin + kBlocksPerSum), [&](i64 b, Range pixels) {
        gemm(sum, Left::transposed(borrow(x[b], pixels, rows, left)), borrow(y[b], pixels, columns, right),
             rows.count, pixels.count, columns.count, sum);
      });
      totals[slot] += sum;
    }
  });
  for (i64 slot = 1; slot < slots.slots; ++slot) totals[0] += totals[slot];
  write_all(out, totals[0]);
}

}  // namespace scanfuse
