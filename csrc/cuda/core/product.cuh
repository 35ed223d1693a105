// The one matrix product, for the cluster and spectral kernels.
//
// A thread owns a row of the result, in registers, so a norm or a best score along it needs no
// other thread. Both operands pass through shared memory, and the right one is broadcast.
#pragma once

#include "cuda/core/tiles.cuh"

namespace scanfuse {

constexpr int kThreads = 64, kDepth = 32, kWidth = 32;

// A place in a map. In a spectrum, which has an axis more, channels count both parts in turn.
struct Pixel {
  i64 b, y, x;
  bool real;

  SF_DEVICE i64 start(const View& map) const { return real ? offset_of(map, b, y, x) : kAbsent; }
};

SF_INLINE i64 channel_count(const View& map) {
  return map.rank == 5 ? 2 * map.shape[3] : map.shape[3];
}

SF_DEVICE i64 channel_offset(const View& map, int c) {
  return map.rank == 5 ? (c >> 1) * map.stride[3] + (c & 1) * map.stride[4] : c * map.stride[3];
}

struct Product {
  alignas(16) float right[kDepth][kWidth + 4];
  float left[kThreads][kDepth + 1];
  i64 starts[kThreads];

  template <int Width>
  SF_DEVICE void accumulate(float (&sums)[Width], int depth) const {
    __syncthreads();
    _Pragma("unroll 4") for (int k = 0; k < depth; ++k) {
      float row[Width];
      load_row(row, right[k]);
      SF_UNROLL
      for (int j = 0; j < Width; ++j) sums[j] += left[threadIdx.x][k] * row[j];
    }
  }

  // Makes each thread's pixel a row of what is then read from, or written to, a map.
  SF_DEVICE void point_at(const View& map, const Pixel& pixel) {
    __syncthreads();
    starts[threadIdx.x] = pixel.start(map);
    __syncthreads();
  }

  SF_DEVICE auto offsets(const View& map, int first, int end) const {
    return [&map, this, first, end](int p, int c) {
      return starts[p] != kAbsent && first + c < end ? starts[p] + channel_offset(map, first + c)
                                                     : kAbsent;
    };
  }

  SF_DEVICE static bool is_planar(const View& map) { return map.stride[2] < map.stride[3]; }

  SF_DEVICE void read_left(const View& map, int first, int end) {
    Cells<kThreads, kDepth, kThreads>(is_planar(map))
        .fetch(map, offsets(map, first, end), [&](int p, int c) -> float& { return left[p][c]; });
  }

  template <int Width>
  SF_DEVICE void read_right(const View& tensor, i64 base, i64 down, i64 across, int rows,
                            int columns) {
    Cells<kDepth, Width, kThreads>(down < across)
        .fetch(
            tensor,
            [=](int k, int j) {
              return k < rows && j < columns ? base + k * down + j * across : kAbsent;
            },
            [&](int k, int j) -> float& { return right[k][j]; });
  }

  // The products of this thread's pixel with `rows` rows of a matrix, whose first is at `base`.
  template <int Width>
  SF_DEVICE void project(float (&sums)[Width], const View& map, const View& matrix, i64 base,
                         int rows) {
    const int channels = int(channel_count(map));
    const i64 down = matrix.stride[matrix.rank - 2], across = matrix.stride[matrix.rank - 1];
    SF_UNROLL
    for (int j = 0; j < Width; ++j) sums[j] = 0.f;
    for (int first = 0; first < channels; first += kDepth) {
      __syncthreads();
      read_left(map, first, channels);
      read_right<Width>(matrix, base + first * across, across, down, channels - first, rows);
      accumulate(sums, min(kDepth, channels - first));
    }
  }

  // Channel first + j of this thread's pixel becomes finish(sums[j], what it held if `reading`).
  template <class Finish>
  SF_DEVICE void write(const View& map, const Pixel& pixel, int first, const float (&sums)[kWidth],
                       bool reading, Finish finish) {
    __syncthreads();
    SF_UNROLL
    for (int j = 0; j < kWidth; ++j) left[threadIdx.x][j] = sums[j];
    point_at(map, pixel);
    Cells<kThreads, kWidth, kThreads>(is_planar(map))
        .deposit(map, reading, offsets(map, first, int(channel_count(map))),
                 [&](int p, int c, float before) { return finish(left[p][c], before); });
  }
};

// Σ factor[row] · map[channel] over pixels, for Width rows and a channel per thread; and Σ
// factor[row].
template <int Width>
struct OuterSum {
  const int first_row, first_channel;
  float sums[Width] = {}, total = 0.f;

  static SF_INLINE i64 tiles(i64 rows, const View& map) {
    return ceil_div(rows, Width) * ceil_div(channel_count(map), kThreads);
  }

  SF_DEVICE OuterSum(int tile, i64 rows)
      : first_row(tile % int(ceil_div(rows, Width)) * Width),
        first_channel(tile / int(ceil_div(rows, Width)) * kThreads) {}

  // Adds kDepth pixels. Thread t brings pixel t % kDepth, and factor(row) for it.
  template <class Factor>
  SF_DEVICE void add(Product& product, const View& map, const Pixel& pixel, Factor factor) {
    product.point_at(map, pixel);
    for (int j = threadIdx.x / kDepth; j < Width; j += kThreads / kDepth)
      product.right[threadIdx.x % kDepth][j] = pixel.real ? factor(first_row + j) : 0.f;
    Cells<kDepth, kThreads, kThreads>(product.is_planar(map))
        .fetch(map, product.offsets(map, first_channel, int(channel_count(map))),
               [&](int p, int c) -> float& { return product.left[c][p]; });
    float recent[Width] = {}, recent_total = 0.f;  // summed apart first, for accuracy
    product.accumulate(recent, kDepth);
    SF_UNROLL
    for (int j = 0; j < Width; ++j) sums[j] += recent[j];
    for (int p = 0; p < kDepth; ++p) recent_total += product.right[p][threadIdx.x % Width];
    total += recent_total;
  }

  // To a contiguous (rows, channels + 1) matrix.
  SF_DEVICE void write(float* part, i64 rows, i64 channels) const {
    const int thread = threadIdx.x;
    SF_UNROLL
    for (int j = 0; j < Width; ++j)
      if (first_row + j < rows && first_channel + thread < channels)
        part[(first_row + j) * (channels + 1) + first_channel + thread] = sums[j];
    if (first_channel == 0 && thread < Width && first_row + thread < rows)
      part[(first_row + thread) * (channels + 1) + channels] = total;
  }
};

}  // namespace scanfuse
