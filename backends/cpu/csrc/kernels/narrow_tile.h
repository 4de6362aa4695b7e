// Where the narrow kernel's next keys lie.
#pragma once

#include "slices.h"

namespace hal {
namespace {

// Memory serves several streams in lockstep faster than one.
constexpr int kStreams = 4;
constexpr int kNarrowTile = 64;
constexpr int kStreamKeys = kNarrowTile / kStreams;

// Keys [begin, end) of one block list, as columns: column c is the next key of stream c % kStreams.
// Spare columns repeat the last key, with position -1.
struct NarrowTile {
  i64 begin, end;
  int columns;
  bool streams_in_blocks;  // the tile is full, and no stream crosses into another block
  alignas(64) std::int32_t positions[kNarrowTile];
  i64 keys[kNarrowTile], values[kNarrowTile], k_scales[kNarrowTile], v_scales[kNarrowTile];  // byte offsets

  void locate(const Cache& cache, const BlockList table, i64 first, i64 limit) {
    begin = first, end = std::min(limit, (first / kNarrowTile + 1) * kNarrowTile);
    columns = int(round_up(end - begin, kStreams));
    streams_in_blocks = end - begin == kNarrowTile && cache.block_size % kStreamKeys == 0;
    if (streams_in_blocks) return locate_whole_streams(cache, table);
    std::fill(positions, positions + kNarrowTile, -1);
    for (int stream = 0, key = 0; stream < kStreams; ++stream) {
      for (int column = stream; column < columns; column += kStreams, ++key) {
        if (begin + key < end) positions[column] = std::int32_t(begin + key);
      }
    }
    const BlockCursor start(table, cache.block_size, begin);
    fill(cache.key, start, keys), fill(cache.value, start, values);
    if (cache.scales == Scales::token) fill(cache.k_scale, start, k_scales), fill(cache.v_scale, start, v_scales);
  }

  bool has_dense_streams(const Paged& scales) const { return streams_in_blocks && scales.offset == sizeof(float); }

  // One head's scales by column, and 0 past the last.
  HAL_INLINE void gather(const Paged& scales, i64 head, const i64* offsets, float* to) const {
    const char* const base = scales.data + head * scales.head;
    if (!has_dense_streams(scales)) {
      for (int c = 0; c < kNarrowTile; c += kLanes) store(to + c, Vec{});
      for (int c = 0; c < columns; ++c) to[c] = load<float>(base + offsets[c]);
      return;
    }
    for (int c = 0; c < kNarrowTile; c += kStreams * kLanes) {
      const auto stream = [&](int index) HAL_LAMBDA { return load(base + offsets[c + index]); };
      Vec even[2] = {stream(0), stream(2)}, odd[2] = {stream(1), stream(3)};
      zip(even), zip(odd);
      for (int half = 0; half < 2; ++half) {
        Vec both[2] = {even[half], odd[half]};
        zip(both);
        store(to + c + 2 * half * kLanes, both[0]), store(to + c + (2 * half + 1) * kLanes, both[1]);
      }
    }
  }

 private:
  void locate_whole_streams(const Cache& cache, const BlockList table) {
    for (int c = 0; c < kNarrowTile; ++c)
      positions[c] = std::int32_t(begin) + c % kStreams * kStreamKeys + c / kStreams;
    const auto start = [&](int stream) { return BlockCursor(table, cache.block_size, begin + stream * kStreamKeys); };
    const BlockCursor starts[kStreams] = {start(0), start(1), start(2), start(3)};
    const auto fill_from_starts = [&](const Paged tensor, i64* offsets) HAL_LAMBDA {
      using Row = i64 __attribute__((vector_size(kStreams * sizeof(i64))));
      Row row;
      for (int stream = 0; stream < kStreams; ++stream) row[stream] = tensor.offset_of(starts[stream]);
      for (int c = 0; c < kNarrowTile; c += kStreams, row += tensor.offset) std::memcpy(offsets + c, &row, sizeof row);
    };
    fill_from_starts(cache.key, keys), fill_from_starts(cache.value, values);
    if (cache.scales != Scales::token) return;
    fill_from_starts(cache.k_scale, k_scales), fill_from_starts(cache.v_scale, v_scales);
  }

  HAL_INLINE void fill(const Paged tensor, BlockCursor at, i64* __restrict offsets) const {
    const i64 count = columns;
    i64 left = end - begin - 1, offset = tensor.offset_of(at);
    for (int stream = 0; stream < kStreams; ++stream) {
      for (i64 column = stream; column < count; column += kStreams) {
        offsets[column] = offset;
        if (left-- <= 0) continue;
        at.advance();
        offset = at.offset ? offset + tensor.offset : tensor.offset_of(at);
      }
    }
  }
};

}  // namespace
}  // namespace hal
