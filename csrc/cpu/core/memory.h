// Memory for scratch, and advice on large outputs.
#pragma once

#include <memory>

#include "common/view.h"

namespace scanfuse {

struct GiveBack {
  std::size_t bytes = 0, taker = 0;

  void operator()(float* block) const;
};
using Memory = std::unique_ptr<float, GiveBack>;

// Aligned to a cache line. Up to 32 MiB of blocks wait for the next call, as the system allocator
// would hand them back, and faulting them in again can take longer than a small call's arithmetic.
Memory take_memory(std::size_t bytes);

// Asks the system to back a large, still untouched output with huge pages. Faulting it in 4 kB
// at a time would take longer than most kernels do.
void advise_huge_pages(const View& output);

}  // namespace scanfuse
