// Launches a kernel on the caller's stream, and turns a failure into an exception.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

#define SF_DEVICE __device__ __forceinline__
// A kernel's parameter that is read where it lies, and never copied to the stack.
#define SF_PARAMETER const __grid_constant__

namespace scanfuse {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const bool wrong_gpu = status == cudaErrorNoKernelImageForDevice;
  throw std::runtime_error(std::string("scanfuse's CUDA kernel did not start: ") +
                           cudaGetErrorString(status) +
                           (wrong_gpu ? ". Reinstall with this GPU in TORCH_CUDA_ARCH_LIST" : ""));
}

// The grid has one axis, as the other two end at 65,535.
struct Grid {
  i64 blocks;
  int threads;
  i64 shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(Stream stream, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX)
    throw std::length_error("the input needs more than 2³¹ blocks of threads");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(unsigned(grid.threads));
  config.dynamicSmemBytes = std::size_t(grid.shared_bytes);
  config.stream = reinterpret_cast<cudaStream_t>(stream.second);
  check(cudaSetDevice(stream.first));
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace scanfuse
