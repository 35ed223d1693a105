// Moves data between tensors and shared memory. Dtypes and strides end here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/core/launch.cuh"

#define SF_UNROLL _Pragma("unroll")
#define SF_KEEP_ROLLED _Pragma("unroll 1")

namespace scanfuse {

constexpr i64 kAbsent = -1;  // the offset of an element beyond a tensor's edge

template <class... Indices>
SF_DEVICE i64 offset_of(const View& view, Indices... indices) {
  i64 offset = 0;
  int axis = 0;
  ((offset += i64(indices) * view.stride[axis++]), ...);
  return offset;
}

template <class T = float, class... Indices>
SF_DEVICE T& element(const View& view, Indices... indices) {
  return view.as<T>()[offset_of(view, indices...)];
}

template <class Body>
SF_DEVICE void with_data(const View& view, Body body) {
  if (view.type == DType::f32) body(view.as<float>());
  else if (view.type == DType::bf16) body(view.as<__nv_bfloat16>());
  else body(view.as<__half>());
}

// One value of any floating dtype, or zero for None.
template <class... Indices>
SF_DEVICE float value_of(const View& view, Indices... indices) {
  float value = 0.f;
  if (view) with_data(view, [&](auto* data) { value = float(data[offset_of(view, indices...)]); });
  return value;
}

// The block's threads take the cells of a Rows × Columns tile, several each. Neighbouring threads
// go `down` a column or else along a row, whichever is contiguous in memory.
template <int Rows, int Columns, int Threads>
struct Cells {
  static constexpr int kEach = Rows * Columns / Threads, kAtOnce = kEach < 8 ? kEach : 8;
  int row, column, row_step, column_step;

  SF_DEVICE explicit Cells(bool down) {
    static_assert(Threads % Rows == 0 && Threads % Columns == 0 && kEach % kAtOnce == 0);
    const int thread = threadIdx.x;
    row = down ? thread % Rows : thread / Columns, column = down ? thread / Rows : thread % Columns;
    row_step = down ? 0 : Threads / Columns, column_step = down ? Threads / Rows : 0;
  }

  // Calls use(row, column, offset, value) for each cell, with several loads in flight. The value
  // is zero if the cell is absent, or not `wanted`.
  template <class T, class Offset, class Use>
  SF_DEVICE void visit(const T* data, bool wanted, Offset offset, Use use) const {
    SF_KEEP_ROLLED
    for (int first = 0; first < kEach; first += kAtOnce) {
      float values[kAtOnce];
      i64 offsets[kAtOnce];
      SF_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        offsets[i] = offset(row + (first + i) * row_step, column + (first + i) * column_step);
        values[i] = wanted && offsets[i] != kAbsent ? float(data[offsets[i]]) : 0.f;
      }
      SF_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        use(row + (first + i) * row_step, column + (first + i) * column_step, offsets[i],
            values[i]);
    }
  }

  // tile(row, column) = the tensor's element at offset(row, column).
  template <class Offset, class Tile>
  SF_DEVICE void fetch(const View& view, Offset offset, Tile tile) const {
    with_data(view, [&](auto* data) {
      visit(data, true, offset, [&](int r, int c, i64, float value) { tile(r, c) = value; });
    });
  }

  // The element becomes result(row, column, what it held if `reading`).
  template <class Offset, class Result>
  SF_DEVICE void deposit(const View& view, bool reading, Offset offset, Result result) const {
    with_data(view, [&](auto* data) {
      visit(data, reading, offset, [&](int r, int c, i64 at, float before) {
        if (at != kAbsent) data[at] = result(r, c, before);
      });
    });
  }
};

// Count floats from a 16-byte boundary in shared memory, four per load.
template <int Count>
SF_DEVICE void load_row(float (&values)[Count], const float* row) {
  SF_UNROLL
  for (int i = 0; i < Count; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(row + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

template <int Count>
SF_DEVICE void store_row(float* row, const float (&values)[Count]) {
  SF_UNROLL
  for (int i = 0; i < Count; i += 4)
    *reinterpret_cast<float4*>(row + i) =
        float4{values[i], values[i + 1], values[i + 2], values[i + 3]};
}

}  // namespace scanfuse
