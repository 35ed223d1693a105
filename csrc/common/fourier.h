// What the CPU's and the GPU's spectral mix agree on.
#pragma once

#include "common/view.h"

namespace scanfuse {

// Whether a column of a half spectrum is its own mirror image. The others stand for two.
SF_INLINE bool is_own_mirror(i64 column, i64 width) { return column == 0 || 2 * column == width; }

}  // namespace scanfuse
