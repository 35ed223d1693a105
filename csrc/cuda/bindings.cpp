#include "common/casters.h"
// The kernels are exported as they are declared.
#include "cuda/kernels.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace scanfuse;
  export_kernels(module);
}
