// Threads and scratch memory.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"

namespace scanfuse {

// Takes the addresses of torch_parallel_for and torch_get_num_threads, two of torch's stable C
// functions.
void use_torch_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads);

i64 thread_count();

// Gives each of torch's threads one run [begin, end) of `count` items, and at least `grain` of
// them. Subnormal numbers, which slow a CPU down, are flushed to zero meanwhile.
void parallel_for(i64 count, i64 grain, const std::function<void(i64 begin, i64 end)>& body);

// The fewest items, of about `cost` multiply-adds each, that are worth waking a thread for.
inline i64 grain_for(i64 cost) { return ceil_div(200'000, std::max<i64>(cost, 1)); }

// For sums over items that come out the same each time: deals the items out to `slots` runs,
// which keep a partial sum each.
struct Slots {
  i64 items, slots;

  Slots(i64 items, i64 grain)
      : items(items), slots(std::clamp<i64>(items / grain, 1, thread_count())) {}

  void run(const std::function<void(i64 slot, i64 begin, i64 end)>& body) const {
    parallel_for(slots, 1, [&](i64 first, i64 last) {
      for (i64 slot = first; slot < last; ++slot)
        body(slot, items * slot / slots, items * (slot + 1) / slots);
    });
  }
};

// Asks the system to back a large, still untouched output with huge pages. Faulting it in 4 kB
// at a time would take longer than most kernels do.
void advise_huge_pages(const View& output);

// A row-major float32 matrix that someone else owns.
struct Tile {
  float* data = nullptr;
  i64 pitch = 0;

  float* operator[](i64 row) const { return data + row * pitch; }
  Tile from(i64 row, i64 column = 0) const { return {data + row * pitch + column, pitch}; }
};

// An uninitialised tile that owns its memory. Rows are padded to whole vectors.
class Scratch : public Tile {
 public:
  Scratch() = default;
  Scratch(i64 rows, i64 columns)
      : size_(rows * padded(columns)),
        memory_(static_cast<float*>(operator new(size_ * sizeof(float), kAlignment))) {
    data = memory_.get();
    pitch = padded(columns);
  }

  static Scratch zeros(i64 rows, i64 columns) {
    Scratch scratch(rows, columns);
    scratch.clear();
    return scratch;
  }

  void clear() { std::fill_n(data, size_, 0.f); }

  Scratch& operator+=(const Scratch& other) {
    for (i64 i = 0; i < size_; i += kLanes) add_to(data + i, load(other.data + i));
    return *this;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* p) const { operator delete(p, kAlignment); }
  };
  i64 size_ = 0;
  std::unique_ptr<float, Free> memory_;
};

// A sum over very many pixels. Terms go to the tile itself, which is folded into the total now
// and then, so that rounding errors stay small.
class LongSum : public Scratch {
 public:
  LongSum() = default;
  LongSum(i64 rows, i64 columns) : Scratch(zeros(rows, columns)), total_(zeros(rows, columns)) {}

  void count(i64 terms) {
    if ((terms_ += terms) >= 2048) total();
  }

  Scratch& total() {
    total_ += *this;
    clear();
    terms_ = 0;
    return total_;
  }

 private:
  Scratch total_;
  i64 terms_ = 0;
};

// Adds up the threads' sums, in order.
inline Tile combine(std::vector<LongSum>& sums) {
  Scratch& total = sums[0].total();
  for (std::size_t i = 1; i < sums.size(); ++i) total += sums[i].total();
  return total;
}

// Calls body(row, column) for each vector of a rows × columns tile.
template <class Body>
SF_INLINE void for_vectors(i64 rows, i64 columns, Body body) {
  for (i64 row = 0; row < rows; ++row)
    for (i64 column = 0; column < columns; column += kLanes) body(row, column);
}

}  // namespace scanfuse
