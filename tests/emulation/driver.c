// A libcuda for Triton's real launcher to call. It runs nothing, and shows each launch to Python.
#include <stdint.h>

void (*on_launch)(const unsigned* grid_and_block, uintptr_t function, void** parameters);

int cuLaunchKernelEx(const unsigned* config, uintptr_t function, void** parameters, void** extra) {
  on_launch(config, function, parameters);
  return 0;
}
int cuModuleGetFunction(uintptr_t* function, void* module, const char* name) {
  static uintptr_t count;
  *function = ++count;
  return 0;
}
int cuPointerGetAttribute(uint64_t* result, int attribute, uint64_t pointer) {
  *result = pointer;
  return 0;
}
int cuDeviceGetAttribute(int* result, int attribute, int device) {
  *result = 227 << 10;
  return 0;
}
int cuFuncGetAttribute(int* result, int attribute, void* function) {
  *result = 1024;
  return 0;
}

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetCurrent)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
