// Means over boxes of a map, and their gradient. Threads take bands of a box's rows for the means,
// and rows of the map for the gradient.
#include "cpu/kernels.h"
#include "cpu/core/tiles.h"

namespace scanfuse {
namespace {

constexpr i64 kBand = 8;  // rows

// Of (fold, K, 2) starts and ends.
Range span_of(const View& spans, i64 region, i64 k) {
  const i64* ends = spans.as<i64>() + region * spans.stride[0] + k * spans.stride[1];
  return {ends[0], ends[spans.stride[2]] - ends[0]};
}

// Boxes are numbered through the batch, the regions and a region's K.
struct Box {
  i64 b;
  Range rows, columns;

  Box(i64 index, const View& row_spans, const View& column_spans) {
    const i64 fold = row_spans.shape[0], k = index % row_spans.shape[1],
              region = index / row_spans.shape[1];
    b = region / (fold * fold);
    rows = span_of(row_spans, region / fold % fold, k),
    columns = span_of(column_spans, region % fold, k);
  }

  float share() const { return 1.f / std::max<i64>(1, rows.count * columns.count); }
};

}  // namespace

void box_means(const View& means, const View& x, const View& rows, const View& columns) {
  const Range channels = all_columns(x);
  const i64 boxes = row_count(means), bands = ceil_div(x.shape[1], rows.shape[0] * kBand);
  const Scratch parts = Scratch::zeros(boxes * bands, channels.count);
  const i64 cost = 8 * row_count(x) * padded(channels.count) / (boxes * bands);
  parallel_for(boxes * bands, grain_for(cost), [&](i64 begin, i64 end) {
    const Scratch spare(kPixels, channels.count);
    for (i64 i = begin; i < end; ++i) {
      const Box box(i / bands, rows, columns);
      const i64 top = box.rows.count * (i % bands) / bands,
                bottom = box.rows.count * (i % bands + 1) / bands;
      const View band =
          narrow(narrow(x[box.b], 0, {box.rows.first + top, bottom - top}), 1, box.columns);
      const i64 run = box.columns.count < kLanes ? row_count(band) : box.columns.count;
      for (i64 start = 0; start < row_count(band); start += run)
        for (i64 first = start; first < start + run; first += kPixels) {
          const Range pixels = block(first, kPixels, start + run);
          add_rows(parts[i], borrow(band, pixels, channels, spare), pixels.count, channels.count,
                   box.share());
        }
    }
  });
  for (i64 box = 0; box < boxes; ++box) add_up_rows(parts.from(box * bands), bands, channels.count);
  const Tile totals{parts.data, bands * parts.pitch};
  for (i64 b = 0; b < x.shape[0]; ++b) write_all(means[b], totals.from(b * row_count(means[b])));
}

void box_means_backward(const View& dx, const View& dmeans, const View& rows, const View& columns) {
  const Range channels = all_columns(dx);
  const i64 height = dx.shape[1], fold = rows.shape[0], count = rows.shape[1],
            boxes = row_count(dmeans[0]);
  const Scratch shares(dx.shape[0] * boxes, channels.count);
  for (i64 b = 0; b < dx.shape[0]; ++b)
    read(dmeans[b], {0, boxes}, channels, shares.from(b * boxes));
  for (i64 i = 0; i < dx.shape[0] * boxes; ++i) {
    const float share = Box(i, rows, columns).share();
    for (i64 c = 0; c < channels.count; c += kLanes)
      store(shares[i] + c, load(shares[i] + c) * share);
  }
  parallel_for(dx.shape[0] * height, grain_for(8 * dx.shape[2] * padded(channels.count)),
               [&](i64 begin, i64 end) {
                 for (i64 row = begin; row < end; ++row) {
                   const i64 b = row / height, y = row % height;
                   const View line = dx[b][y];
                   for (i64 i = 0; i < fold; ++i)
                     for (i64 k = 0; k < count; ++k) {
                       const Range span = span_of(rows, i, k);
                       for (i64 j = 0; y >= span.first && y < span.end() && j < fold; ++j)
                         write(line, span_of(columns, j, k), channels,
                               repeated(shares[b * boxes + (i * fold + j) * count + k]),
                               Write::add);
                     }
                 }
               });
}

}  // namespace scanfuse
