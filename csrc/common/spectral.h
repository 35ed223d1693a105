// What the CPU's and the GPU's spectral mix agree on.
#pragma once

#include "view.h"

namespace scanfuse {

// Whether a column of a half spectrum is its own mirror image. The others stand for two.
SF_INLINE bool is_own_mirror(i64 column, i64 width) { return column == 0 || 2 * column == width; }

SF_INLINE i64 mirror_row(i64 row, i64 height) { return row == 0 ? 0 : height - row; }

// One part of (X[h] + conj(X[−h])) / 2.
template <class V>
SF_INLINE V hermitian_part(V value, V mirrored, bool imaginary) {
  return (imaginary ? value - mirrored : value + mirrored) * 0.5f;
}

}  // namespace scanfuse
