// How the narrow kernel fetches rows ahead of its arithmetic.
#pragma once

#include "narrow_tile.h"

namespace hal {
namespace {

// The columns that prefetching runs ahead by. On Zen 5, about 128 cache lines is best: further ahead, loads stall on
// lines that were asked for but have not come.
constexpr int lead_columns(i64 row_bytes) { return row_bytes <= 160 ? kNarrowTile : row_bytes <= 320 ? 32 : 16; }

// Where lines are fetched to. The values are __builtin_prefetch's.
enum Locality { kL1Only = 0, kL2 = 2, kL1 = 3 };

// Intel's cores keep few misses in flight from L1, and more from L2. AMD's are faster when fetching into L1, and rows
// that are used at once can then stay out of L2, which keeps the caller's code and data there.
HAL_INLINE Locality locality_for(bool used_at_once) {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return kL2;
#endif
  return used_at_once ? kL1Only : kL1;
}

// The rows to fetch while one pass is computed, by column.
struct FetchList {
  const char* rows[kNarrowTile];
  int count = 0;

  HAL_INLINE void add(const char* base, const i64* __restrict offsets, int first, int end) {
    const char** __restrict to = rows + count;
    for (int column = first; column < end; ++column) *to++ = base + offsets[column];
    count += std::max(end - first, 0);
  }
};

// Prefetches a list's rows, each stream in address order, evenly over a known number of ticks.
// The arithmetic ticks it from its inner loops, so memory is busy all the time.
class StreamFetcher {
 public:
  StreamFetcher(const FetchList& list, i64 row_bytes, i64 ticks, bool used_at_once)
      : rows(list.rows),
        row_bytes(row_bytes),
        lines(list.count / kStreams * cdiv(row_bytes, 64)),
        ticks(ticks),
        credit(-ticks),
        locality(locality_for(used_at_once)) {}

  HAL_INLINE void tick() {
    for (credit += lines; credit >= 0; credit -= ticks) {
      locality == kL1Only ? fetch_lines<kL1Only>() : locality == kL2 ? fetch_lines<kL2>() : fetch_lines<kL1>();
      if (__builtin_expect((byte += 64) >= row_bytes, 0)) byte = 0, rows += kStreams;
    }
  }

 private:
  const char* const* rows;
  i64 row_bytes, lines, ticks, credit, byte = 0;
  Locality locality;

  template <Locality Where>
  HAL_INLINE void fetch_lines() const {
    HAL_UNROLL
    for (int i = 0; i < kStreams; ++i) __builtin_prefetch(rows[i] + byte, 0, Where);
  }
};

}  // namespace
}  // namespace hal
