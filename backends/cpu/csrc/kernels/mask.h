// Reads either kind of mask as biases to add to logits, where -inf hides a key.
#pragma once

#include "simd.h"

namespace hal {
namespace {

// The mask as one block list sees it. A line is one query's part of the mask. Keys outside `covered` have bias 0.
class MaskReader {
 public:
  MaskReader(const Call& call, i64 seq, i64 kv_head) : mask(call.mask) {
    const i64 length = call.batch.kv_len(seq, kv_head);
    if (mask.lines.data) covered = {length - mask.width, length};
  }

  bool touches(Span keys) const { return !covered.within(keys).empty(); }
  const char* line(const Query& query) const {
    return mask.lines.data ? mask.lines.at(query.token, query.head) : nullptr;
  }

  HAL_INLINE float bias(const char* line, i64 key) const {
    if (!covered.holds(key)) return 0;
    const i64 column = key - covered.begin;
    return !mask.is_bool ? load<float>(line + 4 * column) : line[column] ? 0 : -kInf;
  }

  // The biases of kLanes keys from `first` on.
  HAL_INLINE Vec biases(const char* line, i64 first) const {
    if (!covered.holds(Span{first, first + kLanes})) return biases_at_edge(line, first);
    const i64 column = first - covered.begin;
    if (mask.is_bool) return widen(load<Bytes>(line + column)) == 0 ? splat(-kInf) : Vec{};
    return load(line + 4 * column);
  }

  // `keys` without the whole vectors of hidden keys at either end.
  Span trimmed(const char* line, Span keys) const {
    const auto is_hidden = [&](i64 first) HAL_LAMBDA { return !any_lane(biases(line, first) != -kInf); };
    while (!keys.empty() && is_hidden(keys.begin)) keys.begin += kLanes;
    while (!keys.empty() && is_hidden(keys.end - kLanes)) keys.end -= kLanes;
    return keys;
  }

 private:
  const Mask& mask;
  Span covered;

  __attribute__((noinline)) Vec biases_at_edge(const char* line, i64 first) const {
    float biases[kLanes] = {};
    const Span keys = covered.within({first, first + kLanes});
    for (i64 key = keys.begin; key < keys.end; ++key) biases[key - first] = bias(line, key);
    return load(biases);
  }
};

}  // namespace
}  // namespace hal
