// Joins the kernels into an `Attention` for each reader.
#pragma once

#include "narrow.h"
#include "scores.h"
#include "wide.h"

namespace hal {
namespace {

template <class Reader>
i64 scratch_floats(const Cache& cache, i64 rows) {
  return round_up(std::max(Narrow<Reader>::scratch_floats(cache, rows), WideScratch<Reader>::floats(cache, rows)), 16);
}

template <class Reader>
void prepare(const Call& call, const Unit& unit, float* scratch) {
  unit.narrow ? Narrow<Reader>(call, unit, scratch).prepare() : Wide<Reader>(call, unit, scratch).prepare();
}

template <class Reader>
void attend_split(const Call& call, const Unit& unit, i64 split, State state, float* scratch) {
  const Softmax softmax(call.cache, unit.rows * unit.heads, state);
  softmax.clear(unit.rows * unit.heads);
  const i64 begin = unit.split_begin(split), end = unit.split_end(split);
  if (begin >= end) return;
  if (unit.narrow) return Narrow<Reader>(call, unit, scratch).attend(begin, end, softmax);
  Wide<Reader>(call, unit, scratch).attend(begin, end, softmax);
}

template <class Reader>
constexpr Attention kAttention = {kPanel,          Softmax::floats,      scratch_floats<Reader>,
                                  prepare<Reader>, attend_split<Reader>, fold,
                                  finish<Reader>,  score<Reader>};

}  // namespace
}  // namespace hal
