// Moves a chunk of steps between a tensor and a warp, where a thread holds one column's steps.
// Dtypes and strides end here: each is a branch per chunk, and not per element.
#pragma once

#include "cuda/core/tiles.cuh"

#define SF_EACH_STEP(t) \
  SF_UNROLL             \
  for (int t = 0; t < kSteps; ++t)

namespace scanfuse {

constexpr int kLanes = 32;
constexpr int kSteps = 16;  // in a chunk

using Steps = float[kSteps];
using Tile = float[kLanes][kSteps + 4];  // in shared memory; the pitch spreads rows over the banks

// What a kernel is compiled for. In the first three, strides within a sequence have 32 bits.
enum Form {
  kMap,        // Δ is the softplus of a low-rank product, B and C are float32, and there is no z
  kFewStates,  // the same with one or two states, whose B and C take one load each
  kSequence,   // Δ is given in full
  kGeneral,    // anything, with scales on B and C, or a workspace too large for shared memory
};

SF_INLINE constexpr bool is_map(Form form) { return form == kMap || form == kFewStates; }

// The (batch, K, L, columns) tensors. y and du have the two maps.
enum Slot { kU, kDelta, kB, kC, kZ, kEven, kOdd, kDy, kdDelta, kdZ, kByStep, kSlots };

// One of those, with strides in bytes.
struct Series {
  char* data = nullptr;
  i64 item = 0, direction = 0, step = 0, column = 0;
  int columns = 0;
  DType type = DType::f32;
  bool timewise = false;  // whether neighbouring threads should take steps, and not columns

  Series() = default;
  Series(const View& view) : data(view.data), columns(int(view.shape[3])), type(view.type) {
    const i64 size = size_of(type);
    item = view.stride[0] * size, direction = view.stride[1] * size;
    step = view.stride[2] * size, column = view.stride[3] * size;
    timewise = view.stride[2] == 1;
  }

  SF_INLINE explicit operator bool() const { return columns > 0; }
};

struct Staging {
  alignas(16) Tile tile;
  alignas(16) unsigned positions[2 * kSteps];  // this chunk's, and the next one's
  char* origins[kSlots];                       // of this job's item and direction
};

template <class Body>
SF_DEVICE void with_type(DType type, Body body) {
  if (type == DType::f32) body(float{});
  else if (type == DType::bf16) body(__nv_bfloat16{});
  else body(__half{});
}

// Keeps a rare branch a branch, where the compiler would make every chunk pay for selects.
SF_DEVICE void rarely() { asm volatile(""); }

SF_DEVICE void prefetch_line([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

SF_DEVICE void add_atomically(char* address, float value) {
#ifdef __CUDA_ARCH__
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
#else
  atomicAdd(reinterpret_cast<float*>(address), value);
#endif
}

// One instruction. Written as a 64-bit sum, even as mad.wide, it is taken apart into three.
SF_DEVICE char* moved_by(char* start, unsigned count, unsigned stride) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %0;"
      " mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(start)
      : "r"(count), "r"(stride));
  return start;
#else
  return start + std::uint64_t(count) * stride;
#endif
}

// Steps past the end repeat the last position, and columns past the edge the last column. So no
// load needs a mask.
template <Form F>
struct Chunk {
  const Series (&series)[kSlots];
  Staging& staging;
  Tile& tile;
  int lane, b, k;
  int live;        // the steps that exist
  unsigned ahead;  // the position of one step of the next chunk

  SF_DEVICE static char* moved(char* start, unsigned count, i64 stride) {
    return F == kGeneral ? start + count * stride : moved_by(start, count, unsigned(stride));
  }
  SF_DEVICE char* start(Slot slot, int column) const {
    return moved(staging.origins[slot], column, series[slot].column);
  }
  SF_DEVICE char* at(Slot slot, char* start, unsigned position) const {
    return moved(start, position, series[slot].step);
  }

  // Calls body(i, the address of step first + i).
  template <int Count, class Body>
  SF_DEVICE void down(Slot slot, char* start, int first, Body body) const {
    SF_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(staging.positions + first + i);
      body(i, at(slot, start, four.x)), body(i + 1, at(slot, start, four.y));
      body(i + 2, at(slot, start, four.z)), body(i + 3, at(slot, start, four.w));
    }
  }

  // The other way to share a tile: each half of the warp takes one step per thread, and every
  // other four columns. Calls body(i, the column's address), for column across(i).
  template <int Count, class Body>
  SF_DEVICE void along(Slot slot, int first, Body body) const {
    char* const own = at(slot, start(slot, first + across(0)), staging.positions[lane % kSteps]);
    SF_UNROLL
    for (int i = 0; i < Count; ++i) body(i, moved(own, i / 4 * 8 + i % 4, series[slot].column));
  }
  SF_DEVICE int across(int i) const { return lane / kSteps * 4 + i / 4 * 8 + i % 4; }

