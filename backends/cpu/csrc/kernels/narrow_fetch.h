// How the narrow kernel fetches rows ahead of its arithmetic.
#pragma once

#include "narrow_tile.h"

namespace hal {
namespace {

constexpr i64 kLineBytes = 64;

// Where rows go when they come from memory.
enum class Fetch {
  past_l2,     // into L1 alone, which keeps the caller's code and data in L2
  into_l1,     // into L1, and into L2 on the way
  into_l2,     // into L2, from where the products load them
  through_l2,  // into L2 and later into L1, because a load from L2 would wait behind the misses to memory
};

// What a processor does best.
enum class Streaming {
  into_l1,        // Zen 5 keeps many misses in flight from L1
  either_way,     // Zen 4 streams much faster into L2, but loading from there slows its arithmetic
  never_past_l2,  // Intel's Skylake streams well into L1, but at half the speed if it skips L2
};

inline Streaming best_streaming() {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return Streaming::never_past_l2;
  if (__builtin_cpu_is("amdfam19h")) return Streaming::either_way;  // Zen 3 shares this family
#endif
  return Streaming::into_l1;
}

// The chunks of memory to fetch during one pass, with each stream's in address order. Listing them first leaves the
// products' inner loops very little to do.
struct FetchList {
  static constexpr i64 kChunkBytes = 128, kWidestPass = 2 * kMaxDim * sizeof(float);
  i64 count = 0;
  alignas(64) std::uintptr_t chunks[kNarrowTile * kWidestPass / kChunkBytes];

  // Adds so many bytes from base + offsets[column] on, for some columns. Their number is a multiple of kStreams.
  HAL_INLINE void add(const char* base, const i64* offsets, Span columns, i64 bytes) {
    using Addresses = std::uintptr_t __attribute__((vector_size(kStreams * sizeof(i64)), aligned(8)));
    const i64 row_chunks = cdiv(std::min(bytes, kWidestPass), kChunkBytes);
    for (i64 chunk = 0; chunk < row_chunks; ++chunk) {
      const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(base) + chunk * kChunkBytes;
      Addresses* to = reinterpret_cast<Addresses*>(chunks + count) + chunk;
      for (i64 column = columns.begin; column < columns.end; column += kStreams, to += row_chunks) {
        *to = start + *reinterpret_cast<const Addresses*>(offsets + column);
      }
    }
    count += columns.size() * row_chunks;
  }
};

struct FetchLists {
  FetchList ahead;
  FetchList nearer;  // with `through_l2`, as many chunks again, which go on into L1
};

// Prefetches the lists' chunks evenly over a known amount of work.
class Fetcher {
 public:
  HAL_INLINE Fetcher(Fetch how, const FetchLists& lists, i64 all_work)
      : how(how), next(lists.ahead.chunks), pieces(lists.ahead.count / kPieceChunks), all_work(all_work) {}

  // An inner loop ticks it, so that memory is busy all the time. All ticks' work must be within the fetcher's.
  class Pace {
   public:
    HAL_INLINE Pace(Fetcher& fetcher, i64 work_a_tick)
        : fetcher(fetcher), next(fetcher.next), credit(fetcher.credit), gain(work_a_tick * fetcher.pieces) {}
    HAL_INLINE ~Pace() { fetcher.next = next, fetcher.credit = credit; }

    HAL_INLINE void tick() {
      for (credit += gain; credit >= 0; credit -= fetcher.all_work, next += kPieceChunks) {
        const Fetch how = fetcher.how;
        if (how < Fetch::into_l2) {
          how == Fetch::past_l2 ? fetch_in_lockstep<0>(next) : fetch_in_lockstep<3>(next);
        } else {
          if (how == Fetch::through_l2) fetch_piece<3>(next + kToNearer);
          fetch_piece<2>(next);
        }
      }
    }

   private:
    Fetcher& fetcher;
    const std::uintptr_t* next;
    i64 credit;
    const i64 gain;
  };

 private:
  static constexpr int kPieceChunks = 2;
  // From a place in the list `ahead` to the same place in `nearer`.
  static constexpr i64 kToNearer = offsetof(FetchLists, nearer) / sizeof(std::uintptr_t);
  const Fetch how;
  const std::uintptr_t* next;
  const i64 pieces, all_work;
  i64 credit = -1;  // so that all the work fetches exactly `pieces`

  template <int Locality>
  static HAL_INLINE void fetch_piece(const std::uintptr_t* chunks) {
    HAL_UNROLL
    for (int i = 0; i < kPieceChunks; ++i) {
      const char* const chunk = reinterpret_cast<const char*>(chunks[i]);
      __builtin_prefetch(chunk, 0, Locality), __builtin_prefetch(chunk + kLineBytes, 0, Locality);
    }
  }

  // Fetches as much as a piece, but one line of every stream, which Zen 5 brings into L1 about 8% faster. An aligned
  // group in the list has a chunk of each stream. Its first piece stands for their first lines, and its second for the
  // rest.
  template <int Locality>
  static HAL_INLINE void fetch_in_lockstep(const std::uintptr_t* piece) {
    static_assert(kStreams == 2 * kPieceChunks && FetchList::kChunkBytes == 2 * kLineBytes);
    constexpr std::uintptr_t kGroupBytes = kStreams * sizeof *piece;
    const std::uintptr_t place = reinterpret_cast<std::uintptr_t>(piece);
    const std::uintptr_t* const group = reinterpret_cast<const std::uintptr_t*>(place & -kGroupBytes);
    const bool is_second_piece = place & (kGroupBytes / 2);
    HAL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(reinterpret_cast<const char*>(group[stream] + is_second_piece * kLineBytes), 0, Locality);
    }
  }
};

}  // namespace
}  // namespace hal
