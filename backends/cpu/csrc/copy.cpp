// Writes and reads rows by slot.
#include "operations.h"
#include "threads.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace hal {
namespace {

constexpr i64 kElementsPerThread = 1 << 16;
constexpr i64 kStreamedBytes = 4 << 20;
// Tokens are taken in runs, and a run head by head, so that memory is walked in long stretches in either layout.
constexpr int kRun = 16;

i64 elements_of(const Cache& cache, i64 slots) {
  return slots * (cache.per_head ? 1 : cache.heads) * (cache.key.dim + cache.value.dim);
}

int useful_threads(const Cache& cache, i64 slots, int threads) {
  return int(std::clamp<i64>(elements_of(cache, slots) / kElementsPerThread, 1, threads));
}

// Stores that bypass the processor's caches need not read their lines first. They pay once a copy outgrows those
// caches.
bool should_stream(const Cache& cache, i64 slots) {
  return cache.is_verbatim() && elements_of(cache, slots) * bits_of(cache.key.format) / 8 >= kStreamedBytes;
}

// Copies a row with such stores, if it is whole cache lines.
bool stream_row([[maybe_unused]] const char* from, [[maybe_unused]] char* to, [[maybe_unused]] int bytes) {
#ifdef __x86_64__
  if ((reinterpret_cast<std::uintptr_t>(to) | bytes) % 64) return false;
  for (int byte = 0; byte < bytes; byte += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + byte),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + byte)));
  }
  return true;
#else
  return false;
#endif
}

void copy_verbatim(const char* from, char* to, int bytes, bool streamed) {
  if (!streamed || !stream_row(from, to, bytes)) std::memcpy(to, from, bytes);
}

// One row of the cache, null for slot -1, and the row of the caller's tensor that goes with it.
struct RowPair {
  char *cached, *given;
  float* scale;
  const Side* side;
};

// What is worth prefetching. A row that is written with streaming stores is not.
struct Prefetched {
  bool cached;
  int given_bits;  // of each element
};

// Calls copy(pair) for each pair in order, some pairs late, and prefetches their rows in the meantime.
template <class Copy>
class Pipeline {
 public:
  Pipeline(Prefetched ahead, const Copy& copy) : ahead(ahead), copy(copy) {}
  ~Pipeline() {
    for (i64 index = std::max<i64>(count - kDepth, 0); index < count; ++index) copy(waiting[index % kDepth]);
#ifdef __x86_64__
    _mm_sfence();  // streamed stores are not ordered with others
#endif
  }

  void push(const RowPair& pair) {
    if (pair.cached && ahead.cached) prefetch(pair.cached, pair.side->row_bytes);
    prefetch(pair.given, pair.side->dim * ahead.given_bits / 8);
    RowPair& oldest = waiting[count % kDepth];
    if (count++ >= kDepth) copy(oldest);
    oldest = pair;
  }

 private:
  static constexpr int kDepth = 16;
  const Prefetched ahead;
  const Copy& copy;
  RowPair waiting[kDepth];
  i64 count = 0;

  static void prefetch(const char* row, int bytes) {
    for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte);
  }
};

// Copies the rows of those slots from `begin` to `end` that are wanted. One slot's rows keep their order.
template <class Wanted, class Copy>
void copy_rows(const Cache& cache, const std::vector<i64>& slots, i64 begin, i64 end, Prefetched ahead, Rows key,
               Rows value, const Wanted& wanted, const Copy& copy) {
  struct Place {
    i64 token, head, block, offset;
  };
  Pipeline pipeline(ahead, copy);
  for (i64 index = begin; index < end;) {
    Place run[kRun];
    int count = 0;
    for (; index < end && count < kRun; ++index) {
      const i64 slot = slots[index];
      if (!wanted(slot)) continue;
      run[count++] = {cache.per_head ? index / cache.heads : index, cache.per_head ? index % cache.heads : 0,
                      slot < 0 ? -1 : slot / cache.block_size, slot % cache.block_size};
    }
    const auto push_run = [&](const Side& side, const Rows& given) {
      for (i64 first = 0; first < (cache.per_head ? 1 : cache.heads); ++first) {
        for (const Place* at = run; at != run + count; ++at) {
          const i64 head = first + at->head;
          const auto in = [&](const Paged& tensor) {
            return tensor.data && at->block >= 0 ? tensor.at(at->block, at->offset, head) : nullptr;
          };
          pipeline.push({in(side.rows), given.at(at->token, head), reinterpret_cast<float*>(in(side.scales)), &side});
        }
      }
    };
    push_run(cache.key, key);
    if (value.data) push_run(cache.value, value);
  }
}

}  // namespace

void write_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Format dtype, Rows key, Rows value,
                int threads) {
  const StoreRow store_key = isa.store_row(cache.key.format), store_value = isa.store_row(cache.value.format);
  const bool verbatim = cache.is_verbatim(), streamed = should_stream(cache, slots.size());
  const auto copy = [&](const RowPair& pair) {
    if (verbatim) return copy_verbatim(pair.given, pair.cached, pair.side->row_bytes, streamed);
    const StoreRow store = pair.side == &cache.key ? store_key : store_value;
    store(*pair.side, pair.given, dtype, pair.cached, pair.scale);
  };
  on_threads(threads, useful_threads(cache, slots.size(), threads), false, [&](int thread, int team) {
    // Each slot has one owner, so two writes to it cannot interleave. Runs of 16 slots keep an owner's reads long.
    const auto owned = [&](i64 slot) {
      const std::uint64_t mixed = std::uint32_t((slot >> 4) * 2654435769u);
      return slot >= 0 && int(mixed * team >> 32) == thread;
    };
    copy_rows(cache, slots, 0, slots.size(), {!streamed, bits_of(dtype)}, key, value, owned, copy);
  });
}

void read_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Rows key, Rows value, int threads) {
  const LoadRow load_key = isa.load_row(cache.key.format), load_value = isa.load_row(cache.value.format);
  const i64 count = slots.size();
  const bool verbatim = cache.is_verbatim(), streamed = should_stream(cache, count);
  const int given_bits = verbatim ? bits_of(cache.key.format) : 32;
  const Prefetched ahead{true, streamed ? 0 : given_bits};
  const auto copy = [&](const RowPair& pair) {
    if (!pair.cached) return void(std::memset(pair.given, 0, pair.side->dim * given_bits / 8));
    if (verbatim) return copy_verbatim(pair.cached, pair.given, pair.side->row_bytes, streamed);
    const LoadRow load = pair.side == &cache.key ? load_key : load_value;
    load(*pair.side, pair.cached, pair.scale, pair.given);
  };
  on_threads(threads, useful_threads(cache, count, threads), false, [&](int thread, int team) {
    const auto every = [](i64) { return true; };
    copy_rows(cache, slots, count * thread / team, count * (thread + 1) / team, ahead, key, value, every, copy);
  });
}

}  // namespace hal
