// Activations with their derivatives, for one float (a GPU thread) or a vector (CPU lanes). Each
// side brings its own exponential. The polynomials are weighted minimax fits.
#pragma once

#include "common/view.h"

namespace scanfuse {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// c0 + x·(c1 + x·(…))
template <class V, class... Rest>
SF_INLINE V polynomial(V x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return c0 - V{};
  else return polynomial(x, rest...) * x + c0;
}

template <class V>
struct ValueAndSlope {
  V value, slope;
};

template <class V>
SF_INLINE ValueAndSlope<V> silu_from(V x, V sigmoid) {
  return {x * sigmoid, sigmoid + x * sigmoid * (1.f - sigmoid)};
}

// max(x, 0) + log1p(e), given e = exp(−|x|).
template <class V>
SF_INLINE ValueAndSlope<V> softplus_from(V x, V e) {
  const V log1p_over_e = polynomial(e, 0.999999806f, -0.499974054f, 0.332754797f, -0.244954625f,
                                    0.177452406f, -0.107681701f, 0.0440896232f, -0.0085392061f);
  return {e * log1p_over_e + (x > 0.f ? x : V{}), (x > 0.f ? 1.f - V{} : e) / (1.f + e)};
}

}  // namespace scanfuse
