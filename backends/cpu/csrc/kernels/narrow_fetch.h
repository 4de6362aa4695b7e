// How the narrow kernel fetches rows ahead of its arithmetic.
#pragma once

#include "narrow_tile.h"

namespace hal {
namespace {

// A whole tile of such keys and values fits well in L1.
constexpr i64 kShortRowBytes = 160;

// The columns that prefetching runs ahead by. On Zen 5, about 128 cache lines is best: further ahead, loads stall on
// lines that were asked for but have not come.
constexpr int lead_columns(i64 row_bytes) {
  return row_bytes <= kShortRowBytes ? kNarrowTile : row_bytes <= 320 ? 32 : 16;
}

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

// Zen 4 streams much faster into L2 than into L1, from a whole tile ahead. Loading from L2 costs more than that gains
// once a cache line feeds more than four multiply-adds.
HAL_INLINE bool streams_through_l2([[maybe_unused]] i64 multiply_adds_per_line) {
#if HAL_LANES == 16
  return __builtin_cpu_is("amdfam19h") && multiply_adds_per_line <= 4;
#else
  return false;
#endif
}

// The rows to fetch while one pass is computed, by column.
struct FetchList {
  const char* rows[kNarrowTile];
  int count = 0;

  HAL_INLINE void add(const char* base, const i64* __restrict offsets, int first, int end) {
    const char** __restrict to = rows + count;
    for (i64 column = first; column < end; column += kStreams, to += kStreams) {
      for (int stream = 0; stream < kStreams; ++stream) to[stream] = base + offsets[column + stream];
    }
    count += std::max(end - first, 0);
  }
};

// Prefetches a list's rows, each stream in address order, evenly over a known number of ticks.
// The arithmetic ticks it from its inner loops, so memory is busy all the time.
class StreamFetcher {
 public:
  StreamFetcher(const FetchList& list, i64 row_bytes, i64 ticks, Locality locality)
      : rows(list.rows),
        row_bytes(row_bytes),
        lines(list.count / kStreams * cdiv(row_bytes, 64)),
        ticks(ticks),
        credit(-ticks),
        locality(locality) {}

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
