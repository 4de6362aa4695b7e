// The narrow kernel's softmax, between its two products.
#pragma once

#include "narrow_fetch.h"
#include "query.h"
#include "state.h"

namespace hal {
namespace {

// A logit may stand this far above its query's peak. Raising a peak is slow, and this makes it rare.
constexpr float kPeakSlack = 4;

// Turns a tile's dot products into weights, for the queries of one leg.
template <class Math>
class Weigher {
 public:
  Weigher(const Call& call, const Unit& unit, const Leg& leg, const MaskReader& mask, const Softmax& softmax,
          float* totals, const LogitScale* scales)
      : call(call), unit(unit), leg(leg), mask(mask), softmax(softmax), totals(totals), scales(scales), rule(call) {}

  // Works in place on one head's dots[query][column]. `k_scales` are by column, if keys have any. A query counts as so
  // much `work`.
  __attribute__((noinline)) void weigh(const NarrowTile& tile, i64 head, const float* k_scales, float* dots,
                                       Fetcher& fetcher, i64 work) const {
    const Side &key = call.cache.key, &value = call.cache.value;
    const i64 kv_head = unit.first_head + head;
    alignas(64) float v_scales[kNarrowTile];
    const float gain = value_gain(value, unit);
    if (value.has_token_scales()) tile.gather(value.scales, kv_head, tile.v_scales, v_scales);
    for (int c = 0; gain != 1 && c < kNarrowTile; c += kLanes) {
      store(v_scales + c, value.has_token_scales() ? load(v_scales + c) * gain : splat(gain));
    }
    const bool masked = mask.touches(unit.sifted ? leg.seen_by_all : tile.candidates);
    const bool all_visible =
        unit.sifted ? tile.positions[kNarrowTile - 1] >= 0 : tile.whole && leg.seen_by_all.holds(tile.candidates);
    const bool plain = all_visible && !masked && rule.is_idle();
    Biases biases;
    for (i64 query = leg.queries.begin; query < leg.queries.end; ++query, dots += kNarrowTile) {
      if (work) fetcher.advance(work);
      const LogitScale scale = scales[head * unit.queries + query];
      Vec logits[kVectors];
      HAL_UNROLL
      for (int i = 0; i < kVectors; ++i) logits[i] = load(dots + i * kLanes) * scale.early;
      if (key.has_token_scales()) {
        HAL_UNROLL
        for (int i = 0; i < kVectors; ++i) logits[i] *= load(k_scales + i * kLanes);
      }
      if (scale.late != 1) {
        HAL_UNROLL
        for (int i = 0; i < kVectors; ++i) logits[i] *= scale.late;
      }
      if (!plain) apply_rule(tile, kv_head, query, masked ? &biases : nullptr, logits);
      with_flag(needs_precise_exp(call), [&](auto precise) HAL_LAMBDA {
        exponentiate<precise>(logits, head * unit.queries + query, gain != 1 ? v_scales : nullptr, dots);
      });
    }
  }

 private:
  static constexpr int kVectors = kNarrowTile / kLanes;

  // One line of the mask, by column. The queries of a token often share it.
  struct Biases {
    alignas(64) float columns[kNarrowTile];
    const char* line = nullptr;
  };

  const Call& call;
  const Unit& unit;
  const Leg& leg;
  const MaskReader& mask;
  const Softmax softmax;
  float* const totals;
  const LogitScale* const scales;
  const LogitRule rule;

  HAL_INLINE void apply_rule(const NarrowTile& tile, i64 kv_head, i64 query, Biases* biases,
                             Vec (&logits)[kVectors]) const {
    const Batch& batch = call.batch;
    const auto [seq, number] = unit.seat(query);
    const Query where(batch.options, kv_head, number);
    const Span seen = batch.visible(seq, kv_head, where.token);
    const Viewpoint from{splat_int(batch.position(seq, kv_head, where.token)), splat_int(seen.begin),
                         splat_int(seen.end), splat(rule.alibi ? call.slopes[where.head] : 0)};
    if (biases && mask.line(where) != biases->line) {
      biases->line = mask.line(where);
      tile.read_mask(mask, biases->line, biases->columns);
    }
    HAL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const float* bias = biases ? biases->columns + i * kLanes : nullptr;
      logits[i] = rule.apply(logits[i], load<Ints>(tile.positions + i * kLanes), from, bias);
    }
  }

  HAL_INLINE void raise_peak(i64 index, float peak) const {
    const float old_peak = std::exchange(softmax.peaks[index], peak);
    const Vec keep = exp<true>(splat(old_peak - peak));
    store(totals + index * kLanes, keep * load(totals + index * kLanes));
    float* const sums = softmax.sums + index * softmax.stride;
    for (i64 i = 0; i < softmax.stride; i += kLanes) store(sums + i, keep * load(sums + i));
  }

  template <bool Precise>
  HAL_INLINE void exponentiate(const Vec (&logits)[kVectors], i64 index, const float* v_scales, float* to) const {
    Vec highest = logits[0];
    HAL_UNROLL
    for (int i = 1; i < kVectors; ++i) highest = max(highest, logits[i]);
    if (any_above(highest - softmax.peaks[index], kPeakSlack)) raise_peak(index, max_of_lanes(highest));
    const Vec peak = splat(softmax.peaks[index]);
    Vec total{};
    HAL_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      Vec a = exp<Precise>(logits[i] - peak), b = exp<Precise>(logits[i + 1] - peak), out[Math::kOperands];
      total = i ? total + (a + b) : a + b;
      if (v_scales) a *= load(v_scales + i * kLanes), b *= load(v_scales + (i + 1) * kLanes);
      Math::weights_along(a, b, out);
      for (int operand = 0; operand < Math::kOperands; ++operand) {
        store(to + (i / 2 * Math::kOperands + operand) * kLanes, out[operand]);
      }
    }
    store(totals + index * kLanes, load(totals + index * kLanes) + total);
  }
};

}  // namespace
}  // namespace hal
