// Joins the kernels into an `Attention` for each reader.
#pragma once

#include "narrow.h"
#include "scores.h"
#include "wide.h"

namespace hal {
namespace {

// A query's place in the output is fetched this many queries ahead.
constexpr i64 kOutputLead = 8;

template <class Reader>
i64 scratch_floats(const Cache& cache, i64 queries) {
  const i64 narrow = Narrow<Reader>::scratch_floats(cache, queries), wide = WideScratch<Reader>::floats(cache, queries);
  return round_up(std::max(narrow, wide), 16);
}

template <class Reader>
__attribute__((noinline)) void prepare(const Call& call, const Unit& unit, float* scratch) {
  unit.narrow ? Narrow<Reader>(call, unit, scratch).prepare() : Wide<Reader>(call, unit, scratch).prepare();
}

template <class Reader>
__attribute__((noinline)) void attend_split(const Call& call, const Unit& unit, i64 split, State state,
                                            float* scratch) {
  const Softmax softmax(call.cache, unit.queries * unit.heads, state);
  softmax.clear(unit.queries * unit.heads);
  const Span candidates = unit.split(split);
  if (candidates.empty()) return;
  if (unit.narrow) return Narrow<Reader>(call, unit, scratch).attend(candidates, softmax);
  Wide<Reader>(call, unit, scratch).attend(candidates, softmax);
}

// The products give a hidden value a weight of 0, which does not hide a NaN or an infinity. So a query that met one
// starts again alone, and reads only the keys that it sees.
template <class Reader>
__attribute__((cold)) void attend_alone(const Call& call, i64 seq, i64 kv_head, i64 number, float* scratch) {
  const Options& options = call.batch.options;
  const Query query(options, kv_head, number);
  Unit unit{};
  unit.seq = seq, unit.first_head = kv_head, unit.first_query = number;
  unit.heads = unit.queries = unit.splits = 1;
  unit.narrow = unit.sifted = true;
  unit.seen_by_all = call.batch.visible(seq, kv_head, query.token);
  unit.candidates = options.top_k ? Span{0, options.top_k} : unit.seen_by_all;
  unit.split_len = unit.candidates.end;
  alignas(64) float state[2 * Softmax::padded(1) + kMaxDim];
  prepare<Reader>(call, unit, scratch);
  attend_split<Reader>(call, unit, 0, state, scratch);
  write_output<Reader>(call, query, kv_head, Softmax(call.cache, 1, state), 0);
}

template <class Reader>
void finish(const Call& call, const Unit& unit, State state, float* scratch) {
  const Softmax softmax(call.cache, unit.queries * unit.heads, state);
  const Options& options = call.batch.options;
  const Span numbers = Span{0, unit.queries}.moved(unit.first_query);
  for (i64 kv_head = unit.first_head, index = 0; kv_head < unit.first_head + unit.heads; ++kv_head) {
    for (i64 number = numbers.begin; number < numbers.end; ++number, ++index) {
      if (numbers.holds(number + kOutputLead)) {
        const Query later(options, kv_head, number + kOutputLead);
        prefetch_row(call.out.at(later.token, later.head), call.cache.value_dim, call.dtype);
      }
      const bool sound = write_output<Reader>(call, Query(options, kv_head, number), kv_head, softmax, index);
      if (!sound) attend_alone<Reader>(call, unit.seq, kv_head, number, scratch);
    }
  }
}

template <class Reader>
constexpr Attention kAttention = {kPanel,          Softmax::floats,      scratch_floats<Reader>,
                                  prepare<Reader>, attend_split<Reader>, fold,
                                  finish<Reader>,  score<Reader>};

}  // namespace
}  // namespace hal
