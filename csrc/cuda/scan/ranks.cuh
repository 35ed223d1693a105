// A warp's small matrix products for the low-rank Δ, on the tensor cores, to float32's accuracy.
//
// The warp is eight groups g of four threads q. For X·Yᵀ, a thread gives some rows of X and of Y,
// which its g picks, at some depths, which its q picks. It gets those rows of X against the rows
// that the groups 2q and 2q + 1 gave of Y.
#pragma once

#include "cuda/scan/chunks.cuh"

namespace scanfuse {

// A value as two TF32 numbers. The instruction ignores the bits that `low` has too many.
struct Split {
  unsigned high, low;

  Split() = default;
  SF_DEVICE Split(float value) {
    high = __float_as_uint(value) & 0xffffe000u;
    low = __float_as_uint(value - __uint_as_float(high));
  }
};

// One m16n8k8 product, with the operands in the instruction's own order.
SF_DEVICE void multiply_add(float (&c)[4], const Split (&a)[4], const Split (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  const auto term = [&](unsigned Split::* left, unsigned Split::* right) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0].*left), "r"(a[1].*left), "r"(a[2].*left), "r"(a[3].*left), "r"(b[0].*right),
          "r"(b[1].*right));
  };
  term(&Split::low, &Split::high), term(&Split::high, &Split::low);
  term(&Split::high, &Split::high);
#else
  __shared__ float left[16][8], right[8][8];
  const int g = threadIdx.x / 4, q = threadIdx.x % 4;
  const auto whole = [](Split x) { return __uint_as_float(x.high) + __uint_as_float(x.low); };
  __syncwarp();
  for (int i = 0; i < 4; ++i) left[g + i % 2 * 8][q + i / 2 * 4] = whole(a[i]);
  for (int i = 0; i < 2; ++i) right[g][q + i * 4] = whole(b[i]);
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    for (int depth = 0; depth < 8; ++depth)
      c[i] += left[g + i / 2 * 8][depth] * right[2 * q + i % 2][depth];
#endif
}

// sums[i][e] += row i of x · the row y of group 2q + e.
template <int Rows, int Depth>
SF_DEVICE void add_product(float (&sums)[Rows][2], const Split (&x)[Rows][Depth],
                           const Split (&y)[Depth]) {
  SF_UNROLL
  for (int i = 0; i < Rows; i += 2) {
    float c[4] = {sums[i][0], sums[i][1], sums[i + 1][0], sums[i + 1][1]};
    SF_UNROLL
    for (int d = 0; d < Depth; d += 2)
      multiply_add(c, {x[i][d], x[i + 1][d], x[i][d + 1], x[i + 1][d + 1]}, {y[d], y[d + 1]});
    sums[i][0] = c[0], sums[i][1] = c[1], sums[i + 1][0] = c[2], sums[i + 1][1] = c[3];
  }
}

// Four floats from a 16-byte boundary, to `to[0]`, `to[pitch]` and so on.
SF_DEVICE void split_four(Split* to, const float* from, int pitch = 1) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  to[0] = four.x, to[pitch] = four.y, to[2 * pitch] = four.z, to[3 * pitch] = four.w;
}

}  // namespace scanfuse
