// How the narrow kernel prefetches, on every processor: into L1, in address order, with the tile's streams in lockstep,
// and a short way ahead of the products. Any other order, or a longer lead, defeats the hardware's own prefetcher.
#pragma once

#include "narrow_tile.h"

namespace hal {
namespace {

constexpr i64 kLineBytes = 64;

// The low bits of a fixed-point number that count parts of a byte.
constexpr int kFraction = 20;

// How often an inner loop prefetches.
struct Turns {
  i64 count = 0, reciprocal = 0;

  Turns() = default;
  explicit Turns(i64 count) : count(count), reciprocal(unsigned((1 << kFraction) + count - 1) / unsigned(count)) {}
};

// What one inner loop prefetches. It has no branch, so turns may well ask for the same line.
struct FetchWindow {
  std::uintptr_t streams[kStreams];  // each plus `place` is an address
  i64 place, step;

  HAL_INLINE void fetch() {
    HAL_UNROLL
    for (const std::uintptr_t stream : streams) __builtin_prefetch(reinterpret_cast<const char*>(stream + place));
    place = opaque(place + step);
  }
};

// A queue of memory to fetch. Places in it are counted in bytes of one stream.
class Fetcher {
 public:
  i64 end() const { return queued; }

  // Queues the tile's rows of some heads of a tensor. Each row is `bytes` long.
  void push(const NarrowTile& tile, const Paged& tensor, const i64* offsets, Span heads, i64 bytes) {
    if (pushed - popped == kCapacity) return;
    Runs runs{tensor.at(0, 0, heads.begin), offsets, tensor.head, heads.size(), tile.columns, bytes};
    if (heads_lie_together(tensor, bytes)) runs.bytes += (std::exchange(runs.heads, 1) - 1) * tensor.head;
    if (tile.streams_in_blocks && tensor.offset == runs.bytes) {
      runs.bytes *= kStreamKeys, runs.columns = kStreams;
      if (tensor.head == runs.bytes) runs.bytes *= std::exchange(runs.heads, 1);
    }
    const bool aligned = !((reinterpret_cast<i64>(runs.rows) | offsets[0] | runs.bytes) % kLineBytes);
    runs.bytes = round_up(runs.bytes + (aligned ? 0 : kLineBytes / 2), kLineBytes);
    queued += runs.heads * (runs.columns / kStreams) * runs.bytes;
    queue[pushed++ % kCapacity] = runs;
  }

  // Spreads all that lies before `place` over so much work.
  void aim(i64 place, i64 work) { rate = std::max<i64>((place << kFraction) - goal, 0) / work; }

  // Precedes an inner loop that does so much work. It fetches at once all but a line of each stream for each of
  // `turns`, which it leaves to the loop.
  HAL_INLINE FetchWindow advance(i64 work, Turns turns = {}) {
    const i64 place = (goal += work * rate) >> kFraction;
    do {
      FetchWindow now = window(kLineBytes);
      for (const i64 stop = std::min(place - turns.count * kLineBytes, run_end); now.place < stop;) now.fetch();
      done = now.place;
    } while (__builtin_expect(done >= run_end, 0) && start_run());
    if (!turns.count) return {};
    const i64 bytes = std::max<i64>(std::min(place, run_end) - done, 0);
    const FetchWindow later = window(bytes * turns.reciprocal >> kFraction);
    done += bytes;
    return later;
  }

 private:
  static constexpr unsigned kCapacity = 16;

  // For each head and each column, so many bytes from rows + head * head_bytes + offsets[column] on.
  struct Runs {
    const char* rows;
    const i64* offsets;
    i64 head_bytes, heads, columns, bytes;
  };

  Runs queue[kCapacity];
  unsigned pushed = 0, popped = 0;
  i64 column = 0;  // of the next runs to start
  std::uintptr_t streams[kStreams] = {};
  i64 queued = 0, done = 0, run_end = 0, goal = 0, rate = 0;  // the last two are fixed-point

  HAL_INLINE FetchWindow window(i64 step) const {
    return {{streams[0], streams[1], streams[2], streams[3]}, done, step};
  }

  HAL_INLINE bool start_run() {
    if (popped == pushed) return false;
    Runs& runs = queue[popped % kCapacity];
    done = run_end, run_end += runs.bytes;
    const std::uintptr_t base = reinterpret_cast<std::uintptr_t>(runs.rows) - done;
    HAL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) streams[stream] = base + runs.offsets[column + stream];
    if ((column += kStreams) == runs.columns) column = 0, runs.rows += runs.head_bytes, popped += !--runs.heads;
    return true;
  }
};

// A loop prefetches for itself if a turn reads so much that a burst before it would overrun the processor's queue.
// NEON's loops have no slot to spare for that.
constexpr bool fetches_within(i64 turn_bytes) { return !kIsNeon && turn_bytes >= 2 * kLineBytes; }

}  // namespace
}  // namespace hal
