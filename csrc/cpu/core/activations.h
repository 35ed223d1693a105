// Elementary functions on vectors, to about one float32 rounding. NaN goes through all of them.
#pragma once

#include "common/activations.h"
#include "cpu/core/simd.h"

namespace scanfuse {

// For x in [−127, 128]. Exactly 1 at 0, and unbiased near it, so that slow states do not drift.
SF_INLINE Vec exp2_in_range(Vec x) {
  const auto near_zero = [](Vec f) {
    return polynomial(f, 1.f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151264f,
                      0.00132647271f);
  };
#if defined(__AVX512F__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(near_zero(fraction), x - fraction);
#else
  constexpr float kRounder = 12582912.f + 127.f;  // leaves the biased exponent in the low bits
  const Vec shifted = x + kRounder;
  return near_zero(x - (shifted - kRounder)) * Vec(Bits(shifted) << 23);
#endif
}

// AVX-512's instructions take any exponent.
SF_INLINE Vec exp2(Vec x) {
  return exp2_in_range(kLanes == 16 ? x : min(splat(128.f), max(splat(-127.f), x)));
}

SF_INLINE Vec relu(Vec x) { return max(Vec{}, x); }
SF_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(x * -kLog2E)); }
SF_INLINE Vec silu(Vec x) { return x / (1.f + exp2(x * -kLog2E)); }

using WithSlope = ValueAndSlope<Vec>;

SF_INLINE WithSlope silu_with_slope(Vec x) { return silu_from(x, sigmoid(x)); }
SF_INLINE WithSlope softplus_with_slope(Vec x) { return softplus_from(x, exp2(abs(x) * -kLog2E)); }
SF_INLINE Vec softplus(Vec x) { return softplus_with_slope(x).value; }

// The normal distribution's mass beyond t, for t in [0, 6].
SF_INLINE Vec normal_tail(Vec t) {
  return exp2_in_range(polynomial(t, -0.999999547f, -1.15112886f, -0.459014018f, -0.0530703703f,
                                  0.00785383269f, -0.000699171872f, 2.50348038e-05f));
}

// The exact one, x·Φ(x).
SF_INLINE Vec gelu(Vec x) {
  const Vec t = min(splat(6.f), abs(x));
  return relu(x) - t * normal_tail(t);
}

SF_INLINE WithSlope gelu_with_slope(Vec x) {
  const Vec t = min(splat(6.f), abs(x)), tail = normal_tail(t);
  const Vec left_slope = tail - t * 0.39894228f * exp2_in_range(t * t * (-0.5f * kLog2E));
  return {relu(x) - t * tail, x > 0.f ? 1.f - left_slope : left_slope};
}

}  // namespace scanfuse
