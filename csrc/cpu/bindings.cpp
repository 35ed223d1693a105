// Compiled once per instruction set, as the module that SF_MODULE names.
#include "../common/casters.h"
#include "kernels.h"
#include "runtime.h"

namespace pybind11::detail {

template <>
struct type_caster<scanfuse::Norm>
    : scanfuse::StructCaster<scanfuse::Norm, View, View, bool, float> {};

template <>
struct type_caster<scanfuse::GateWeights>
    : scanfuse::StructCaster<scanfuse::GateWeights, View, View, View, View, View> {};

template <>
struct type_caster<scanfuse::WindowWeights>
    : scanfuse::StructCaster<scanfuse::WindowWeights, View, View, View, View, View> {};

template <>
struct type_caster<scanfuse::Axis> : scanfuse::StructCaster<scanfuse::Axis, View, View> {};

}  // namespace pybind11::detail

namespace {

// Best first. Only the baseline module is safe to ask.
std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("baseline");
  return names;
}

}  // namespace

PYBIND11_MODULE(SF_MODULE, module) {
  using namespace scanfuse;
  learn_tensor_protocol();
  module.def("supported_instruction_sets", &supported_instruction_sets);
  module.def("use_torch_threads", &use_torch_threads);
  module.attr("SCAN_CHUNK") = kScanChunk;
  module.attr("SCAN_ROW_ALIGN") = kScanRowAlign;
  SF_KERNEL(copy);
  SF_KERNEL(matmul);
  SF_KERNEL(outer_sum);
  SF_KERNEL(pixel_sum);
  SF_KERNEL(pointwise);
  SF_KERNEL(conv3x3);
  SF_KERNEL(conv3x3_backward);
  SF_KERNEL(channel_norm);
  SF_KERNEL(channel_norm_backward);
  SF_KERNEL(norm_gate);
  SF_KERNEL(window_forward);
  SF_KERNEL(window_backward);
  SF_KERNEL(modulator_pools);
  SF_KERNEL(modulator_pools_backward);
  SF_KERNEL(soft_scores);
  SF_KERNEL(soft_scores_backward);
  SF_KERNEL(cluster_match);
  SF_KERNEL(cluster_gather);
  SF_KERNEL(cluster_spread);
  SF_KERNEL(has_fft);
  SF_KERNEL(rfft_rows);
  SF_KERNEL(irfft_rows);
  SF_KERNEL(spectral_mix);
  SF_KERNEL(spectral_mix_backward);
  SF_KERNEL(head_moments);
  SF_KERNEL(head_output);
  SF_KERNEL(scan_forward);
  SF_KERNEL(scan_backward);
}
