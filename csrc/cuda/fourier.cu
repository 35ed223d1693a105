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

__global__ void __launch_bounds__(kThreads, 4)
    mix_kernel(SF_PARAMETER View out, SF_PARAMETER View spectrum, SF_PARAMETER View weight,
               SF_PARAMETER View bias, bool relu, bool mask) {
  __shared__ Product product;
  const int outputs = int(weight.shape[0]), tiles = int(ceil_div(outputs, kWidth)),
            first = blockIdx.x % tiles * kWidth;
  const Pixel here =
      point(spectrum, spectrum.shape[1], i64(blockIdx.x / tiles) * kThreads + threadIdx.x);
  float mixed[kWidth];
  product.point_at(spectrum, here);
  product.project(mixed, spectrum, weight, offset_of(weight, first), outputs - first);
  SF_UNROLL
  for (int j = 0; j < kWidth; ++j)
    mixed[j] += first + j < outputs ? value_of(bias, first + j) : 0.f;
  product.write(out, here, first, mixed, mask, [=](float value, float before) {
    return relu && value <= 0.f ? 0.f : mask ? before : value;
  });
}

__global__ void __launch_bounds__(kThreads, 4)
    weight_kernel(SF_PARAMETER View parts, SF_PARAMETER View spectrum, SF_PARAMETER View passed,
                  i64 width) {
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
                      const View& bias, bool relu, bool mask) {
  const i64 blocks = ceil_div(point_count(spectrum, spectrum.shape[1]), kThreads) *
                     ceil_div(weight.shape[0], kWidth);
  launch(stream, mix_kernel, {blocks, kThreads}, out, spectrum, weight, bias, relu, mask);
}

void spectral_weight_parts(Stream stream, const View& parts, const View& spectrum,
                           const View& passed, i64 width) {
  launch(stream, weight_kernel,
         {parts.shape[0] * OuterSum<kWidth>::tiles(parts.shape[1], spectrum), kThreads}, parts,
         spectrum, passed, width);
}

void hermitian_step(Stream stream, const View& edges) {
  const i64 threads = point_count(edges, edges.shape[1] / 2 + 1) * channel_count(edges);
  launch(stream, hermitian_kernel, {ceil_div(threads, kThreads), kThreads}, edges);
}

}  // namespace scanfuse
