#include "cpu/core/threads.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <stdexcept>

#include "cpu/kernels.h"

namespace scanfuse {
namespace {

int (*torch_parallel_for)(i64, i64, i64, void (*)(i64, i64, void*), void*);
int (*torch_get_num_threads)(std::uint32_t*);

class FlushSubnormals {
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;  // flush-to-zero and denormals-are-zero
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t mode() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif
  const std::uint64_t before_ = mode();

 public:
  FlushSubnormals() { set_mode(before_ | kFlush); }
  ~FlushSubnormals() { set_mode(before_); }
};

// Where each round of a large job's runs starts, in 32nds of it.
constexpr i64 kRounds = 5, kWhole = 32, kRoundStarts[] = {0, 24, 28, 30, 31, kWhole, kWhole};

void on_threads(i64 count, const std::function<void(i64 thread)>& body) {
  struct Job {
    const std::function<void(i64)>& body;
    std::once_flag failed;
    std::exception_ptr failure;  // torch would reduce it to a status code
  } job{body, {}, {}};
  const auto run = [](i64 begin, i64 end, void* context) {
    Job& job = *static_cast<Job*>(context);
    const FlushSubnormals flush;
    try {
      for (i64 thread = begin; thread < end; ++thread) job.body(thread);
    } catch (...) {
      std::call_once(job.failed, [&] { job.failure = std::current_exception(); });
    }
  };
  if (torch_parallel_for(0, count, 1, run, &job) != 0)
    throw std::runtime_error("torch's thread pool failed");
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace

void use_torch_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

i64 thread_count() {
  std::uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

Slots::Slots(i64 items, i64 grain, i64 grains_per_run)
    : items(items),
      threads(std::clamp<i64>(items / grain, 1, thread_count())),
      count(threads > 1 && items >= kWhole * threads * grain * grains_per_run ? kRounds * threads
                                                                              : threads) {}

i64 Slots::start_of(i64 slot) const {
  if (count == threads) return items * slot / count;
  const i64* const round = kRoundStarts + slot / threads;
  return items * (round[0] * threads + slot % threads * (round[1] - round[0])) / (kWhole * threads);
}

void Slots::share_out(const std::function<void(i64, i64, i64)>& body) const {
  std::atomic<i64> next = threads;
  on_threads(threads, [&](i64 slot) {
    for (; slot < count; slot = next++) body(slot, start_of(slot), start_of(slot + 1));
  });
}

void parallel_for(i64 items, i64 grain, const std::function<void(i64, i64)>& body) {
  if (items > 0)
    Slots(items, grain, 1).share_out([&](i64, i64 begin, i64 end) { body(begin, end); });
}

}  // namespace scanfuse
