// A block of the result stays in registers while the depth goes by: a vector per kLanes columns
// of `right`, times a broadcast scalar per row of `left`.
#include "cpu/core/gemm.h"

#include "cpu/kernels.h"

namespace scanfuse {
namespace {

template <bool Paired, int Height, int Vectors>
SF_INLINE void multiply_block(Tile out, const float* left, i64 row_stride, i64 depth_stride,
                              const float* right, i64 pitch, i64 depth, Tile start,
                              Lookahead* ahead) {
  Vec sums[Height][Vectors];
  SF_UNROLL
  for (int i = 0; i < Height; ++i) SF_UNROLL
  for (int j = 0; j < Vectors; ++j) sums[i][j] = start.data ? load(start[i] + j * kLanes) : Vec{};
  for (i64 k = 0; k < depth;) {
    if (ahead) ahead->request();
    for (const i64 end = ahead ? std::min(depth, k + (kDepthPerRequest >> Paired)) : depth; k < end;
         ++k, left += depth_stride, right += pitch) {
      Vec row[Vectors];
      SF_UNROLL
      for (int j = 0; j < Vectors; ++j) row[j] = load(right + j * kLanes);
      SF_UNROLL
      for (int i = 0; i < Height; ++i) {
        const Vec scalar = Paired ? splat_pair(left + i * row_stride) : splat(left[i * row_stride]);
        SF_UNROLL
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = Paired ? pair_dot(sums[i][j], scalar, row[j]) : sums[i][j] + scalar * row[j];
      }
    }
  }
  SF_UNROLL
  for (int i = 0; i < Height; ++i) SF_UNROLL
  for (int j = 0; j < Vectors; ++j) store(out[i] + j * kLanes, sums[i][j]);
}

template <bool Paired, int Height, int Vectors>
void multiply_panel(Tile out, Left left, const float* right, i64 pitch, i64 rows, i64 depth,
                    Tile start, Lookahead* ahead) {
  for (; rows >= Height; rows -= Height) {
    multiply_block<Paired, Height, Vectors>(out, left.data, left.row_stride, left.depth_stride,
                                            right, pitch, depth, start, ahead);
    out = out.from(Height);
    left.data += Height * left.row_stride;
    if (start.data) start = start.from(Height);
  }
  if constexpr (Height > 1)
    if (rows > 0)
      multiply_panel<Paired, (Height > 4 ? 4 : Height / 2), Vectors>(out, left, right, pitch, rows,
                                                                     depth, start, ahead);
}

template <bool Paired, int Vectors = kPanel / kLanes, class... Arguments>
SF_INLINE void multiply_vectors(i64 vectors, Arguments... arguments) {
  constexpr int kHeight = Vectors == kPanel / kLanes ? 6 : 8;
  if (vectors >= Vectors) multiply_panel<Paired, kHeight, Vectors>(arguments...);
  else if constexpr (Vectors > 1) multiply_vectors<Paired, Vectors - 1>(vectors, arguments...);
}

template <bool Paired>
void multiply(Tile out, Left left, Right right, i64 rows, i64 depth, i64 columns, Tile start,
              Lookahead* ahead) {
  for (i64 c = 0; c < columns; c += kPanel)
    multiply_vectors<Paired>(ceil_div(columns - c, kLanes), out.from(0, c), left,
                             right.data + c / kPanel * right.panel_stride, right.pitch, rows, depth,
                             start.data ? start.from(0, c) : start, ahead);
}

Left in_pairs(Left left, i64 rows, i64 depth) {
  thread_local std::vector<Vec> room;
  const i64 vectors = ceil_div(depth, 2 * kLanes);
  room.resize(std::max<std::size_t>(room.size(), rows * vectors));
  const Tile pairs{reinterpret_cast<float*>(room.data()), vectors * kLanes};
  pair_columns(pairs, {const_cast<float*>(left.data), left.row_stride}, rows, depth);
  return pairs;
}

}  // namespace

// Only AMD's CPUs are known to multiply pairs faster than float32.
bool has_pair_dot() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void gemm(Tile out, Left left, Right right, i64 rows, i64 depth, i64 columns, Tile start,
          Lookahead* ahead) {
  if (!right.paired) return multiply<false>(out, left, right, rows, depth, columns, start, ahead);
  multiply<true>(out, left.paired ? left : in_pairs(left, rows, depth), right, rows,
                 ceil_div(depth, 2), columns, start, ahead);
}

}  // namespace scanfuse
