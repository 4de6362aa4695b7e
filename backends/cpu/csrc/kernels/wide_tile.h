// A tile of one head's keys and values, decoded once for all the panels that use it.
#pragma once

#include "keys.h"
#include "state.h"
#include "wide_products.h"

namespace hal {
namespace {

template <class Math>
struct WideTile {
  const Cache& cache;
  const Keys& source;
  i64 head;
  float *keys, *values;  // [slice][key][operands] and [slice][operand][kSlice]
  Span candidates;
  i64 count = 0;  // of keys
  std::int32_t positions[kWideTile];
  float k_scales[kWideTile + 1], v_scales[kWideTile + 1];
  float segment_scales[std::size(kLatentSegments)][kWideTile + 1];

  static i64 floats(const Cache& cache) {
    return round_up((slices_in(cache.key.dim) + slices_in(cache.value.dim)) * kStagedSlice<Math>, 16);
  }

  WideTile(const Cache& cache, const Keys& source, i64 head, float* memory)
      : cache(cache),
        source(source),
        head(head),
        keys(memory),
        values(memory + slices_in(cache.key.dim) * kStagedSlice<Math>) {}

  // Stages the keys of at most kWideTile candidates. An odd last one is doubled.
  void stage(Span next, bool with_values) {
    candidates = next;
    count = source.is_sifted() ? source.list(candidates, positions) : candidates.size();
    if (!count) return;
    if (!source.is_sifted()) std::iota(positions, positions + count, std::int32_t(candidates.begin));
    stage_side<false>(cache.key, keys, k_scales);
    if (with_values) stage_side<true>(cache.value, values, v_scales);
  }

 private:
  template <bool Values>
  void stage_side(const Side& side, float* operands, float* scales) {
    const char* rows[kWideTile + 1];
    for (i64 key = 0; key < count;) {
      const BlockCursor at(source.table, cache.block_size, positions[key]);
      const i64 run = source.is_sifted() ? 1 : std::min(count - key, at.block_size - at.offset);
      const char* row = side.rows.at(at, head);
      for (i64 i = 0, step = side.rows.offset; i < run; ++i, row += step) rows[key + i] = row;
      if (side.has_token_scales()) {
        const char* scale = side.scales.at(at, head);
        for (i64 i = 0, step = side.scales.offset; i < run; ++i, scale += step) {
          scales[key + i] = load<float>(scale) * (Values ? kTokenScaleGain : 1);
        }
      }
      key += run;
    }
    rows[count] = rows[count - 1];
    if (side.has_token_scales()) scales[count] = scales[count - 1];
    const auto decode = [&](auto reader, const Segment& segment) {
      WideProducts<Math>::template stage<decltype(reader), Values>(rows, round_up(count, 2), segment, side.width,
                                                                   operands);
    };
    if (has_segments(side.format)) {
      for (const Segment& segment : kLatentSegments) {
        decode(typename Math::template Reader<kLatentFormat>(), segment);
        float* const own = segment_scales[segment.column / kSegmentDim];
        for (i64 key = 0; !Values && key <= count; ++key) own[key] = load<float>(rows[key] + segment.scale_byte);
      }
      if constexpr (!Values) decode(typename Math::template Reader<kRotarySegment.format>(), kRotarySegment);
      return;
    }
    const auto decode_whole = [&](auto reader) { decode(reader, {side.format, 0, side.dim, 0, 0}); };
    if constexpr (Values) with_reader<Math>(side.format, decode_whole);
    if constexpr (!Values) Math::with_key_reader(side, decode_whole);
  }
};

// Fetches the next tile's rows a few at a time, between the patches of this tile's products.
class TileFetcher {
 public:
  TileFetcher(const Cache& cache, const Keys& source, i64 head, Span next, i64 calls, bool values = true)
      : cache(cache),
        source(source),
        head(head),
        values(values && cache.has_own_values()),
        left(next),
        rows_per_call(cdiv(left.size(), calls)) {
    if (!source.is_sifted() && !left.empty()) at.emplace(source.table, cache.block_size, left.begin);
  }

  void fetch_some() {
    for (const i64 end = std::min(left.end, left.begin + rows_per_call); left.begin < end; ++left.begin) {
      if (at) {
        fetch(*at);
        at->advance();
      } else if (const i64 key = source.position(left.begin); key >= 0) {
        fetch(BlockCursor(source.table, cache.block_size, key));
      }
    }
  }

 private:
  const Cache& cache;
  const Keys& source;
  const i64 head;
  const bool values;
  Span left;
  std::optional<BlockCursor> at;  // at the first of `left`, unless they are sifted
  const i64 rows_per_call;

  HAL_INLINE void fetch(const BlockCursor& key) const {
    prefetch_row(cache.key.rows.at(key, head), cache.key.row_bytes);
    if (cache.key.has_token_scales()) prefetch_row(cache.key.scales.at(key, head), sizeof(float));
    if (values) prefetch_row(cache.value.rows.at(key, head), cache.value.row_bytes);
  }
};

}  // namespace
}  // namespace hal
