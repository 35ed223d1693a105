// What a kernel knows of a tensor: a pointer, a type, a shape and strides.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SF_INLINE __host__ __device__ __forceinline__
#else
#define SF_INLINE inline __attribute__((always_inline))
#endif

// Lists a struct's fields, so that Python can fill it from an object with the same names.
#define SF_FIELDS(...)                                     \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  template <class Visit>                                   \
  void visit_fields(Visit visit) {                         \
    visit(__VA_ARGS__);                                    \
  }

// Declares a function that Python calls. In a module's bindings, casters.h makes it export it too.
#ifndef SF_KERNEL
#define SF_KERNEL(Result, name, ...) Result name(__VA_ARGS__)
#endif

namespace scanfuse {

using i64 = std::int64_t;

enum class DType : int { f32, bf16, f16, i64, i32 };

SF_INLINE constexpr i64 size_of(DType type) {
  return type == DType::i64 ? 8 : type == DType::bf16 || type == DType::f16 ? 2 : 4;
}

SF_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
SF_INLINE constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

struct View {
  static constexpr int kMaxRank = 6;

  char* data = nullptr;
  DType type = DType::f32;
  int rank = 0;  // 0 stands for Python's None
  i64 shape[kMaxRank] = {};
  i64 stride[kMaxRank] = {};  // in elements; 0 along an axis of length 1, which so broadcasts

  SF_INLINE explicit operator bool() const { return rank > 0; }

  // Fixes the first axis. None stays None.
  SF_INLINE View operator[](i64 index) const {
    View rest;
    if (rank == 0) return rest;
    rest.data = data + index * stride[0] * size_of(type);
    rest.type = type;
    rest.rank = rank - 1;
    for (int axis = 1; axis < kMaxRank; ++axis) {
      rest.shape[axis - 1] = shape[axis];
      rest.stride[axis - 1] = stride[axis];
    }
    return rest;
  }

  template <class T>
  SF_INLINE T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

}  // namespace scanfuse
