// The narrow kernel's two products, for R queries of one head and one tile. Both read straight from the cache.
#pragma once

#include "narrow_fetch.h"
#include "slices.h"

namespace hal {
namespace {

constexpr int kNarrowGroup = 4;
// As many sums as the registers hold.
constexpr int kKeysAtOnce = kLanes == 16 ? 4 : 2;
constexpr int kSlicesAtOnce = kLanes == 16 ? 2 : 1;

// A tile's rows of one head, at base + offsets[column].
struct TileRows {
  const char* base;
  const i64* offsets;
  int columns, dim;

  TileRows part(int first, int most) const { return {base, offsets + first, std::min(most, columns - first), dim}; }
  i64 key_ticks() const { return columns / kKeysAtOnce * slices_in(dim); }
  i64 value_ticks() const {
    const int together = dim / (kSlicesAtOnce * kSlice);
    return columns / 2 * (together + slices_in(dim) - together * kSlicesAtOnce);
  }
};

// dots[r * kNarrowTile + column] = query r times that key. queries: [operand][R].
template <class Reader, int R>
__attribute__((noinline)) void dot_keys(const float* queries, const TileRows keys, StreamFetcher& shared, float* dots) {
  StreamFetcher fetcher = shared;
  // Each run of four lanes holds a part of the sums of four keys. Adding the runs up later keeps it off the loop's
  // critical path.
  Vec quads[R][kNarrowTile / kStreams];
  for (i64 column = 0; column < keys.columns; column += kStreams) {
    Vec pairs[R][2];
    HAL_UNROLL
    for (int first = 0; first < kStreams; first += kKeysAtOnce) {
      Vec sums[R][kKeysAtOnce] = {};
      const char* rows[kKeysAtOnce];
      HAL_UNROLL
      for (int k = 0; k < kKeysAtOnce; ++k) rows[k] = keys.base + keys.offsets[column + first + k];
      for_slices<Reader::kFormat>(keys.dim, [&](i64 slice, auto slice_of) HAL_LAMBDA {
        fetcher.tick();
        HAL_UNROLL
        for (int k = 0; k < kKeysAtOnce; k += 2) {
          Vec operands[2][Reader::kOperands];
          Reader::keys(slice_of(rows[k]), slice_of(rows[k + 1]), operands);
          HAL_UNROLL
          for (int operand = 0; operand < Reader::kOperands; ++operand) {
            HAL_UNROLL
            for (int r = 0; r < R; ++r) {
              const Vec q = load(queries + ((slice * Reader::kOperands + operand) * R + r) * kLanes);
              sums[r][k] = Reader::multiply_add(q, operands[0][operand], sums[r][k]);
              sums[r][k + 1] = Reader::multiply_add(q, operands[1][operand], sums[r][k + 1]);
            }
          }
        }
      });
      HAL_UNROLL
      for (int r = 0; r < R; ++r) {
        HAL_UNROLL
        for (int k = 0; k < kKeysAtOnce; k += 2) pairs[r][(first + k) / 2] = zip_add<1, 4>(sums[r][k], sums[r][k + 1]);
      }
    }
    HAL_UNROLL
    for (int r = 0; r < R; ++r) quads[r][column / kStreams] = zip_add<2, 4>(pairs[r][0], pairs[r][1]);
  }
  for (i64 spare = keys.columns; spare % kLanes; spare += kStreams) {
    for (int r = 0; r < R; ++r) quads[r][spare / kStreams] = Vec{};
  }
  for (i64 column = 0; column < keys.columns; column += kLanes) {
    HAL_UNROLL
    for (int r = 0; r < R; ++r) store(dots + r * kNarrowTile + column, sum_quads(quads[r] + column / kStreams));
  }
  shared = fetcher;
}

// Adds C slices of every value, starting with slice_of(row), to the sums.
template <class Reader, int R, int C, class SliceOf>
HAL_INLINE void add_value_slices(const float* weights, const TileRows& values, const SliceOf& slice_of,
                                 StreamFetcher& fetcher, float* sums, i64 stride) {
  Vec held[R][2 * C];
  HAL_UNROLL
  for (int i = 0; i < R * 2 * C; ++i) held[i / (2 * C)][i % (2 * C)] = Vec{};
  const auto first = slice_of(values.base);
  for (const i64* offsets = values.offsets; offsets != values.offsets + values.columns; offsets += 2) {
    fetcher.tick();
    HAL_UNROLL
    for (int c = 0; c < C; ++c) {
      Vec operands[Reader::kOperands][2];
      const i64 skip = c * slice_bytes(Reader::kFormat);
      Reader::values(first.moved(offsets[0] + skip), first.moved(offsets[1] + skip), operands);
      HAL_UNROLL
      for (int operand = 0; operand < Reader::kOperands; ++operand) {
        HAL_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec weight = splat(weights[r * kNarrowTile + operand]);
          held[r][2 * c] = Reader::multiply_add(weight, operands[operand][0], held[r][2 * c]);
          held[r][2 * c + 1] = Reader::multiply_add(weight, operands[operand][1], held[r][2 * c + 1]);
        }
      }
    }
    weights += Reader::kOperands;
  }
  HAL_UNROLL
  for (int i = 0; i < R * 2 * C; ++i) {
    float* const at = sums + i / (2 * C) * stride + i % (2 * C) * kLanes;
    store(at, load(at) + held[i / (2 * C)][i % (2 * C)]);
  }
}

// Adds the weighted values to the sums of R queries. Query r's weights are at weights + r * kNarrowTile.
template <class Reader, int R>
__attribute__((noinline)) void add_values(const float* weights, const TileRows values, StreamFetcher& shared,
                                          float* sums, i64 stride) {
  constexpr Format F = Reader::kFormat;
  StreamFetcher fetcher = shared;
  int slice = 0;
  for (; kSlicesAtOnce > 1 && (slice + kSlicesAtOnce) * kSlice <= values.dim; slice += kSlicesAtOnce) {
    const auto slice_of = [&](const char* row) HAL_LAMBDA { return WholeSlice{row + slice * slice_bytes(F)}; };
    add_value_slices<Reader, R, kSlicesAtOnce>(weights, values, slice_of, fetcher, sums + slice * kSlice, stride);
  }
  for_slices<F>(
      values.dim,
      [&](i64 index, auto slice_of) HAL_LAMBDA {
        add_value_slices<Reader, R, 1>(weights, values, slice_of, fetcher, sums + index * kSlice, stride);
      },
      slice);
  shared = fetcher;
}

}  // namespace
}  // namespace hal
