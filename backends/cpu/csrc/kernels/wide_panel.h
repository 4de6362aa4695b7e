// Up to kPanel queries of one KV head, one to a lane, and their logits against a staged tile.
#pragma once

#include "query.h"
#include "wide_mask.h"
#include "wide_tile.h"

namespace hal {
namespace {

// It lives in scratch memory, with its queries' operands [operand lane][kPanel] behind it.
template <class Math>
struct alignas(64) Panel {
  using Products = WideProducts<Math>;

  Viewpoint viewpoints[kPanel / kLanes];
  Vec early[kPanel / kLanes], late[kPanel / kLanes];  // each lane's LogitScale
  const char* mask_lines[kPanel];
  Span seen_by_any, seen_by_all;
  i64 queries;

  static int depth(const Cache& cache) { return slices_in(cache.key.dim) * Products::query_depth(cache.key); }
  static i64 floats(const Cache& cache) { return sizeof(Panel) / sizeof(float) + depth(cache) * kPanel; }
  float* operands() { return reinterpret_cast<float*>(this + 1); }
  const float* operands() const { return reinterpret_cast<const float*>(this + 1); }

  // Takes the queries of numbers number_at(0) to number_at(count - 1). Spare lanes repeat the last.
  template <class NumberAt>
  void pack(const Call& call, i64 seq, i64 head, i64 count, const NumberAt& number_at) {
    const Batch& batch = call.batch;
    const MaskReader mask(call, seq, head);
    const QueryReader<Math> reader(call, head);
    const int width = depth(call.cache);
    alignas(64) float lines[kLanes][kMaxDim];
    queries = count, seen_by_any = {}, seen_by_all = {0, INT32_MAX};
    for (i64 lane = 0; lane < count; ++lane) {
      const Query query(batch.options, head, number_at(lane));
      prefetch_row(call.q.at(query.token, query.head), call.cache.key.dim * bits_of(call.dtype) / 8);
    }
    for (int first = 0; first < count; first += kLanes) {
      Viewpoint& from = viewpoints[first / kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const Query query(batch.options, head, number_at(std::min<i64>(first + lane, count - 1)));
        const Span seen = batch.visible(seq, head, query.token);
        seen_by_any = seen_by_any.joined(seen), seen_by_all = seen_by_all.within(seen);
        from.position[lane] = std::int32_t(batch.position(seq, head, query.token));
        from.begin[lane] = std::int32_t(seen.begin), from.end[lane] = std::int32_t(seen.end);
        from.slope[lane] = call.slopes ? call.slopes[query.head] : 0;
        mask_lines[first + lane] = mask.line(query);
        const LogitScale scale = reader.read_operands(query, lines[lane]);
        early[first / kLanes][lane] = scale.early, late[first / kLanes][lane] = scale.late;
      }
      for (int column = 0; column < width; column += kLanes) {
        Vec square[kLanes];
        HAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(lines[i] + column);
        store_transposed(square, operands() + column * kPanel + first);
      }
    }
    Products::arrange_queries(operands(), width);
  }

  // The tile's keys that any query sees, as offsets into it. The first is a multiple of kKeyStep.
  Span visible(const WideTile<Math>& tile) const {
    if (tile.source.is_sifted()) return {0, tile.count};
    Span keys = seen_by_any.within(tile.candidates);
    if (tile.source.mask.touches(keys)) keys = trim_by_mask(tile.source.mask, mask_lines, queries, keys);
    if (keys.empty()) return {};
    keys = keys.moved(-tile.candidates.begin);
    return {keys.begin / Products::kKeyStep * Products::kKeyStep, keys.end};
  }

