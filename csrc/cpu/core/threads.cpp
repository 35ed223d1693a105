#include "cpu/core/threads.h"

#include <exception>
#include <mutex>
#include <stdexcept>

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

void parallel_for(i64 count, i64 grain, const std::function<void(i64, i64)>& body) {
  struct Job {
    const std::function<void(i64, i64)>& body;
    std::once_flag failed;
    std::exception_ptr failure;  // torch would reduce it to a status code
  } job{body, {}, {}};
  const auto run = [](i64 begin, i64 end, void* context) {
    Job& job = *static_cast<Job*>(context);
    const FlushSubnormals flush;
    try {
      job.body(begin, end);
    } catch (...) {
      std::call_once(job.failed, [&] { job.failure = std::current_exception(); });
    }
  };
  if (torch_parallel_for(0, count, grain, run, &job) != 0)
    throw std::runtime_error("torch's thread pool failed");
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace scanfuse
