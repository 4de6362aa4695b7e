// Builds the kernel KERNEL of the file SOURCE as a host library.

#include "host_shim.h"

#include SOURCE

static Args launched;

// Returns what would have gone wrong on a GPU, or null.
extern "C" const char* hal_emulate(int blocks, int threads, const char* args, int args_bytes) {
  if (args_bytes != sizeof(Args)) return "the arguments are not the size of the kernel's struct";
  if (blocks < 1 || threads != kThreads) return "the grid is empty, or the block is not the kernel's";
  static char stacks[kThreads * host::kStackBytes];
  memcpy(&launched, args, sizeof(Args));
  host::fault = nullptr;
  host::body = [] { KERNEL(launched); };
  // Backwards, to expose a kernel that leans on the order of its blocks.
  while (!host::fault && blocks > 0) {
    host::block.x = --blocks;
    host::run_block(threads, stacks);
  }
  return host::fault;
}
