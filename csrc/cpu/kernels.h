// The kernels that Python calls. scanfuse.backends.signatures describes each; the ops have
// checked the arguments. `in_bfloat16` rounds the operands of their products.
#pragma once

#include <vector>

#include "common/scan.h"

namespace scanfuse {

// Takes the addresses of torch_parallel_for and torch_get_num_threads, two of torch's stable C
// functions.
SF_KERNEL(void, use_torch_threads, std::uintptr_t parallel_for, std::uintptr_t get_num_threads);
SF_KERNEL(void, free_idle_memory);
// Whether `in_bfloat16` is the faster way on this CPU.
SF_KERNEL(bool, has_pair_dot);

SF_KERNEL(void, copy, const View& out, const View& x);
SF_KERNEL(void, matmul, const View& out, const View& x, const View& weight, bool add);
SF_KERNEL(void, outer_sum, const View& out, const View& x, const View& y);

struct Term {
  View x, weight, bias;
  View by_channel, by_pixel;  // a gate on x, if any: (batch, channels) or (batch, pixels)
  SF_FIELDS(x, weight, bias, by_channel, by_pixel)
};
SF_KERNEL(void, pointwise, const View& out, const std::vector<Term>& terms, const View& residual,
          bool relu, bool in_bfloat16);
SF_KERNEL(void, pointwise_backward, const std::vector<Term>& grads, const std::vector<Term>& terms,
          const View& dy, bool in_bfloat16);

SF_KERNEL(void, conv3x3, const View& out, const View& x, const View& weight, const View& bias,
          const View& residual, bool relu, bool flipped);
SF_KERNEL(void, conv3x3_backward, const View& dweight, const View& dbias, const View& x,
          const View& dy);

SF_KERNEL(void, box_means, const View& means, const View& x, const View& rows, const View& columns);
SF_KERNEL(void, box_means_backward, const View& dx, const View& dmeans, const View& rows,
          const View& columns);

struct Norm {
  View weight, bias;  // None for no norm at all
  bool centred;
  float eps;
  SF_FIELDS(weight, bias, centred, eps)
};
SF_KERNEL(void, channel_norm, const View& out, const View& x, const Norm& norm);
SF_KERNEL(void, channel_norm_backward, const View& dx, const View& dweight, const View& dbias,
          const View& x, const Norm& norm, const View& dy, const View& extra);

struct GateWeights {
  View shift, gate_weight, gate_bias, out_weight, out_bias;
  SF_FIELDS(shift, gate_weight, gate_bias, out_weight, out_bias)
};
SF_KERNEL(void, norm_gate, const View& out, const View& y, const View& x, const Norm& norm,
          const GateWeights& weights, const View& residual, bool in_bfloat16);
SF_KERNEL(void, norm_gate_backward, const View& dy, const View& dx, const Norm& dnorm,
          const GateWeights& grads, const View& y, const View& x, const Norm& norm,
          const GateWeights& weights, const View& dout, bool in_bfloat16);

struct DepthwiseWeights {
  View in_weight, in_bias, depthwise, depthwise_bias, out_weight;
  SF_FIELDS(in_weight, in_bias, depthwise, depthwise_bias, out_weight)
};
SF_KERNEL(void, depthwise_forward, const View& out, const View& x, const Norm& norm,
          const DepthwiseWeights& weights, bool residual, bool in_bfloat16);
SF_KERNEL(void, depthwise_backward, const View& dx, const DepthwiseWeights& grads, const View& x,
          const DepthwiseWeights& weights, const View& dy, bool in_bfloat16);

SF_KERNEL(void, causal_conv, const View& out, const View& x, const View& weight, const View& bias,
          const View& order, bool activated);
SF_KERNEL(void, causal_conv_backward, const View& dx, const View& dweight, const View& dbias,
          const View& x, const View& weight, const View& bias, const View& order, bool activated,
          const View& dy);

struct ModulatorWeights {
  View squeeze, excite, spatial;
  SF_FIELDS(squeeze, excite, spatial)
};
struct Gates {
  View by_channel, by_pixel, pools;
  SF_FIELDS(by_channel, by_pixel, pools)
};
SF_KERNEL(void, modulator_gates, const Gates& gates, const View& x,
          const ModulatorWeights& weights);
SF_KERNEL(void, modulator_gates_backward, const View& dx, const ModulatorWeights& grads,
          const View& x, const ModulatorWeights& weights, const Gates& gates, const Gates& dgates);

SF_KERNEL(void, cluster_match, const View& scores, const View& indices, const View& norms,
          const View& x, const View& probes, const View& probe_bias, const View& key_weight,
          const View& key_bias, const View& signs, i64 fold);
SF_KERNEL(void, cluster_gather, const View& sums, const View& totals, const View& x,
          const View& scores, const View& indices, i64 fold);
SF_KERNEL(void, cluster_spread, const View& out, const View& weights, const View& scores,
          const View& indices, i64 fold, bool add);
SF_KERNEL(void, cluster_keys_backward, const View& dx, const View& dweight, const View& dbias,
          const View& x, const View& weight, const View& bias, const View& factors);

SF_KERNEL(void, fourier_forward, const View& out, const View& x, const View& weight,
          const View& bias, bool residual);
SF_KERNEL(void, fourier_backward, const View& dx, const View& dweight, const View& dbias,
          const View& x, const View& weight, const View& bias, bool residual, const View& dy);

SF_KERNEL(void, head_moments, const View& moments, const View& features,
          const std::vector<View>& stages, i64 height, i64 width, i64 budget, bool in_bfloat16);
SF_KERNEL(void, head_output, const View& out, const View& features, const std::vector<View>& stages,
          const View& weight, const View& bias, i64 budget, bool in_bfloat16);

constexpr i64 kScanChunk = 64;     // steps between the states that the forward pass keeps
constexpr i64 kScanRowAlign = 16;  // their channels are padded alike on every instruction set
SF_KERNEL(void, scan_forward, const ScanTensors& inputs, const Walk& walk, bool softplus,
          const View& y, const View& last, const View& saved);
SF_KERNEL(void, scan_backward, const ScanTensors& inputs, const Walk& walk, bool softplus,
          const View& saved, const View& dy, const View& dlast, const ScanTensors& grads);

}  // namespace scanfuse
