// Compiled once, for the baseline, and linked into the module of each instruction set.
#include "common/casters.h"
// The kernels are exported as they are declared.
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

void define(pybind11::module_& module) {
  using namespace scanfuse;
  export_kernels(module);
  module.def("supported_instruction_sets", &supported_instruction_sets);
  module.attr("SCAN_CHUNK") = kScanChunk;
  module.attr("SCAN_ROW_ALIGN") = kScanRowAlign;
}

}  // namespace

PYBIND11_MODULE(_cpu_baseline, module) { define(module); }
PYBIND11_MODULE(_cpu_avx2, module) { define(module); }
PYBIND11_MODULE(_cpu_avx512, module) { define(module); }
