// Compiled once per instruction set, as the module that SF_MODULE names.
#include "common/casters.h"
// The kernels are exported as they are declared.
#include "cpu/core/pairs.h"
#include "cpu/kernels.h"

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
  export_kernels(module);
  module.def("supported_instruction_sets", &supported_instruction_sets);
  module.def("has_pair_dot", &has_pair_dot);
  module.def("use_torch_threads", &use_torch_threads);
  module.def("free_idle_memory", &free_idle_memory);
  module.attr("SCAN_CHUNK") = kScanChunk;
  module.attr("SCAN_ROW_ALIGN") = kScanRowAlign;
}
