// Stands in for the CUDA runtime, and hands each launch to Python. See cuda_code.py.
#include <map>

namespace {
std::map<const void*, const char*>& names() {
  static std::map<const void*, const char*> all;
  return all;
}
}  // namespace

extern "C" {

void (*on_launch)(const char* name, const void* configuration, void** arguments);

int succeed() { return 0; }

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  names()[kernel] = name;
}

int cudaLaunchKernelExC(const void* configuration, const void* kernel, void** arguments) {
  on_launch(names().at(kernel), configuration, arguments);
  return 0;
}
}
