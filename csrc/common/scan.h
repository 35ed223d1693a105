// The scan's arguments and its step, for one state of one channel (a GPU thread) or of a vector
// of channels (CPU lanes). scanfuse.backends.signatures gives the shapes.
#pragma once

#include "common/view.h"

namespace scanfuse {

// The differentiable inputs of a scan, or their gradients.
struct ScanTensors {
  View u, delta, dt_weight, dt_bias, A, B, C, B_scale, C_scale, D, z, initial;
  SF_FIELDS(u, delta, dt_weight, dt_bias, A, B, C, B_scale, C_scale, D, z, initial)
};

// The position that each direction visits at each step.
struct Walk {
  View order;  // (batch, K, L), or None
  i64 width;   // without `order`: the map's width for the built-in four, or 0 for a sequence
  SF_FIELDS(order, width)

  SF_INLINE i64 position(i64 b, i64 k, i64 step, i64 length) const {
    if (order)
      return order.as<i64>()[b * order.stride[0] + k * order.stride[1] + step * order.stride[2]];
    if (width == 0) return step;
    if (k >= 2) step = length - 1 - step;
    if (k % 2 == 0) return step;
    const i64 height = length / width;
    return step % height * width + step / height;
  }
};

// h ← decay·h + B·x, where x = Δ·u.
template <class V>
SF_INLINE V scan_step(V h, V decay, V B, V x) {
  return decay * h + B * x;
}

// One step of the adjoint recurrence. `carry` comes in as what the later steps make of dloss/dh,
// and leaves as the same for the step before. Returns dloss/dh at this step.
template <class V>
SF_INLINE V scan_step_backward(V& carry, V h_before, V decay, V A, V B, V C, V delta, V dy, V& dx,
                               V& ddelta, V& dA) {
  const V dh = C * dy + carry;
  carry = dh * decay;
  const V dexponent = carry * h_before;
  dx += dh * B;
  ddelta += dexponent * A;
  dA += dexponent * delta;
  return dh;
}

}  // namespace scanfuse
