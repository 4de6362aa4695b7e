// The narrow kernel's softmax, between its two products.
#pragma once

#include "narrow_fetch.h"
#include "state.h"

namespace hal {
namespace {

// A query takes about as long as this many of the products' ticks.
constexpr int kWeighTicks = 2;

HAL_INLINE void raise_peak(const Softmax& softmax, i64 index, float peak) {
  if (!(peak > softmax.peaks[index])) return;
  const Vec keep = exp<true>(splat(softmax.peaks[index] - peak));
  softmax.peaks[index] = peak, softmax.totals[index] *= keep[0];
  float* const sums = softmax.sums + index * softmax.stride;
  for (i64 i = 0; i < softmax.stride; i += kLanes) store(sums + i, keep * load(sums + i));
}

// Turns one head's dot products, dots[query][column], into weights, in place.
template <class Reader>
__attribute__((noinline)) void weigh(const Call& call, const Unit& unit, const NarrowTile& tile, const MaskReader& mask,
                                     i64 head, float* dots, const Softmax& softmax, StreamFetcher& fetcher) {
  constexpr int kVectors = kNarrowTile / kLanes;
  const Batch& batch = call.batch;
  const Cache& cache = call.cache;
  const LogitRule rule(call);
  const i64 kv_head = unit.first_head + head;
  const bool token_scales = is_quantised(Reader::kFormat) && cache.scales == Scales::token;
  alignas(64) float k_scales[kNarrowTile], v_scales[kNarrowTile];
  if (token_scales) {
    tile.gather(cache.k_scale, kv_head, tile.k_scales, k_scales);
    tile.gather(cache.v_scale, kv_head, tile.v_scales, v_scales);
  }
  const float factor = batch.options.scale * Reader::kUnit * fixed_scale(cache, cache.k_scale, kv_head);
  const bool masked = mask.touches(unit.sifted ? unit.seen_by_all : tile.candidates);
  const bool all_visible =
      unit.sifted ? tile.positions[kNarrowTile - 1] >= 0 : tile.whole && unit.seen_by_all.holds(tile.candidates);
  const bool plain = all_visible && !masked && rule.is_idle();
  alignas(64) float biases[kNarrowTile];
  const char* biases_line = nullptr;  // the queries of a token often share it
  for (i64 query = 0; query < unit.queries; ++query) {
    for (int i = 0; i < kWeighTicks; ++i) fetcher.tick();
    float* const own = dots + query * kNarrowTile;
    Vec x[kVectors];
    HAL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      x[i] = load(own + i * kLanes) * factor;
      if (token_scales) x[i] *= load(k_scales + i * kLanes);
    }
    if (!plain) {
      const Query where(batch.options, kv_head, unit.first_query + query);
      const Span seen = batch.visible(unit.seq, kv_head, where.token);
      const Viewpoint from{splat_int(batch.position(unit.seq, kv_head, where.token)), splat_int(seen.begin),
                           splat_int(seen.end), splat(rule.alibi ? call.slopes[where.head] : 0)};
      if (masked && mask.line(where) != biases_line) {
        biases_line = mask.line(where);
        tile.read_mask(mask, biases_line, biases);
      }
      HAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        x[i] = rule.apply(x[i], load<Ints>(tile.positions + i * kLanes), from, masked ? biases + i * kLanes : nullptr);
      }
    }
    const i64 index = head * unit.queries + query;
    Vec peaks = x[0], totals{};
    HAL_UNROLL
    for (int i = 1; i < kVectors; ++i) peaks = max(peaks, x[i]);
    raise_peak(softmax, index, max_of_lanes(peaks));
    const float peak = softmax.peaks[index];
    HAL_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      Vec a = exp<Reader::kPrecise>(x[i] - peak), b = exp<Reader::kPrecise>(x[i + 1] - peak), out[Reader::kOperands];
      totals += a + b;
      if (token_scales) a *= load(v_scales + i * kLanes), b *= load(v_scales + (i + 1) * kLanes);
      Reader::weights_along(a, b, out);
      for (int operand = 0; operand < Reader::kOperands; ++operand) {
        store(own + (i / 2 * Reader::kOperands + operand) * kLanes, out[operand]);
      }
    }
    softmax.totals[index] += sum_of_lanes(totals);
  }
}

}  // namespace
}  // namespace hal
