// Products of a map's pixels with a small matrix, and of two maps over their pixels. Threads take
// runs of pixels.
#include "activations.h"
#include "gemm.h"
#include "kernels.h"

namespace scanfuse {

void copy(const View& out, const View& x) {
  advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const Range channels = all_columns(x);
  parallel_for(blocks.count, grain_for(8 * kPixels * channels.count), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, channels.count);
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      write(out[b], pixels, channels, borrow(x[b], pixels, channels, spare));
    });
  });
}

void pointwise(const View& out, const View& x, const View& other, const View& other_scale,
               const View& weight, const View& bias, const View& residual, bool with_relu) {
  if (out.data != residual.data) advise_huge_pages(out);
  const PixelBlocks blocks(x);
  const Range inputs = all_columns(x), others = other ? all_columns(other) : Range{0, 0},
              outputs = all_columns(out);
  const bool per_item = weight.shape[0] > 1;
  const PackedMatrix shared = per_item ? PackedMatrix() : PackedMatrix(weight[0]);
  const Scratch biases = read_all(bias);
  parallel_for(blocks.count, grain_for(kPixels * weight.shape[1] * padded(outputs.count)),
               [&](i64 begin, i64 end) {
                 const Scratch spare(kPixels, std::max(inputs.count, others.count)),
                     scales(kPixels, 1), result(kPixels, outputs.count);
                 PackedMatrix own;
                 Lookahead ahead;
                 i64 packed_for = -1;
                 blocks.visit(begin, end, [&](i64 b, Range pixels) {
                   if (per_item && packed_for != b) own = PackedMatrix(weight[packed_for = b]);
                   const PackedMatrix& matrix = per_item ? own : shared;
                   blocks.look_past(ahead, b, pixels, {&x, &other, &residual, &out},
                                    gemm_turns(kPixels, weight.shape[1], outputs.count));
                   const Destination y(out[b], pixels, result);
                   const Tile start = starting_point(y, residual[b], pixels, biases.data);
                   gemm(y, borrow(x[b], pixels, inputs, spare), matrix, pixels.count, inputs.count,
                        outputs.count, start, &ahead);
                   if (other) {
                     Tile rows = borrow(other[b], pixels, others, spare);
                     if (other_scale) {
                       read(other_scale[b], pixels, {0, 1}, scales);
                       for_vectors(pixels.count, others.count, [&](i64 p, i64 c) {
                         store(spare[p] + c, load(rows[p] + c) * scales[p][0]);
                       });
                       rows = spare;
                     }
                     gemm(y, rows, matrix.from(inputs.count), pixels.count, others.count,
                          outputs.count, y, &ahead);
                   }
                   if (with_relu)
                     for_vectors(pixels.count, outputs.count,
                                 [&](i64 p, i64 c) { store(y[p] + c, relu(load(y[p] + c))); });
                   y.commit();
                 });
               });
}

void matmul(const View& out, const View& x, const View& weight, bool add) {
  const View for_all_items{weight.data,
                           weight.type,
                           3,
                           {1, weight.shape[0], weight.shape[1]},
                           {0, weight.stride[0], weight.stride[1]}};
  pointwise(out, x, {}, {}, for_all_items, {}, add ? out : View{}, false);
}

void outer_sum(const View& out, const View& x, const View& y) {
  const PixelBlocks blocks(x);
  const Range rows = all_columns(x), columns = all_columns(y);
  const i64 grain = grain_for(kPixels * rows.count * padded(columns.count));
  const auto sum_over = [&](i64 begin, i64 end) {
    const Scratch left(kPixels, rows.count), right(kPixels, columns.count);
    LongSum sum(rows.count, columns.count);
    Lookahead ahead;
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      blocks.look_past(ahead, b, pixels, {&x, &y}, gemm_turns(rows.count, kPixels, columns.count));
      gemm(sum, Left::transposed(borrow(x[b], pixels, rows, left)),
           borrow(y[b], pixels, columns, right), rows.count, pixels.count, columns.count, sum,
           &ahead);
      sum.count(pixels.count);
    });
    return sum;
  };
  const i64 results = out.rank == 3 ? out.shape[0] : 1, each = blocks.count / results;
  if (results >= 2 * thread_count())
    return parallel_for(results, ceil_div(grain, each), [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i)
        write_all(out[i], sum_over(i * each, (i + 1) * each).total());
    });
  const Slots slots(each, grain);
  std::vector<LongSum> sums(slots.slots);
  for (i64 i = 0; i < results; ++i) {
    slots.run([&](i64 slot, i64 begin, i64 end) {
      sums[slot] = sum_over(i * each + begin, i * each + end);
    });
    write_all(out.rank == 3 ? out[i] : out, combine(sums));
  }
}

void pixel_sum(const View& out, const View& x) {
  const PixelBlocks blocks(x);
  const Range channels = all_columns(x);
  const Slots slots(blocks.count, grain_for(4 * kPixels * padded(channels.count)));
  std::vector<LongSum> sums(slots.slots);
  slots.run([&](i64 slot, i64 begin, i64 end) {
    const Scratch spare(kPixels, channels.count);
    LongSum& sum = sums[slot] = LongSum(1, channels.count);
    blocks.visit(begin, end, [&](i64 b, Range pixels) {
      const Tile values = borrow(x[b], pixels, channels, spare);
      for (i64 c = 0; c < channels.count; c += kLanes) {
        Vec total{};
        for (i64 p = 0; p < pixels.count; ++p) total += load(values[p] + c);
        add_to(sum.data + c, total);
      }
      sum.count(pixels.count);
    });
  });
  write_all(out, combine(sums));
}

}  // namespace scanfuse
