// The narrow kernel's softmax, between its two products.
#pragma once

#include "narrow_fetch.h"
#include "state.h"

namespace hal {
namespace {

// A row takes about as long as this many of the products' ticks.
constexpr int kWeighTicks = 2;

HAL_INLINE void raise_peak(const Softmax& softmax, i64 index, float peak) {
  if (!(peak > softmax.peaks[index])) return;
  const Vec keep = exp<true>(splat(softmax.peaks[index] - peak));
  softmax.peaks[index] = peak, softmax.totals[index] *= keep[0];
  float* const sums = softmax.sums + index * softmax.stride;
  for (i64 i = 0; i < softmax.stride; i += kLanes) store(sums + i, keep * load(sums + i));
}

// Turns one head's dot products, lines[row][column], into weights, in place.
template <class Reader>
__attribute__((noinline)) void weigh(const Call& call, const Unit& unit, const NarrowTile& tile, i64 head, float* lines,
                                     const Softmax& softmax, StreamFetcher& fetcher) {
  constexpr int kVectors = kNarrowTile / kLanes;
  const Batch& batch = call.batch;
  const Cache& cache = call.cache;
  const LogitRule rule(call);
  const bool token_scales = is_quantised(Reader::kFormat) && cache.scales == Scales::token;
  alignas(64) float k_scales[kNarrowTile], v_scales[kNarrowTile];
  if (token_scales) {
    tile.gather(cache.k_scale, unit.first_head + head, tile.k_scales, k_scales);
    tile.gather(cache.v_scale, unit.first_head + head, tile.v_scales, v_scales);
  }
  const float factor = batch.options.scale * Reader::kUnit * layer_scale(cache, cache.k_scale, unit.first_head + head);
  const i64 kv_head = unit.first_head + head, first_position = batch.position(unit.seq, kv_head, 0);
  const bool plain = tile.end - tile.begin == kNarrowTile &&
                     rule.is_idle(first_position - tile.end + 1, batch.kv_len(unit.seq, kv_head) - 1 - tile.begin);
  for (i64 row = 0; row < unit.rows; ++row) {
    for (int i = 0; i < kWeighTicks; ++i) fetcher.tick();
    float* const line = lines + row * kNarrowTile;
    Vec x[kVectors];
    HAL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      x[i] = load(line + i * kLanes) * factor;
      if (token_scales) x[i] *= load(k_scales + i * kLanes);
    }
    if (!plain) {
      const QueryRow where(batch, unit.seq, kv_head, row);
      const Vec slope = splat(rule.alibi ? call.slopes[where.head] : 0);
      HAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Ints keys = load<Ints>(tile.positions + i * kLanes);
        x[i] = keys < 0 ? splat(-kInf) : rule.apply(x[i], std::int32_t(first_position + where.query) - keys, slope);
      }
    }
    const i64 index = head * unit.rows + row;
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
      for (int operand = 0; operand < Reader::kOperands; ++operand)
        store(line + (i / 2 * Reader::kOperands + operand) * kLanes, out[operand]);
    }
    softmax.totals[index] += sum_of_lanes(totals);
  }
}

}  // namespace
}  // namespace hal
