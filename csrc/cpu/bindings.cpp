// Compiled once per instruction set, as the module that SF_MODULE names.
#include "../common/casters.h"
#include "kernels.h"
#include "runtime.h"

SF_STRUCT(Term, View, View, View, View, View);
SF_STRUCT(Norm, View, View, bool, float);
SF_STRUCT(GateWeights, View, View, View, View, View);
SF_STRUCT(WindowWeights, View, View, View, View, View);
SF_STRUCT(ModulatorWeights, View, View, View);
SF_STRUCT(Gates, View, View, View);
SF_STRUCT(Axis, View, View);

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
  module.def("free_idle_memory", &free_idle_memory);
  module.attr("SCAN_CHUNK") = kScanChunk;
  module.attr("SCAN_ROW_ALIGN") = kScanRowAlign;
  SF_KERNEL(copy);
  SF_KERNEL(matmul);
  SF_KERNEL(outer_sum);
  SF_KERNEL(pointwise);
  SF_KERNEL(pointwise_backward);
  SF_KERNEL(box_means);
  SF_KERNEL(box_means_backward);
  SF_KERNEL(conv3x3);
  SF_KERNEL(conv3x3_backward);
  SF_KERNEL(channel_norm);
  SF_KERNEL(channel_norm_backward);
  SF_KERNEL(norm_gate);
  SF_KERNEL(norm_gate_backward);
  SF_KERNEL(window_forward);
  SF_KERNEL(window_backward);
  SF_KERNEL(modulator_gates);
  SF_KERNEL(modulator_gates_backward);
  SF_KERNEL(cluster_match);
  SF_KERNEL(cluster_gather);
  SF_KERNEL(cluster_spread);
  SF_KERNEL(cluster_keys_backward);
  SF_KERNEL(fourier_forward);
  SF_KERNEL(fourier_backward);
  SF_KERNEL(head_moments);
  SF_KERNEL(head_output);
  SF_KERNEL(scan_forward);
  SF_KERNEL(scan_backward);
}
