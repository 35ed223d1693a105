// Threads and tiles.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace scanfuse {

i64 thread_count();

// The fewest items, of about `cost` multiply-adds each, that are worth waking a thread for.
inline i64 grain_for(i64 cost) { return ceil_div(200'000, std::max<i64>(cost, 1)); }

// Cuts items into runs [begin, end) of at least `grain`, one for each of torch's threads. Cores
// differ in speed, so the last quarter of a large job goes in ever shorter runs to whichever are
// free. The cuts are the same each time, and so is a sum that has a part for each run.
class Slots {
 public:
  // A run with sums to clear and add up is worth more grains.
  Slots(i64 items, i64 grain, i64 grains_per_run = 8);

  // Subnormal numbers, which slow a CPU down, are flushed to zero meanwhile.
  void share_out(const std::function<void(i64 slot, i64 begin, i64 end)>& body) const;

  const i64 items, threads, count;

 private:
  i64 start_of(i64 slot) const;
};

void parallel_for(i64 items, i64 grain, const std::function<void(i64 begin, i64 end)>& body);

// A row-major float32 matrix that someone else owns.
struct Tile {
  float* data = nullptr;
  i64 pitch = 0;

  float* operator[](i64 row) const { return data + row * pitch; }
  Tile from(i64 row, i64 column = 0) const { return {data + row * pitch + column, pitch}; }
};

// A single row that stands for every row, such as a bias.
inline Tile repeated(const float* row) { return {const_cast<float*>(row), 0}; }

// An uninitialised tile that owns its memory. Rows are padded to whole vectors.
class Scratch : public Tile {
 public:
  Scratch() = default;
  Scratch(i64 rows, i64 columns)
      : size_(rows * padded(columns)), memory_(take_memory(size_ * sizeof(float))) {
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
  i64 size_ = 0;
  Memory memory_;
};

// Calls body(row, column) for each vector of a rows × columns tile.
template <class Body>
SF_INLINE void for_vectors(i64 rows, i64 columns, Body body) {
  for (i64 row = 0; row < rows; ++row)
    for (i64 column = 0; column < columns; column += kLanes) body(row, column);
}

inline void copy_tile(Tile out, Tile tile, i64 rows, i64 columns) {
  for_vectors(rows, columns, [=](i64 p, i64 c) { store(out[p] + c, load(tile[p] + c)); });
}

// Adds the sum of a tile's rows, times a factor, to `total`.
inline void add_rows(float* total, Tile tile, i64 rows, i64 columns, float factor = 1.f) {
  for (i64 c = 0; c < columns; c += kLanes) {
    Vec even{}, odd = rows % 2 ? load(tile[rows - 1] + c) : Vec{};
    for (i64 p = 1; p < rows; p += 2) even += load(tile[p - 1] + c), odd += load(tile[p] + c);
    add_to(total + c, (even + odd) * factor);
  }
}

// Leaves their sum in the first row. It adds in pairs, which rounds little.
inline void add_up_rows(Tile tile, i64 rows, i64 columns) {
  for (i64 step = 1; step < rows; step *= 2)
    for (i64 row = 0; row + step < rows; row += 2 * step)
      for (i64 c = 0; c < columns; c += kLanes) add_to(tile[row] + c, load(tile[row + step] + c));
}

}  // namespace scanfuse
