// Asks the runtime whether this driver and card can load the build, without launching anything.
#include "cuda/core/launch.cuh"

namespace scanfuse {
namespace {

__global__ void probe() {}

}  // namespace

std::string load_failure(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess)
    status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe));
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace scanfuse
