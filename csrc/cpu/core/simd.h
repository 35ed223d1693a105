// Float32 vectors at the width of the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common/view.h"

#define SF_INLINED __attribute__((always_inline))  // for a lambda
#define SF_UNROLL _Pragma("GCC unroll 32")

namespace scanfuse {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * kLanes)));
// Clang lowers an alignment only in a typedef.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr i64 padded(i64 count) { return round_up(count, kLanes); }

SF_INLINE Vec splat(float x) { return x - Vec{}; }
SF_INLINE Vec load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
SF_INLINE void store(float* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }
SF_INLINE void add_to(float* p, Vec v) { store(p, load(p) + v); }

// Both return `b` where either is NaN, as x86 does: put the value that may be NaN second.
SF_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

SF_INLINE Vec min(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

SF_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

SF_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  SF_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

SF_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// A run of lanes, which alone touch memory.
class SomeLanes {
 public:
  SomeLanes() = default;
#if defined(__AVX512F__)
  SF_INLINE SomeLanes(i64 first, i64 count) : mask_(((1u << count) - 1) << first) {}
  SF_INLINE Vec load(const float* p, Vec rest) const {
    return _mm512_mask_loadu_ps(rest, mask_, p);
  }
  SF_INLINE void store(float* p, Vec v) const { _mm512_mask_storeu_ps(p, mask_, v); }

 private:
  __mmask16 mask_;
#elif defined(__AVX2__)
  SF_INLINE SomeLanes(i64 first, i64 count)
      : mask_(Bits(lane_numbers() - int(first)) < unsigned(count)) {}
  SF_INLINE Vec load(const float* p, Vec rest) const {
    return mask_ ? Vec(_mm256_maskload_ps(p, __m256i(mask_))) : rest;
  }
  SF_INLINE void store(float* p, Vec v) const { _mm256_maskstore_ps(p, __m256i(mask_), v); }

 private:
  IntVec mask_;
#else
  SF_INLINE SomeLanes(i64 first, i64 count) : first_(first), end_(first + count) {}
  SF_INLINE Vec load(const float* p, Vec rest) const {
    for (i64 i = first_; i < end_; ++i) rest[i] = p[i];
    return rest;
  }
  SF_INLINE void store(float* p, Vec v) const {
    for (i64 i = first_; i < end_; ++i) p[i] = v[i];
  }

 private:
  i64 first_, end_;
#endif
};

namespace detail {

template <int Half, int... Lane>
SF_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (Lane % 2 * kLanes + (Half * kLanes + Lane) / 2)...);
}

template <int Odd, int... Lane>
SF_INLINE Vec unzip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (2 * Lane + Odd)...);
}

// Of a and b, each seen as blocks of `Span` lanes: the even (or odd) blocks, interleaved.
template <int Span, bool Odd, int... Lane>
SF_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(
      a, b, ((Lane & Span ? kLanes + Lane - Span : Lane) + (Odd ? Span : 0))...);
}

template <int Span, bool Odd>
SF_INLINE Vec interleave(Vec a, Vec b) {
  return interleave<Span, Odd>(a, b, std::make_integer_sequence<int, kLanes>{});
}

}  // namespace detail

// One half of a₀, b₀, a₁, b₁, …
template <int Half>
SF_INLINE Vec zip(Vec a, Vec b) {
  return detail::zip<Half>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// The even or the odd lanes of a and then b.
template <int Odd>
SF_INLINE Vec unzip(Vec a, Vec b) {
  return detail::unzip<Odd>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Span = 1>
SF_INLINE void transpose(Vec (&rows)[kLanes]) {
  SF_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & Span) continue;
    const Vec a = rows[i], b = rows[i + Span];
    rows[i] = detail::interleave<Span, false>(a, b);
    rows[i + Span] = detail::interleave<Span, true>(a, b);
  }
  if constexpr (2 * Span < kLanes) transpose<2 * Span>(rows);
}

// Lane i of the result is `combine` folded over the lanes of row(i).
template <int Count = kLanes, class Row, class Combine>
SF_INLINE Vec reduce_rows(Row row, Combine combine, int first = 0) {
  if constexpr (Count == 1) {
    return row(first);
  } else {
    constexpr int kHalf = Count / 2;
    const Vec a = reduce_rows<kHalf>(row, combine, first),
              b = reduce_rows<kHalf>(row, combine, first + kHalf);
    return combine(detail::interleave<kHalf, false>(a, b), detail::interleave<kHalf, true>(a, b));
  }
}

template <class Row>
SF_INLINE Vec sum_rows(Row row) {
  return reduce_rows(row, [](Vec a, Vec b) { return a + b; });
}

// Every lane of the result is the sum of v's lanes.
template <int Span = kLanes / 2>
SF_INLINE Vec sum_lanes(Vec v) {
  v = detail::interleave<Span, false>(v, v) + detail::interleave<Span, true>(v, v);
  if constexpr (Span == 1) return v;
  else return sum_lanes<Span / 2>(v);
}

}  // namespace scanfuse
