// The Fourier unit's channel mix, ReLU and Hermitian step, on the spectrum as cuFFT leaves it.
// A thread is one frequency.
#include "common/fourier.h"

#include "cuda/core/product.cuh"

namespace scanfuse {
namespace {

SF_INLINE i64 mirror_row(i64 row, i64 height) { return row == 0 ? 0 : height - row; }

// One part of (X[h] + conj(X[−h])) / 2.
SF_INLINE float hermitian_part(float value, float mirrored, bool imaginary) {
  return (imaginary ? value - mirrored : value + mirrored) * 0.5f;
}

SF_INLINE i64 point_count(const View& spectrum, i64 rows) {
  return spectrum.shape[0] * rows * spectrum.shape[2];
}

// Frequencies are numbered through the first `rows` rows of each batch item.
SF_DEVICE Pixel point(const View& spectrum, i64 rows, i64 index) {
  const i64 row = index / spectrum.shape[2];
  return {row / rows, row % rows, index % spectrum.shape[2], index < point_count(spectrum, rows)};
}

constexpr int kPoints = 128, kPairs = 16;  // of a block of the mix: frequencies, and output planes

struct alignas(8) Complex {
  float real, imaginary;
};

// A warp reads and writes 256 contiguous bytes of a plane at a time. The weight passes through
// shared memory, 32 × 32 values at once, and is broadcast.
__global__ void __launch_bounds__(kPoints, 4)
    mix_kernel(SF_PARAMETER View out, SF_PARAMETER View spectrum, SF_PARAMETER View weight,
               SF_PARAMETER View bias, bool relu, SF_PARAMETER View passed, SF_PARAMETER View extra,
               float scale) {
  constexpr int kSide = 2 * kPairs, kAtOnce = 4;
  alignas(16) __shared__ float matrix[kSide][kSide + 4];
  const i64 points = out.shape[1] * out.shape[2], blocks = ceil_div(points, kPoints);
  const int outputs = int(out.shape[3]), inputs = int(spectrum.shape[3]),
            tiles = int(ceil_div(outputs, kPairs)), first = blockIdx.x % tiles * kPairs;
  const i64 item = blockIdx.x / tiles / blocks,
            wanted = blockIdx.x / tiles % blocks * kPoints + threadIdx.x,
            point = wanted < points ? wanted : points - 1;
  const Complex* source = spectrum.as<Complex>() + item * inputs * points + point;
  float mixed[kSide] = {};
  for (int start = 0; start < inputs; start += kPairs) {
    __syncthreads();
    Cells<kSide, kSide, kPoints>(weight.stride[1] < weight.stride[0])
        .fetch(
            weight,
            [&](int k, int j) {
              return 2 * start + k < 2 * inputs && 2 * first + j < 2 * outputs
                         ? offset_of(weight, 2 * first + j, 2 * start + k)
                         : kAbsent;
            },
            [&](int k, int j) -> float& { return matrix[k][j]; });
    __syncthreads();
    SF_KEEP_ROLLED
    for (int c = 0; c < kPairs && start + c < inputs; c += kAtOnce) {
      Complex x[kAtOnce];
      SF_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        x[i] = start + c + i < inputs ? source[(start + c + i) * points] : Complex{};
      SF_UNROLL
      for (int k = 0; k < 2 * kAtOnce; ++k) {
        float row[kSide];
        load_row(row, matrix[2 * c + k]);
        SF_UNROLL
        for (int j = 0; j < kSide; ++j)
          mixed[j] += (k % 2 ? x[k / 2].imaginary : x[k / 2].real) * row[j];
      }
    }
  }
  __syncthreads();
  if (int(threadIdx.x) < kSide)
    matrix[0][threadIdx.x] =
        2 * first + int(threadIdx.x) < 2 * outputs ? value_of(bias, 2 * first + threadIdx.x) : 0.f;
  __syncthreads();
  SF_UNROLL
  for (int j = 0; j < kPairs; ++j) {
    if (wanted >= points || first + j >= outputs) break;
    const i64 at = (item * outputs + first + j) * points + point;
    const Complex through = passed ? passed.as<Complex>()[at] : Complex{},
                  added = extra ? extra.as<Complex>()[at] : Complex{};
    const auto finish = [&](int part, float other, float more) {
      float value = mixed[2 * j + part];
      if (relu) {
        value = scale * value + matrix[0][2 * j + part];
        value = value <= 0.f ? 0.f : passed ? other : value;
      }
      return scale * (value + scale * more);
    };
    out.as<Complex>()[at] = {finish(0, through.real, added.real),
                             finish(1, through.imaginary, added.imaginary)};
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    weight_kernel(SF_PARAMETER View parts, SF_PARAMETER View spectrum, SF_PARAMETER View passed,
                  i64 width, float scale) {
  __shared__ Product product;
  const i64 outputs = parts.shape[1], tiles = OuterSum<kWidth>::tiles(outputs, spectrum),
            part = blockIdx.x / tiles;
  OuterSum<kWidth> sum(int(blockIdx.x % tiles), outputs);
  for (i64 first = part * kDepth; first < point_count(spectrum, spectrum.shape[1]);
       first += parts.shape[0] * kDepth) {
    const Pixel here = point(spectrum, spectrum.shape[1], first + threadIdx.x % kDepth);
    const float times = is_own_mirror(here.x, width) ? 1.f : 2.f;
    sum.add(product, spectrum, here, [&](int row) {
      return row < outputs
                 ? times * passed.as<float>()[here.start(passed) + channel_offset(passed, row)]
                 : 0.f;
    });
  }
  SF_UNROLL
  for (float& value : sum.sums) value *= scale;
  sum.write(&element(parts, part), outputs, channel_count(spectrum));
}

// A thread owns one part of one channel at a frequency of the upper half, and at its mirror image.
__global__ void __launch_bounds__(kThreads) hermitian_kernel(SF_PARAMETER View edges) {
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x, height = edges.shape[1],
            c = index % channel_count(edges);
  const Pixel at = point(edges, height / 2 + 1, index / channel_count(edges));
  if (!at.real) return;
  float &here = element(edges, at.b, at.y, at.x, c / 2, c % 2),
        &there = element(edges, at.b, mirror_row(at.y, height), at.x, c / 2, c % 2);
  const float first = here, second = there;
  here = hermitian_part(first, second, c % 2), there = hermitian_part(second, first, c % 2);
}

}  // namespace

void spectral_product(Stream stream, const View& out, const View& spectrum, const View& weight,
                      const View& bias, bool relu, const View& passed, const View& extra,
                      float scale) {
  const i64 blocks = out.shape[0] * ceil_div(out.shape[1] * out.shape[2], kPoints) *
                     ceil_div(out.shape[3], kPairs);
  launch(stream, mix_kernel, {blocks, kPoints}, out, spectrum, weight, bias, relu, passed, extra,
         scale);
}

void spectral_weight_parts(Stream stream, const View& parts, const View& spectrum,
                           const View& passed, i64 width, float scale) {
  launch(stream, weight_kernel,
         {parts.shape[0] * OuterSum<kWidth>::tiles(parts.shape[1], spectrum), kThreads}, parts,
         spectrum, passed, width, scale);
}

void hermitian_step(Stream stream, const View& edges) {
  const i64 threads = point_count(edges, edges.shape[1] / 2 + 1) * channel_count(edges);
  launch(stream, hermitian_kernel, {ceil_div(threads, kThreads), kThreads}, edges);
}

}  // namespace scanfuse
