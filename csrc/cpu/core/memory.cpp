#include "cpu/core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <new>
#include <thread>

#include "cpu/kernels.h"

namespace scanfuse {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr std::size_t kMostIdle = 32 << 20;

bool is_kept(std::size_t bytes) { return bytes >= 64 << 10 && bytes <= kMostIdle / 4; }

// No thread waits for the lock, which a forked child may find held for good.
struct Idle {
  std::mutex mutex;
  std::deque<std::pair<float*, GiveBack>> blocks;  // the newest first
  std::size_t bytes = 0;

  void shrink_to(std::size_t most) {
    for (; bytes > most; blocks.pop_back()) {
      bytes -= blocks.back().second.bytes;
      operator delete(blocks.back().first, kAlignment);
    }
  }
};
Idle& idle = *new Idle;  // never freed, as other threads may outlive this module's statics

}  // namespace

// A thread gets back its own blocks, which may still be in its cache.
Memory take_memory(std::size_t bytes) {
  const GiveBack owner{bytes, std::hash<std::thread::id>()(std::this_thread::get_id())};
  if (std::unique_lock lock(idle.mutex, std::defer_lock); is_kept(bytes) && lock.try_lock()) {
    const auto found = std::find_if(idle.blocks.begin(), idle.blocks.end(), [&](const auto& block) {
      return block.second.bytes == bytes && block.second.taker == owner.taker;
    });
    if (found != idle.blocks.end()) {
      float* const block = found->first;
      idle.blocks.erase(found), idle.bytes -= bytes;
      return {block, owner};
    }
  }
  return {static_cast<float*>(operator new(bytes, kAlignment)), owner};
}

void GiveBack::operator()(float* block) const {
  std::unique_lock lock(idle.mutex, std::defer_lock);
  if (!is_kept(bytes) || !lock.try_lock()) return operator delete(block, kAlignment);
  idle.blocks.emplace_front(block, *this);
  idle.bytes += bytes;
  idle.shrink_to(kMostIdle);
}

void free_idle_memory() {
  if (const std::unique_lock lock(idle.mutex, std::try_to_lock); lock) idle.shrink_to(0);
}

void advise_huge_pages([[maybe_unused]] const View& output) {
#ifdef MADV_HUGEPAGE
  constexpr i64 kHugePage = 2 << 20;
  i64 last = 0;
  for (int axis = 0; axis < output.rank; ++axis)
    last += (output.shape[axis] - 1) * output.stride[axis];
  const i64 address = reinterpret_cast<i64>(output.data);
  const i64 begin = round_up(address, kHugePage);
  const i64 end = (address + (last + 1) * size_of(output.type)) / kHugePage * kHugePage;
  if (end - begin >= 2 * kHugePage)
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace scanfuse
