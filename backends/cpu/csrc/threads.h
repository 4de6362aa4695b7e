// Runs work on torch's threads.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "types.h"

// What g++ makes of `#pragma omp parallel`. GNU's, LLVM's and Intel's runtimes all have these, and the module links to
// none: _openmp.py supplies torch's. Given the pragma, clang would bring a second runtime, or emit serial code.
extern "C" {
void GOMP_parallel(void (*run)(void*), void* argument, unsigned threads, unsigned flags) noexcept;
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;
}

namespace hal {

// Memory that the calling thread keeps between calls, since fresh pages would fault on every layer.
inline float* workspace(i64 floats) {
  constexpr i64 kLineFloats = 16;
  thread_local std::vector<float> memory;
  if (i64(memory.size()) < floats + kLineFloats) {
    memory = std::vector<float>();
    memory.resize(floats + kLineFloats);
  }
  return reinterpret_cast<float*>(round_up(reinterpret_cast<std::intptr_t>(memory.data()), kLineFloats * 4));
}

// Gives every thread one floating-point mode, so that no bit depends on which thread ran a task.
class FloatMode {
 public:
#ifdef __x86_64__
  explicit FloatMode(bool flush_tiny) : saved_(_mm_getcsr()) {
    _mm_setcsr(_MM_MASK_MASK | (flush_tiny ? _MM_FLUSH_ZERO_ON : 0));
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  explicit FloatMode(bool) { asm volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved_) : : "memory"); }
  ~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }

 private:
  unsigned long saved_;
#else
  explicit FloatMode(bool) {}
#endif
};

// Calls body(thread, team) on up to `useful` of torch's `threads`. The body must not throw.
template <class Body>
void on_threads(int threads, int useful, bool flush_tiny, const Body& body) {
  if (useful <= 1) {
    const FloatMode mode(flush_tiny);
    return body(0, 1);
  }
  auto work = [&]() noexcept {
    const int thread = omp_get_thread_num(), team = omp_get_num_threads();
    if (thread >= useful) return;
    const FloatMode mode(flush_tiny);
    body(thread, team < useful ? team : useful);
  };
  // A smaller team than torch's would make the runtime end the spare threads, and start them again for torch.
  GOMP_parallel([](void* each) { (*static_cast<decltype(work)*>(each))(); }, &work, threads, 0);
}

}  // namespace hal
