// Where the narrow kernel's next keys lie.
#pragma once

#include "keys.h"
#include "slices.h"

namespace hal {
namespace {

// Memory serves several streams in lockstep faster than one.
constexpr int kStreams = 4;
// The products take a tile's columns so many at a time.
constexpr int kStretch = 16;
constexpr int kStreamKeys = kNarrowTile / kStreams;

// Whether a token's rows, of so many bytes, follow each other from head to head.
inline bool heads_lie_together(const Paged& tensor, i64 bytes) {
  return tensor.head > 0 && tensor.head < tensor.offset && tensor.head <= 2 * bytes;
}

// Puts kNarrowTile numbers in column order. read(key) gives the kLanes that start at the tile's key of that number.
template <class Read>
HAL_INLINE void interleave_streams(const Read& read, float* to) {
  for (int key = 0; key < kStreamKeys; key += kLanes, to += kStreams * kLanes) {
    const auto stream = [&](int index) HAL_LAMBDA { return read(index * kStreamKeys + key); };
    Vec even[2] = {stream(0), stream(2)}, odd[2] = {stream(1), stream(3)};
    zip(even), zip(odd);
    for (int half = 0; half < 2; ++half) {
      Vec both[2] = {even[half], odd[half]};
      zip(both);
      store(to + 2 * half * kLanes, both[0]), store(to + (2 * half + 1) * kLanes, both[1]);
    }
  }
}

// Fills kNarrowTile floats: one from each of so many columns, and then zeros. A gather instruction would be slower.
HAL_INLINE void gather_floats(const char* base, const i64* offsets, i64 columns, float* to) {
  for (i64 c = columns; c < kNarrowTile; c += kLanes) store(to + c, Vec{});
  for (i64 first = 0; first < columns; first += kStretch) {
    HAL_UNROLL
    for (int c = 0; c < kStretch; ++c) to[first + c] = load<float>(base + opaque(offsets[first + c]));
  }
}

// The keys of some candidates, as columns: column c is the next key of stream c % kStreams.
// Spare columns repeat a key, with position -1.
struct NarrowTile {
  Span candidates;
  int columns;
  bool whole;              // it holds kNarrowTile consecutive keys
  bool streams_in_blocks;  // and no stream crosses into another block
  alignas(64) std::int32_t positions[kNarrowTile];
  i64 keys[kNarrowTile], values[kNarrowTile], k_scales[kNarrowTile], v_scales[kNarrowTile];  // byte offsets

  void locate(const Cache& cache, const Keys& source, Span span) {
    candidates = span;
    whole = span.size() == kNarrowTile && !source.is_sifted();
    streams_in_blocks = whole && locate_whole_streams(cache, source.table);
    if (streams_in_blocks) return;
    std::fill(positions, positions + kNarrowTile, -1);
    source.is_sifted() ? locate_sifted(cache, source) : locate_consecutive(cache, source.table);
  }

  // One line of the mask, by column.
  __attribute__((noinline)) void read_mask(const MaskReader& mask, const char* line, float* to) const {
    const auto read = [&](int key) HAL_LAMBDA { return mask.biases(line, candidates.begin + key); };
    if (whole) return interleave_streams(read, to);
    for (int c = 0; c < kNarrowTile; ++c) to[c] = positions[c] < 0 ? 0 : mask.bias(line, positions[c]);
  }

  bool has_dense_streams(const Paged& scales) const { return streams_in_blocks && scales.offset == sizeof(float); }

  // One head's scales by column, and 0 past the last.
  HAL_INLINE void gather(const Paged& scales, i64 head, const i64* offsets, float* to) const {
    const char* const base = scales.data + head * scales.head;
    if (!has_dense_streams(scales)) return gather_floats(base, offsets, columns, to);
    const auto read = [&](int key) HAL_LAMBDA {
      const int column = key % kStreamKeys * kStreams + key / kStreamKeys;
      return load(base + offsets[column]);
    };
    interleave_streams(read, to);
  }

 private:
  template <class Body>
  HAL_INLINE void for_each_tensor(const Cache& cache, const Body& body) {
    body(cache.key.rows, keys), body(cache.value.rows, values);
    if (cache.key.has_token_scales()) body(cache.key.scales, k_scales);
    if (cache.value.has_token_scales()) body(cache.value.scales, v_scales);
  }

  // Returns false, having done nothing, if a stream crosses into another block.
  bool locate_whole_streams(const Cache& cache, const BlockList table) {
    const i64 begin = candidates.begin;
    const auto start = [&](int stream) { return BlockCursor(table, cache.block_size, begin + stream * kStreamKeys); };
    const BlockCursor starts[kStreams] = {start(0), start(1), start(2), start(3)};
    for (const BlockCursor& at : starts) {
      if (at.offset + kStreamKeys > cache.block_size) return false;
    }
    columns = kNarrowTile;
    for (int c = 0; c < kNarrowTile; ++c) {
      positions[c] = std::int32_t(begin) + c % kStreams * kStreamKeys + c / kStreams;
    }
    const auto fill_from_starts = [&](const Paged tensor, i64* offsets) HAL_LAMBDA {
      using Offsets = i64 __attribute__((vector_size(kStreams * sizeof(i64))));
      Offsets next;
      for (int stream = 0; stream < kStreams; ++stream) next[stream] = tensor.offset_of(starts[stream]);
      for (int c = 0; c < kNarrowTile; c += kStreams, next += tensor.offset) {
        std::memcpy(offsets + c, &next, sizeof next);
      }
    };
    for_each_tensor(cache, fill_from_starts);
    return true;
  }

  void locate_consecutive(const Cache& cache, const BlockList table) {
    columns = int(round_up(candidates.size(), kStretch));
    for (i64 stream = 0, key = candidates.begin; stream < kStreams; ++stream) {
      for (i64 column = stream; column < columns && key < candidates.end; column += kStreams) {
        positions[column] = std::int32_t(key++);
      }
    }
    const BlockCursor start(table, cache.block_size, candidates.begin);
    for_each_tensor(cache, [&](const Paged& tensor, i64* offsets) { fill(tensor, start, offsets); });
  }

  void locate_sifted(const Cache& cache, const Keys& source) {
    const int count = source.list(candidates, positions);
    columns = int(round_up(count, kStretch));
    for (int c = 0; c < columns; ++c) {
      const BlockCursor at(source.table, cache.block_size, positions[std::min(c, count - 1)]);
      for_each_tensor(cache, [&](const Paged& tensor, i64* offsets) { offsets[c] = tensor.offset_of(at); });
    }
  }

  HAL_INLINE void fill(const Paged tensor, BlockCursor at, i64* __restrict offsets) const {
    const i64 count = columns;
    i64 left = candidates.size() - 1, offset = tensor.offset_of(at);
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
