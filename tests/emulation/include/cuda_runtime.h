// Stands in for the CUDA runtime, so that the real kernels and launchers run on a CPU.
//
// Blocks run one after another, with a std::thread per CUDA thread and a std::barrier for
// __syncthreads and __syncwarp, so the sanitizers see real races and overruns.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline
#define SF_DYNAMIC_SHARED(name) float* const name = emulation::dynamic_shared

namespace emulation {

inline thread_local std::barrier<>*barrier, *warp_barrier;
inline thread_local float* dynamic_shared;

}  // namespace emulation

inline thread_local dim3 threadIdx, blockIdx, gridDim;
inline void __syncthreads() { emulation::barrier->arrive_and_wait(); }
inline void __syncwarp() { emulation::warp_barrier->arrive_and_wait(); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float atomicAdd(float* address, float value) {
  return std::atomic_ref(*address).fetch_add(value, std::memory_order_relaxed);
}
template <class T>
T __ldg(const T* address) {
  return *address;
}
using std::max, std::min;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int index) {
  return index == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal"
                                         : "invalid configuration argument";
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096);
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  // Of the 48 KiB that any GPU gives a block, 16 are left for static shared memory.
  if (blocks == 0 || threads == 0 || threads > 1024 || config->dynamicSmemBytes > 32 << 10)
    return cudaErrorInvalidConfiguration;
  std::vector<float> shared(config->dynamicSmemBytes / sizeof(float), NAN);
  std::barrier<> barrier(threads);
  std::deque<std::barrier<>> warps;
  for (unsigned first = 0; first < threads; first += 32)
    warps.emplace_back(min(32u, threads - first));
  std::vector<std::jthread> team;
  for (unsigned thread = 0; thread < threads; ++thread)
    team.emplace_back([&, thread] {
      emulation::barrier = &barrier, emulation::dynamic_shared = shared.data();
      emulation::warp_barrier = &warps[thread / 32];
      threadIdx.x = thread, gridDim.x = blocks;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        kernel(arguments...), barrier.arrive_and_wait();
    });
  return cudaSuccess;
}