  // Fills logits[key - keys.begin][kPanel] for those keys of the tile, and raises `peaks` to the largest.
  // `biases` is as large, and is working memory.
  template <int N, class Between>
  HAL_INLINE void logits(const Call& call, const WideTile<Math>& tile, Span keys, float* logits, float* biases,
                         Vec (&peaks)[N], const Between& between) const {
    constexpr int kHeight = Products::template kPatchKeys<N>;
    const int slices = slices_in(call.cache.key.dim);
    // The last patch runs over into spare keys, whose results are not used.
    for (i64 key = keys.begin; key < keys.end; key += kHeight) {
      if (has_segments(call.cache.key.format)) {
        multiply_segments<kHeight, N>(tile, {key, std::min(key + kHeight, keys.end)},
                                      logits + (key - keys.begin) * kPanel);
      } else {
        Products::template dot_keys<N>(call.cache.key, tile.keys + key * Math::kOperands * kLanes, operands(), slices,
                                       logits + (key - keys.begin) * kPanel);
      }
      between();
    }
    const LogitRule rule(call);
    Vec first[N], last[N], other_peaks[N];
    for (int n = 0; n < N; ++n) first[n] = early[n], last[n] = late[n], other_peaks[n] = peaks[n];
    const bool has_scales = call.cache.key.has_token_scales(), sifted = tile.source.is_sifted();
    const Span positions = sifted ? seen_by_all : keys.moved(tile.candidates.begin);
    const bool biased =
        tile.source.mask.touches(positions) &&
        read_biases(tile.source, mask_lines, N * kLanes, tile.positions + keys.begin, keys.size(), biases);
    with_flag(seen_by_all.holds(positions) && !biased && rule.is_idle(), [&](auto plain) HAL_LAMBDA {
      for (i64 key = keys.begin; key < keys.end; ++key) {
        HAL_UNROLL
        for (int n = 0; n < N; ++n) {
          const i64 at = (key - keys.begin) * kPanel + n * kLanes;
          Vec x = load(logits + at) * first[n];
          if (has_scales) x = x * tile.k_scales[key] * last[n];
          if constexpr (!plain) {
            x = rule.apply(x, splat_int(tile.positions[key]), viewpoints[n], biased ? biases + at : nullptr);
          }
          store(logits + at, x);
          peaks[n] = max(x, peaks[n]);
          if constexpr (Products::kHasTwoPeaks) std::swap(peaks[n], other_peaks[n]);
        }
      }
    });
    for (int n = 0; Products::kHasTwoPeaks && n < N; ++n) peaks[n] = max(other_peaks[n], peaks[n]);
  }

 private:
  // dots[key][kPanel] for up to M keys that have segments: the sum of each segment's product times its scale.
  template <int M, int N>
  __attribute__((noinline)) void multiply_segments(const WideTile<Math>& tile, Span keys, float* dots) const {
    constexpr int kDepth = Math::kOperands * kLanes;
    const auto multiply = [&](const Segment& segment, float* to) HAL_LAMBDA {
      const int slice = segment.column / kSlice;
      Products::template dot_keys<N>(tile.cache.key, tile.keys + slice * kStagedSlice<Math> + keys.begin * kDepth,
                                     operands() + slice * Products::query_depth(tile.cache.key) * kPanel,
                                     slices_in(segment.dim), to);
    };
    const float unit = Math::unit(kLatentFormat);
    alignas(64) float part[M * kPanel];
    multiply(kRotarySegment, dots);
    for (const Segment& segment : kLatentSegments) {
      multiply(segment, part);
      const float* const scales = tile.segment_scales[segment.column / kSegmentDim] + keys.begin;
      for (i64 key = 0; key < keys.size(); ++key) {
        HAL_UNROLL
        for (int n = 0; n < N; ++n) {
          const i64 at = key * kPanel + n * kLanes;
          store(dots + at, fma(load(part + at) * unit, splat(scales[key]), load(dots + at)));
        }
      }
    }
  }
};

// The wide kernel's share of a thread's scratch memory.
template <class Math>
struct WideScratch {
  static constexpr i64 kLogitFloats = (kWideTile + 2 * kPatchHeight) * kPanel;
  float *logits, *biases, *tile, *panels;
  i64 panel_floats;

  static i64 floats(const Cache& cache, i64 queries) {
    return 2 * kLogitFloats + WideTile<Math>::floats(cache) + cdiv(queries, kPanel) * Panel<Math>::floats(cache);
  }

  WideScratch(const Cache& cache, float* memory)
      : logits(memory),
        biases(logits + kLogitFloats),
        tile(biases + kLogitFloats),
        panels(tile + WideTile<Math>::floats(cache)),
        panel_floats(Panel<Math>::floats(cache)) {}

  Panel<Math>& panel(i64 index) const { return *reinterpret_cast<Panel<Math>*>(panels + index * panel_floats); }
};

}  // namespace
}  // namespace hal
