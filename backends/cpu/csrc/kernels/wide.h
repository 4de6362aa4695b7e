// Attention for many queries of one head, as in prefill, where arithmetic is the limit.
// Queries lie across the lanes, so the softmax needs no sum or maximum within a vector. It is a running softmax, so
// scratch memory never grows with queries times keys.
#pragma once

#include "wide_panel.h"

namespace hal {
namespace {

template <class Math>
class Wide {
  using Products = WideProducts<Math>;

 public:
  Wide(const Call& call, const Unit& unit, float* memory) : call(call), unit(unit), scratch(call.cache, memory) {}

  void prepare() const {
    for (i64 first = 0; first < unit.queries; first += kPanel) {
      scratch.panel(first / kPanel)
          .pack(call, unit.seq, unit.first_head, std::min<i64>(kPanel, unit.queries - first),
                [&](i64 lane) { return unit.first_query + first + lane; });
    }
  }

  void attend(Span rest, const Softmax& softmax) const {
    const Keys source(call, unit, unit.seq);
    WideTile<Math> tile(call.cache, source, unit.first_head, scratch.tile);
    const i64 panels = cdiv(unit.queries, kPanel);
    const i64 patches = panels * (kWideTile / Products::template kPatchKeys<1>)+slices_in(call.cache.value.dim) *
                        Products::value_patches(unit.queries);
    while (!rest.empty()) {
      tile.stage(leading_tile(rest, kWideTile), true);
      rest.begin = tile.candidates.end;
      TileFetcher fetcher(call.cache, source, tile.head, leading_tile(rest, kWideTile), patches);
      for (i64 index = 0; index < panels; ++index) {
        scratch.panel(index).queries > kLanes ? attend_panel<2>(tile, index, softmax, fetcher)
                                              : attend_panel<1>(tile, index, softmax, fetcher);
      }
    }
  }

 private:
  const Call& call;
  const Unit& unit;
  const WideScratch<Math> scratch;

  template <int N>
  void attend_panel(const WideTile<Math>& tile, i64 index, const Softmax& softmax, TileFetcher& fetcher) const {
    const Panel<Math>& panel = scratch.panel(index);
    const Span keys = panel.visible(tile);
    if (keys.empty()) return;
    float *const old_peaks = softmax.peaks + index * kPanel, *const totals = softmax.totals + index * kPanel;
    Vec peaks[N], added[N];
    for (int n = 0; n < N; ++n) peaks[n] = load(old_peaks + n * kLanes);
    panel.logits(call, tile, keys, scratch.logits, scratch.biases, peaks, [&] { fetcher.fetch_some(); });
    const i64 pairs = cdiv(keys.size(), 2);
    if (keys.size() % 2) std::fill_n(scratch.logits + keys.size() * kPanel, kPanel, -kInf);
    with_flag(needs_precise_exp(call),
              [&](auto precise) HAL_LAMBDA { weigh<precise>(tile, keys.begin, pairs, peaks, added); });

    alignas(64) float keep[kPanel];
    for (int n = 0; n < N; ++n) {
      const Vec factor = exp<true>(load(old_peaks + n * kLanes) - peaks[n]);
      store(keep + n * kLanes, factor), store(old_peaks + n * kLanes, peaks[n]);
      store(totals + n * kLanes, fma(factor, load(totals + n * kLanes), added[n]));
    }
    const bool segmented = has_segments(call.cache.value.format);
    const int slices = slices_in(call.cache.value.dim), together = segmented ? kSegmentDim / kSlice : slices;
    for (int slice = 0; slice < slices; slice += together) {
      if (segmented) weigh_segment<N>(tile, slice * kSlice / kSegmentDim, keys.begin, pairs, scratch.biases);
      Products::template add_values<N>(segmented ? scratch.biases : scratch.logits,
                                       tile.values + slice * kStagedSlice<Math> + keys.begin * Math::kOperands * kLanes,
                                       pairs, together, panel.queries, keep,
                                       softmax.sums + index * kPanel * softmax.stride + slice * kSlice, softmax.stride,
                                       [&] { fetcher.fetch_some(); });
    }
  }

  // The weights' operands times the scales of one segment of the values.
  template <int N>
  __attribute__((noinline)) void weigh_segment(const WideTile<Math>& tile, int index, i64 first, i64 pairs,
                                               float* to) const {
    const float gain = kTokenScaleGain * Math::unit(kLatentFormat);
    const float* scales = tile.segment_scales[index] + first;
    for (i64 pair = 0; pair < pairs; ++pair, scales += 2) {
      HAL_UNROLL
      for (int n = 0; n < N; ++n) {
        const i64 at = pair * Math::kOperands * kPanel + n * kLanes;
        Math::scale_weights(scratch.logits + at, kPanel, {splat(scales[0] * gain), splat(scales[1] * gain)}, to + at);
      }
    }
  }

  // Turns logits into the weights' operands, in place, and gives each query's total.
  template <bool Precise, int N>
  HAL_INLINE void weigh(const WideTile<Math>& tile, i64 first, i64 pairs, const Vec (&peaks)[N],
                        Vec (&totals)[N]) const {
    float* const logits = scratch.logits;
    const bool has_scales = call.cache.value.has_token_scales();
    for (int n = 0; n < N; ++n) totals[n] = Vec{};
    for (i64 pair = 0; pair < pairs; ++pair) {
      HAL_UNROLL
      for (int n = 0; n < N; ++n) {
        const float* at = logits + 2 * pair * kPanel + n * kLanes;
        Vec a = exp<Precise>(load(at) - peaks[n]), b = exp<Precise>(load(at + kPanel) - peaks[n]);
        totals[n] += a + b;
        if (has_scales) a *= tile.v_scales[first + 2 * pair], b *= tile.v_scales[first + 2 * pair + 1];
        Vec out[Math::kOperands];
        Math::weights_across(a, b, out);
        for (int operand = 0; operand < Math::kOperands; ++operand) {
          store(logits + (pair * Math::kOperands + operand) * kPanel + n * kLanes, out[operand]);
        }
      }
    }
  }
};

}  // namespace
}  // namespace hal
