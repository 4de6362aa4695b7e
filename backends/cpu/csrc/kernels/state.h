// The running softmax of a unit's queries: how it starts, joins another and becomes the output.
#pragma once

#include "../rotation.h"
#include "dispatch.h"
#include "logits.h"
#include "slices.h"

namespace hal {
namespace {

// A weight times a tiny token scale would not be a normal number, so such scales are raised by this factor.
constexpr float kTokenScaleGain = 0x1p32f;

// The factor by which a unit's sums of values are too large.
inline float value_gain(const Side& value, const Unit& unit) {
  return unit.huge_values ? 0x1p-40f : value.has_token_scales() || has_segments(value.format) ? kTokenScaleGain : 1;
}

// For each query: a peak at or near its largest logit so far, the total of the weights relative to that peak, and the
// weighted sum of values.
struct Softmax {
  float *peaks, *totals, *sums;
  i64 stride;  // of sums

  static constexpr i64 padded(i64 queries) { return round_up(queries, 32); }
  static i64 floats(const Cache& cache, i64 queries) {
    return 2 * padded(queries) + round_up(queries * slices_in(cache.value.dim) * kSlice, 16);
  }

  Softmax(const Cache& cache, i64 queries, State state)
      : peaks(state),
        totals(peaks + padded(queries)),
        sums(totals + padded(queries)),
        stride(slices_in(cache.value.dim) * kSlice) {}

  void clear(i64 queries) const {
    std::fill(peaks, totals, kLowest);
    std::memset(totals, 0, (padded(queries) + queries * stride) * sizeof(float));
  }
};

inline void fold(const Cache& cache, i64 queries, State into_state, State next_state) {
  const Softmax into(cache, queries, into_state), next(cache, queries, next_state);
  for (i64 first = 0; first < queries; first += kLanes) {
    const Vec old_peak = load(into.peaks + first), next_peak = load(next.peaks + first),
              peak = max(old_peak, next_peak);
    const Vec keep = exp<true>(old_peak - peak), take = exp<true>(next_peak - peak);
    store(into.peaks + first, peak);
    store(into.totals + first, fma(keep, load(into.totals + first), take * load(next.totals + first)));
    for (i64 query = first; query < std::min(queries, first + kLanes); ++query) {
      const Vec a = splat(keep[query - first]), b = splat(take[query - first]);
      for (i64 i = query * into.stride; i < (query + 1) * into.stride; i += kLanes) {
        store(into.sums + i, fma(a, load(into.sums + i), b * load(next.sums + i)));
      }
    }
  }
}

// Writes the output and the LSE of the softmax's query `index`. Returns false if its weights are sound but its sum of
// values is not finite.
template <class Math>
HAL_INLINE bool write_output(const Call& call, const Unit& unit, const Query& query, i64 kv_head,
                             const Softmax& softmax, i64 index) {
  float peak = softmax.peaks[index], total = softmax.totals[index], keep = 1;
  const bool sees_nothing = total == 0;
  if (call.sinks) {
    const float sink = call.sinks[query.head], raised = std::max(peak, sink);
    keep = std::exp(peak - raised);
    total = total * keep + std::exp(sink - raised), peak = raised;
  }
  if (call.lse_errors) {
    const float rest = std::log(total), error = rest - ((peak + rest) - peak);
    call.lse_errors[query.lse_index(call.batch.options)] = std::isfinite(error) ? error : 0;
  }
  if (call.lse) call.lse[query.lse_index(call.batch.options)] = total == 0 ? -kInf : peak + std::log(total);
  const Side& value = call.cache.value;
  const float factor = keep * Math::unit(value.format) / total;
  const float scale = value.fixed_scale(kv_head) / value_gain(value, unit);
  const float* sums = softmax.sums + index * softmax.stride;
  char* out = call.out.at(query.token, query.head);
  alignas(64) float rotated[kMaxDim];
  Vec zero_if_finite{};
  for (int column = 0; column < value.dim; column += kSlice) {
    // Adding zero clears the sign of a zero sum, which depends on the empty splits that a shared prefix folds in.
    Vec v[2] = {(load(sums + column) + 0.f) * factor * scale, (load(sums + column + kLanes) + 0.f) * factor * scale};
    if (sees_nothing) v[0] = v[1] = Vec{};
    zero_if_finite += (v[0] - v[0]) + (v[1] - v[1]);
    Math::put_in_order(value.format, v);
    if (!value.rotation) Math::encode(v, call.dtype, out, column, value.dim);
    if (value.rotation) store(rotated + column, v[0]), store(rotated + column + kLanes, v[1]);
  }
  if (value.rotation) {
    if (!sees_nothing) value.rotation->undo(rotated);  // it would give zeros a sign
    for (int column = 0; column < value.dim; column += kSlice) {
      Math::encode({load(rotated + column), load(rotated + column + kLanes)}, call.dtype, out, column, value.dim);
    }
  }
  return !any_lane(zero_if_finite != 0) || std::isnan(total);
}

}  // namespace
}  // namespace hal
