// Joins the kernels into an `Attention` for each kind of arithmetic.
#pragma once

#include "narrow.h"
#include "scores.h"
#include "select.h"
#include "wide.h"

namespace hal {
namespace {

// A query's place in the output is fetched this many queries ahead.
constexpr i64 kOutputLead = 8;

template <class Math>
i64 scratch_floats(const Cache& cache, i64 queries) {
  const i64 narrow = NarrowScratch<Math>::floats(cache, queries), wide = WideScratch<Math>::floats(cache, queries);
  return round_up(std::max(narrow, wide), 16);
}

template <class Math>
__attribute__((noinline)) void prepare(const Call& call, const Unit& unit, float* scratch) {
  unit.narrow ? NarrowScratch<Math>(call, unit, scratch).pack_queries(call, unit)
              : Wide<Math>(call, unit, scratch).prepare();
}

template <class Math>
__attribute__((noinline)) void attend_split(const Call& call, const Unit& unit, i64 split, State state,
                                            float* scratch) {
  const Softmax softmax(call.cache, unit.queries * unit.heads, state);
  softmax.clear(unit.queries * unit.heads);
  const Span candidates = unit.split(split);
  if (candidates.empty()) return;
  if (unit.narrow) return attend_narrow<Math>(call, unit, candidates, softmax, scratch);
  Wide<Math>(call, unit, scratch).attend(candidates, softmax);
}

// The products give a hidden value a weight of 0, which does not hide a NaN or an infinity. So a query that met one
// starts again alone, and reads only the keys that it sees. If its sum is still not finite, that may be an overflow, so
// it starts once more with smaller weights.
template <class Math>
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
  prepare<Math>(call, unit, scratch);
  for (const bool huge_values : {false, true}) {
    unit.huge_values = huge_values;
    attend_split<Math>(call, unit, 0, state, scratch);
    const bool sound = write_output<Math>(call, unit, query, kv_head, Softmax(call.cache, 1, state), 0);
    if (sound || call.cache.value.scale_kind == Scales::fixed) return;  // its stored numbers are too small to overflow
  }
}

template <class Math>
void finish(const Call& call, const Unit& unit, State state, float* scratch) {
  const Softmax softmax(call.cache, unit.queries * unit.heads, state);
  const Options& options = call.batch.options;
  for (i64 kv_head = unit.first_head, index = 0; kv_head < unit.first_head + unit.heads; ++kv_head) {
    for (i64 query = 0; query < unit.queries; ++query, ++index) {
      if (query + kOutputLead < unit.queries) {
        const Query later(options, kv_head, unit.seat(query + kOutputLead).number);
        prefetch_row(call.out.at(later.token, later.head), call.cache.value.dim * bits_of(call.dtype) / 8);
      }
      const auto [seq, number] = unit.seat(query);
      const bool sound = write_output<Math>(call, unit, Query(options, kv_head, number), kv_head, softmax, index);
      if (!sound) attend_alone<Math>(call, seq, kv_head, number, scratch);
    }
  }
}

template <class Math>
constexpr Attention kAttention = {
    kPanel, Softmax::floats, scratch_floats<Math>, prepare<Math>,         attend_split<Math>,
    fold,   finish<Math>,    score<Math>,          Indexer<Math>::floats, rank<Math>};

}  // namespace
}  // namespace hal
