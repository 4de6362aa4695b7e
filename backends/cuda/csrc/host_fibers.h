// A thread block on the host: one fiber for each CUDA thread.
//
// A warp runs alone until it ends or meets __syncthreads, and its lanes take turns between their exchanges. This order
// exposes a missing barrier. Threads that wait at different places are reported.
#pragma once

#include <stdlib.h>
#include <ucontext.h>

namespace host {

constexpr int kMaxThreads = 1024, kStackBytes = 128 << 10;

// Where a thread waits. Positive numbers are the source lines of exchanges within a warp.
constexpr int kEnded = 0, kAtBlockBarrier = -1;

struct Index {
  unsigned x;
};

struct Fiber {
  ucontext_t context;
  int waits_at, exchanges;
};

static Index thread, block;
static Fiber fibers[kMaxThreads];
static ucontext_t scheduler;
static const char* fault;
static void (*body)();

// Yields to the warp's next lane, or to the scheduler after the last.
static void wait_at(int place) {
  Fiber& own = fibers[thread.x];
  own.waits_at = place;
  const bool last = thread.x % 32 == 31;
  if (!last) ++thread.x;
  swapcontext(&own.context, last ? &scheduler : &fibers[thread.x].context);
}

static void fiber_main() {
  body();
  for (;;) wait_at(kEnded);
}

// Returns where the warp stopped: kEnded or kAtBlockBarrier.
static int run_warp(int first) {
  do {
    thread.x = first;
    swapcontext(&scheduler, &fibers[first].context);
    for (int lane = 1; lane < 32; ++lane) {
      if (fibers[first + lane].waits_at != fibers[first].waits_at) fault = "the lanes of a warp diverge at a barrier";
    }
  } while (!fault && fibers[first].waits_at > 0);
  return fibers[first].waits_at;
}

static void run_block(int threads, char* stacks) {
  for (int i = 0; i < threads; ++i) {
    ucontext_t& context = fibers[i].context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + static_cast<size_t>(i) * kStackBytes;
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, fiber_main, 0);
    fibers[i].exchanges = 0;
  }
  for (int place = kAtBlockBarrier; !fault && place != kEnded;) {
    place = run_warp(0);
    for (int first = 32; !fault && first < threads; first += 32) {
      if (run_warp(first) != place && !fault) fault = "only some warps reach __syncthreads";
    }
  }
}

// Every lane gives a value, and gets the whole warp's.
template <class T>
static const T* exchange(const T& own, int line) {
  static T given[2][32];  // a fast lane may give its next before a slow one has read the last
  T* values = given[fibers[thread.x].exchanges++ % 2];
  values[thread.x % 32] = own;
  wait_at(line);
  return values;
}

}  // namespace host
