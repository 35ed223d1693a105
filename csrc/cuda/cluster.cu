// The three products of a map, the centroids and their scores: matching, gathering and spreading.
// A block takes pixels of one region. Its scores are dense in shared memory, in hard mode too.
// Pooling is gathering, where a score is a pixel's share of a box.
#include "common/cluster.h"

#include "cuda/core/product.cuh"

namespace scanfuse {
namespace {

constexpr int kCentroids = 16;  // at once

SF_INLINE i64 largest_region(const View& map, i64 fold) {
  return ceil_div(map.shape[1], fold) * ceil_div(map.shape[2], fold);
}

// Block numbers run over batch items, regions, a region's `jobs`, and a job's `tiles`.
struct Place {
  i64 b, index, job;
  int tile;
  Region region;

  SF_DEVICE Place(const View& map, i64 fold, i64 jobs, i64 tiles)
      : b(blockIdx.x / tiles / jobs / (fold * fold)),
        index(blockIdx.x / tiles / jobs % (fold * fold)),
        job(blockIdx.x / tiles % jobs),
        tile(int(blockIdx.x % tiles)),
        region(index, fold, map.shape[1], map.shape[2]) {}

  SF_DEVICE Pixel pixel(i64 p) const {
    if (p >= region.pixels()) return {b, 0, 0, false};
    return {b, region.top + p / region.width, region.left + p % region.width, true};
  }
};

template <class T = float>
SF_DEVICE T& in_plane(const View& planes, const Pixel& pixel, int plane) {
  return element<T>(planes, pixel.b, plane, pixel.y, pixel.x);
}

// The scores of an assignment, by row.
struct Assigned {
  View scores, indices;

  SF_DEVICE float operator()(const Region&, const Pixel& pixel, int row, int rows) const {
    const int centroids = rows / int(scores.shape[1]), plane = row / centroids;
    const float score = in_plane(scores, pixel, plane);
    return !indices || in_plane<int>(indices, pixel, plane) == row % centroids ? score : 0.f;
  }
};

struct Pooled {
  Boxes boxes;

  SF_DEVICE float operator()(const Region& region, const Pixel& pixel, int k, int) const {
    const int columns = int(boxes.columns);
    const float height = span(pixel.y - region.top, region.height, k, 0, k / columns, boxes.rows),
                width = span(pixel.x - region.left, region.width, k, 1, k % columns, columns);
    return height > 0.f && width > 0.f ? 1.f / (height * width) : 0.f;
  }

