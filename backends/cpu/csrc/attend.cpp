// Runs a schedule's tasks on threads.
#include <atomic>
#include <memory>

#include "operations.h"
#include "threads.h"

namespace hal {
namespace {

constexpr i64 kScoreKeys = 1024;

}  // namespace

void attend(const Attention& kernel, const Call& call, const Schedule& schedule) {
  const Cache& cache = call.cache;
  const i64 state_floats = kernel.state_floats(cache, schedule.most_queries);
  const i64 thread_floats = 2 * state_floats + kernel.scratch_floats(cache, schedule.most_queries);

  // Units that several tasks share keep each split's state until the last task folds them.
  struct Shared {
    i64 offset = -1;
    std::atomic<i64> splits_done{0};
  };
  std::vector<Shared> shared(schedule.units.size());
  i64 floats = thread_floats * schedule.useful_threads;
  for (const Task& task : schedule.tasks) {
    const Unit& unit = schedule.units[task.unit];
    if (task.split_begin == 0 && task.split_end < unit.splits) {
      shared[task.unit].offset = floats;
      floats += unit.splits * kernel.state_floats(cache, unit.queries * unit.heads);
    }
  }
  float* const memory = workspace(floats);

  std::atomic<std::size_t> next{0};
  on_threads(schedule.threads, schedule.useful_threads, true, [&](int thread, int) {
    const State total = memory + thread * thread_floats, part = total + state_floats;
    float* const scratch = part + state_floats;
    for (std::size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < schedule.tasks.size();) {
      const Task& task = schedule.tasks[index];
      const Unit& unit = schedule.units[task.unit];
      const i64 queries = unit.queries * unit.heads;
      Shared& held = shared[task.unit];
      kernel.prepare(call, unit, scratch);
      if (held.offset < 0) {
        for (i64 split = 0; split < unit.splits; ++split) {
          kernel.attend(call, unit, split, split ? part : total, scratch);
          if (split) kernel.fold(cache, queries, total, part);
        }
        kernel.finish(call, unit, total, scratch);
        continue;
      }
      const State first = memory + held.offset;
      const i64 size = kernel.state_floats(cache, queries), count = task.split_end - task.split_begin;
      for (i64 split = task.split_begin; split < task.split_end; ++split) {
        kernel.attend(call, unit, split, first + split * size, scratch);
      }
      if (held.splits_done.fetch_add(count, std::memory_order_acq_rel) + count < unit.splits) continue;
      for (i64 split = 1; split < unit.splits; ++split) kernel.fold(cache, queries, first, first + split * size);
      kernel.finish(call, unit, first, scratch);
    }
  });
}

void add_scores(const Attention& kernel, const Call& call, const Scores& scores, int threads) {
  struct Piece {
    i64 seq, head;
    Span keys;
  };
  const Batch& batch = call.batch;
  std::vector<Piece> pieces;
  for (i64 seq = 0; seq < batch.seqs; ++seq) {
    const Span tokens = batch.tokens(seq);
    for (i64 head = 0; head < batch.options.kv_heads; ++head) {
      Span seen;
      for (i64 token = tokens.begin; token < tokens.end; ++token) seen = seen.joined(batch.visible(seq, head, token));
      // Indices come in any order, so every piece would go through them all.
      const i64 length = batch.options.top_k ? seen.size() : kScoreKeys;
      for (i64 key = seen.begin; key < seen.end; key += length) {
        pieces.push_back({seq, head, seen.within({key, key + length})});
      }
    }
  }
  const int useful = int(std::clamp<i64>(pieces.size(), 1, threads));
  const i64 thread_floats = kernel.scratch_floats(call.cache, kernel.panel_queries);
  float* const memory = workspace(thread_floats * useful);
  std::atomic<std::size_t> next{0};
  on_threads(threads, useful, true, [&](int thread, int) {
    for (std::size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < pieces.size();) {
      const Piece& piece = pieces[index];
      kernel.score(call, scores, piece.seq, piece.head, piece.keys, memory + thread * thread_floats);
    }
  });
}

}  // namespace hal
