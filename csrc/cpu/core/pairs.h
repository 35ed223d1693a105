// Products of bfloat16 operands, added up in float32. A lane holds two neighbours along the depth.
//
// With AVX-512 these are the BF16 extension's instructions, which `has_pair_dot` must allow. The
// portable forms are slower than float32, and let any machine test the kernels that use them.
#pragma once

#include "cpu/core/threads.h"

namespace scanfuse {

// The lanes of a and then of b, each rounded to the nearest.
SF_INLINE Vec to_pairs(Vec a, Vec b) {
#if defined(__AVX512F__)
  Vec pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
#else
  const auto rounded = [](Vec x) {
    return x == x ? Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u) : Bits{} + 0x7fc00000u;
  };
  return Vec(rounded(unzip<0>(a, b)) >> 16 | (rounded(unzip<1>(a, b)) & 0xffff0000u));
#endif
}

SF_INLINE Vec splat_pair(const float* pair) {
  std::uint32_t bits;
  std::memcpy(&bits, pair, sizeof bits);
  return Vec(Bits{} + bits);
}

SF_INLINE Vec pair_dot(Vec sum, Vec a, Vec b) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + Vec(Bits(a) & 0xffff0000u) * Vec(Bits(b) & 0xffff0000u) +
         Vec(Bits(a) << 16) * Vec(Bits(b) << 16);
#endif
}

// Pairs each even row with the next. `out` may be the tile itself.
inline void pair_rows(Tile out, Tile tile, i64 rows, i64 columns) {
  for_vectors(ceil_div(rows, 2), columns, [=](i64 p, i64 c) {
    const Vec even = load(tile[2 * p] + c),
              odd = 2 * p + 1 < rows ? load(tile[2 * p + 1] + c) : Vec{};
    store(out[p] + c, to_pairs(zip<0>(even, odd), zip<1>(even, odd)));
  });
}

// Pairs each even column with the next.
inline void pair_columns(Tile out, Tile tile, i64 rows, i64 columns) {
  const i64 whole = columns / (2 * kLanes) * (2 * kLanes), rest = columns - whole;
  const SomeLanes low(0, std::min<i64>(rest, kLanes)), high(0, std::max<i64>(rest - kLanes, 0));
  for (i64 p = 0; p < rows; ++p) {
    const float* const row = tile[p];
    for (i64 c = 0; c < whole; c += 2 * kLanes)
      store(out[p] + c / 2, to_pairs(load(row + c), load(row + c + kLanes)));
    if (rest)
      store(out[p] + whole / 2,
            to_pairs(low.load(row + whole, Vec{}), high.load(row + whole + kLanes, Vec{})));
  }
}

}  // namespace scanfuse
