// Elementary functions on vectors, to about one float32 rounding. NaN goes through all of them.
// The polynomials are weighted minimax fits.
#pragma once

#include "../common/scan.h"
#include "simd.h"

namespace scanfuse {

// c0 + x·(c1 + x·(…))
template <class... Rest>
SF_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(c0);
  else return polynomial(x, rest...) * x + c0;
}

// Exactly 1 at 0, and unbiased near it, so that slow states do not drift.
SF_INLINE Vec exp2(Vec x) {
  const auto near_zero = [](Vec f) {
    return polynomial(f, 1.f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151264f, 0.00132647271f);
  };
#if defined(__AVX512F__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(near_zero(fraction), x - fraction);
#else
  constexpr float kRounder = 12582912.f + 127.f;  // leaves the biased exponent in the low bits
  x = min(splat(128.f), max(splat(-127.f), x));
  const Vec shifted = x + kRounder;
  return near_zero(x - (shifted - kRounder)) * Vec(Bits(shifted) << 23);
#endif
}

SF_INLINE Vec relu(Vec x) { return max(Vec{}, x); }
SF_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(x * -kLog2E)); }
SF_INLINE Vec silu(Vec x) { return x / (1.f + exp2(x * -kLog2E)); }

struct WithSlope {
  Vec value, slope;
};

SF_INLINE WithSlope silu_with_slope(Vec x) {
  const Vec s = sigmoid(x);
  return {x * s, s + x * s * (1.f - s)};
}

// max(x, 0) + log1p(exp(−|x|))
SF_INLINE WithSlope softplus_with_slope(Vec x) {
  const Vec e = exp2(abs(x) * -kLog2E);
  const Vec log1p_over_e = polynomial(e, 0.999999806f, -0.499974054f, 0.332754797f, -0.244954625f,
                                      0.177452406f, -0.107681701f, 0.0440896232f, -0.0085392061f);
  return {e * log1p_over_e + relu(x), (x > 0.f ? splat(1.f) : e) / (1.f + e)};
}

SF_INLINE Vec softplus(Vec x) { return softplus_with_slope(x).value; }

// The normal distribution's mass beyond t, for t in [0, 6].
SF_INLINE Vec normal_tail(Vec t) {
  return exp2(polynomial(t, -0.999999547f, -1.15112886f, -0.459014018f, -0.0530703703f, 0.00785383269f,
                         -0.000699171872f, 2.50348038e-05f));
}

// The exact one, x·Φ(x).
SF_INLINE Vec gelu(Vec x) {
  const Vec t = min(splat(6.f), abs(x));
  return relu(x) - t * normal_tail(t);
}

SF_INLINE WithSlope gelu_with_slope(Vec x) {
  const Vec t = min(splat(6.f), abs(x)), tail = normal_tail(t);
  const Vec left_slope = tail - t * 0.39894228f * exp2(t * t * (-0.5f * kLog2E));
  return {relu(x) - t * tail, x > 0.f ? 1.f - left_slope : left_slope};
}

}  // namespace scanfuse