  // The length of box k along an axis of its region, or 0 if `at` lies outside it.
  SF_DEVICE float span(i64 at, i64 length, int k, int axis, i64 cell, i64 cells) const {
    i64 first, end;
    if (boxes.positions) {
      const float fraction = fminf(fmaxf(element(boxes.positions, k, axis), 0.f), 1.f);
      const i64 place = i64(fraction * float(length)), centre = place < length ? place : length - 1;
      first = centre > 0 ? centre - 1 : 0, end = centre + 2 < length ? centre + 2 : length;
    } else {
      first = cell * length / cells, end = ceil_div((cell + 1) * length, cells);
    }
    return at >= first && at < end ? float(end - first) : 0.f;
  }
};

struct Match {
  View scores, indices, norms, x, probes, probe_bias, key_weight, key_bias, signs;
  i64 fold, jobs, heads;
};

SF_DEVICE float key_length(const Match& m, Product& product, int head) {
  const int depth = int((m.key_weight ? m.key_weight.shape[0] : m.x.shape[3]) / m.heads),
            end = (head + 1) * depth;
  float squares = 0.f;
  for (int first = head * depth; first < end; first += kWidth) {
    float key[kWidth];
    if (m.key_weight) {
      product.project(key, m.x, m.key_weight, offset_of(m.key_weight, first), end - first);
    } else {
      __syncthreads();
      product.read_left(m.x, first, end);
      __syncthreads();
      SF_UNROLL
      for (int j = 0; j < kWidth; ++j) key[j] = product.left[threadIdx.x][j];
    }
    SF_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      const float value = first + j < end ? key[j] + value_of(m.key_bias, first + j) : 0.f;
      squares += value * value;
    }
  }
  const float length = sqrtf(squares);
  return length < kNormFloor ? kNormFloor : length;
}

__global__ void __launch_bounds__(kThreads, 4) match_kernel(SF_PARAMETER Match m) {
  __shared__ Product product;
  const Place place(m.x, m.fold, m.jobs, m.heads);
  const Pixel pixel = place.pixel(place.job * kThreads + threadIdx.x);
  const int head = place.tile, centroids = int(m.probes.shape[2] / m.heads);
  product.point_at(m.x, pixel);
  const float length = m.norms ? key_length(m, product, head) : 1.f,
              sign = value_of(m.signs, place.index);
  int chosen = m.indices && !m.signs && pixel.real ? in_plane<int>(m.indices, pixel, head) : 0;
  float value = 0.f;
  for (int first = 0; first < centroids; first += kCentroids) {
    float dots[kCentroids];
    const int row = head * centroids + first;
    product.project(dots, m.x, m.probes, offset_of(m.probes, place.b, place.index, row),
                    centroids - first);
    SF_UNROLL
    for (int j = 0; j < kCentroids; ++j) {
      if (first + j >= centroids || !pixel.real) continue;
      const float score =
          (dots[j] + value_of(m.probe_bias, place.b, place.index, row + j)) / length;
      if (!m.indices) in_plane(m.scores, pixel, row + j) = score;
      if (m.signs && first + j > 0 && score * sign > value * sign) chosen = first + j;
      if (chosen == first + j) value = score;
    }
  }
  if (!pixel.real) return;
  if (m.norms) in_plane(m.norms, pixel, head) = length;
  if (m.indices) in_plane(m.scores, pixel, head) = value;
  if (m.signs) in_plane<int>(m.indices, pixel, head) = chosen;
}

template <class Scores>
__global__ void __launch_bounds__(kThreads, 4)
    gather_kernel(SF_PARAMETER View parts, SF_PARAMETER View x, SF_PARAMETER Scores scores,
                  i64 fold) {
  __shared__ Product product;
  const int rows = int(parts.shape[3]);
  const Place place(x, fold, parts.shape[2], OuterSum<kCentroids>::tiles(rows, x));
  OuterSum<kCentroids> sum(place.tile, rows);
  for (i64 first = place.job * kDepth; first < place.region.pixels();
       first += parts.shape[2] * kDepth) {
    const Pixel pixel = place.pixel(first + threadIdx.x % kDepth);
    sum.add(product, x, pixel,
            [&](int row) { return row < rows ? scores(place.region, pixel, row, rows) : 0.f; });
  }
  sum.write(&element(parts, place.b, place.index, place.job), rows, x.shape[3]);
}

template <class Scores>
__global__ void __launch_bounds__(kThreads, 4)
    spread_kernel(SF_PARAMETER View out, SF_PARAMETER View weights, SF_PARAMETER Scores scores,
                  i64 fold, bool add) {
  __shared__ Product product;
  const int rows = int(weights.shape[2]), channels = int(weights.shape[3]);
  const Place place(out, fold, ceil_div(largest_region(out, fold), kThreads),
                    ceil_div(channels, kWidth));
  const Pixel pixel = place.pixel(place.job * kThreads + threadIdx.x);
  const int column = place.tile * kWidth;
  float sums[kWidth] = {};
  for (int first = 0; first < rows; first += kDepth) {
    const int depth = min(kDepth, rows - first);
    __syncthreads();
    for (int k = 0; k < depth; ++k)
      product.left[threadIdx.x][k] =
          pixel.real ? scores(place.region, pixel, first + k, rows) : 0.f;
    product.read_right<kWidth>(weights, offset_of(weights, place.b, place.index, first, column),
                               weights.stride[2], weights.stride[3], depth, channels - column);
    product.accumulate(sums, depth);
  }
  product.write(out, pixel, column, sums, add,
                [=](float sum, float before) { return add ? sum + before : sum; });
}

template <class Scores>
void gather(Stream stream, const View& parts, const View& x, const Scores& scores, i64 fold) {
  const i64 blocks = parts.shape[0] * parts.shape[1] * parts.shape[2] *
                     OuterSum<kCentroids>::tiles(parts.shape[3], x);
  launch(stream, gather_kernel<Scores>, {blocks, kThreads}, parts, x, scores, fold);
}

template <class Scores>
void spread(Stream stream, const View& out, const View& weights, const Scores& scores, i64 fold,
            bool add) {
  const i64 blocks = out.shape[0] * fold * fold * ceil_div(largest_region(out, fold), kThreads) *
                     ceil_div(out.shape[3], kWidth);
  launch(stream, spread_kernel<Scores>, {blocks, kThreads}, out, weights, scores, fold, add);
}

}  // namespace

void cluster_match(Stream stream, const View& scores, const View& indices, const View& norms,
                   const View& x, const View& probes, const View& probe_bias,
                   const View& key_weight, const View& key_bias, const View& signs, i64 fold) {
  const i64 jobs = ceil_div(largest_region(x, fold), kThreads), heads = norms     ? norms.shape[1]
                                                                        : indices ? indices.shape[1]
                                                                                  : 1;
  launch(stream, match_kernel, {x.shape[0] * fold * fold * jobs * heads, kThreads},
         Match{scores, indices, norms, x, probes, probe_bias, key_weight, key_bias, signs, fold,
               jobs, heads});
}

void cluster_gather_parts(Stream stream, const View& parts, const View& x, const View& scores,
                          const View& indices, i64 fold) {
  gather(stream, parts, x, Assigned{scores, indices}, fold);
}

void cluster_spread(Stream stream, const View& out, const View& weights, const View& scores,
                    const View& indices, i64 fold, bool add) {
  spread(stream, out, weights, Assigned{scores, indices}, fold, add);
}

void box_gather_parts(Stream stream, const View& parts, const View& x, const Boxes& boxes) {
  gather(stream, parts, x, Pooled{boxes}, boxes.fold);
}

void box_spread(Stream stream, const View& out, const View& weights, const Boxes& boxes) {
  spread(stream, out, weights, Pooled{boxes}, boxes.fold, true);
}

}  // namespace scanfuse