  // Asks for the next chunk, so that its loads find it in the L2 cache. The warp's addresses lie on
  // a diagonal, which meets every step and every column.
  SF_DEVICE void prefetch(Slot slot, char* start) const { prefetch_line(at(slot, start, ahead)); }

  SF_DEVICE void add(Slot slot, char* start, const Steps& values) const {
    down<kSteps>(slot, start, 0, [&](int t, char* to) { add_atomically(to, values[t]); });
  }

  SF_DEVICE void write(Slot slot, int first, const Steps& values) const {
    if (!is_map(F) && series[slot].timewise && first + kLanes <= series[slot].columns) {
      __syncwarp();
      store_row(tile[lane], values);
      __syncwarp();
      if (lane % kSteps < live)
        with_type(series[slot].type, [&](auto typed) {
          along<kSteps>(slot, first, [&](int i, char* to) {
            store<decltype(typed)>(to, tile[across(i)][lane % kSteps]);
          });
        });
    } else if (first + lane < series[slot].columns) {
      Steps kept;
      SF_EACH_STEP(t) kept[t] = values[t];
      if (live < kSteps) {  // the repeats of the last position get its value again
        rarely();
        SF_EACH_STEP(t) kept[t] = t == 0 || t < live ? kept[t] : kept[t > 0 ? t - 1 : 0];
      }
      with_type(series[slot].type, [&](auto typed) {
        down<kSteps>(slot, start(slot, first + lane), 0,
                     [&](int t, char* to) { store<decltype(typed)>(to, kept[t]); });
      });
    }
  }

  template <class T>
  SF_DEVICE static void store(char* address, float value) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(address));
#endif
    *reinterpret_cast<T*>(address) = T(value);
  }
};

// Width columns of a chunk on their way. Nothing waits for the loads until they are put or taken,
// so those of several tensors are in flight together.
template <int Width, Form F>
class Reading {
  static constexpr int kEach = Width * kSteps / kLanes;
  const Chunk<F>& chunk;
  const Slot slot;
  unsigned bits[kEach];
  bool timewise;

  SF_DEVICE const Series& series() const { return chunk.series[slot]; }
  SF_DEVICE DType type() const { return is_map(F) && Width < kLanes ? DType::f32 : series().type; }
  SF_DEVICE int first_step() const { return chunk.lane / Width * kEach; }

  template <class Bits>
  SF_DEVICE void load(int first, char* own) {
    const auto one = [&](int i, char* from) { bits[i] = __ldg(reinterpret_cast<Bits*>(from)); };
    if constexpr (kEach == 1) one(0, chunk.at(slot, own, chunk.staging.positions[first_step()]));
    else if (timewise) chunk.template along<kEach>(slot, first, one);
    else chunk.template down<kEach>(slot, own, first_step(), one);
  }

  SF_DEVICE void convert(float (&values)[kEach]) {
    if (type() != DType::f32) {
      rarely();
      if (type() == DType::bf16) {
        SF_UNROLL
        for (int i = 0; i < kEach; ++i) bits[i] <<= 16;
      } else {
        rarely();
        SF_UNROLL
        for (int i = 0; i < kEach; ++i)
          bits[i] = __float_as_uint(__half2float(__half_raw{std::uint16_t(bits[i])}));
      }
    }
    SF_UNROLL
    for (int i = 0; i < kEach; ++i) values[i] = __uint_as_float(bits[i]);
  }

  SF_DEVICE void scatter(const float (&values)[kEach], int first_row) const {
    SF_UNROLL
    for (int i = 0; i < kEach; ++i)
      chunk.tile[first_row + chunk.across(i)][chunk.lane % kSteps] = values[i];
  }

 public:
  SF_DEVICE Reading(const Chunk<F>& chunk, Slot slot, int first) : chunk(chunk), slot(slot) {
    start(first);
  }

  SF_DEVICE void start(int first) {
    char* const own = chunk.start(slot, min(first + chunk.lane % Width, series().columns - 1));
    timewise = !is_map(F) && series().timewise && first + Width <= series().columns;
    if (type() == DType::f32) load<unsigned>(first, own);
    else load<unsigned short>(first, own);
    chunk.prefetch(slot, own);
  }

  // A column becomes a row of the tile. The caller has the barriers.
  SF_DEVICE void put(int first_row) {
    float values[kEach];
    convert(values);
    float* const row = chunk.tile[first_row + chunk.lane % Width] + first_step();
    if constexpr (kEach == 1) *row = values[0];
    else if (timewise) scatter(values, first_row);
    else store_row(row, values);
  }

  SF_DEVICE void take(Steps& values) {
    if constexpr (is_map(F)) return convert(values);
    __syncwarp();
    put(0);
    __syncwarp();
    load_row(values, chunk.tile[chunk.lane]);
  }
};

}  // namespace scanfuse
