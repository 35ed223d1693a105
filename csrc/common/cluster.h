// What the CPU's and the GPU's cluster kernels agree on.
#pragma once

#include "common/view.h"

namespace scanfuse {

constexpr float kNormFloor = 1e-12f;

// One of the fold × fold regions of a map, numbered by rows.
struct Region {
  i64 top, left, height, width;

  SF_INLINE Region(i64 index, i64 fold, i64 map_height, i64 map_width)
      : top(index / fold * map_height / fold),
        left(index % fold * map_width / fold),
        height((index / fold + 1) * map_height / fold - top),
        width((index % fold + 1) * map_width / fold - left) {}

  SF_INLINE i64 pixels() const { return height * width; }
};

}  // namespace scanfuse
