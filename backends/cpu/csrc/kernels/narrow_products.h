// The narrow kernel's two products, for R rows of one head and one tile. Both read straight from the cache.
#pragma once

#include "chunks.h"
#include "narrow_fetch.h"

namespace hal {
namespace {

constexpr int kNarrowGroup = 4;
// As many sums as the registers hold.
constexpr int kKeysAtOnce = kLanes == 16 ? 4 : 2;
constexpr int kChunksAtOnce = kLanes == 16 ? 2 : 1;

// A tile's rows of one head, at base + offsets[column].
struct TileRows {
  const char* base;
  const i64* offsets;
  int columns, dim;

  TileRows part(int first, int most) const { return {base, offsets + first, std::min(most, columns - first), dim}; }
  i64 key_ticks() const { return columns / kKeysAtOnce * chunks_in(dim); }
  i64 value_ticks() const {
    const int together = dim / (kChunksAtOnce * kChunk);
    return columns / 2 * (together + chunks_in(dim) - together * kChunksAtOnce);
  }
};

// dots[r * kNarrowTile + column] = query r times that key. queries: [operand][R].
template <class Reader, int R>
__attribute__((noinline)) void dot_keys(const float* queries, const TileRows keys, StreamFetcher& shared, float* dots) {
  StreamFetcher fetcher = shared;
  for (i64 column = 0; column < keys.columns; column += kStreams) {
    Vec pairs[R][2];
    HAL_UNROLL
    for (int first = 0; first < kStreams; first += kKeysAtOnce) {
      Vec sums[R][kKeysAtOnce] = {};
      const char* rows[kKeysAtOnce];
      HAL_UNROLL
      for (int k = 0; k < kKeysAtOnce; ++k) rows[k] = keys.base + keys.offsets[column + first + k];
      for_chunks<Reader::kFormat>(keys.dim, [&](i64 chunk, auto chunk_of) HAL_LAMBDA {
        fetcher.tick();
        HAL_UNROLL
        for (int k = 0; k < kKeysAtOnce; k += 2) {
          Vec operands[2][Reader::kSteps];
          Reader::keys(chunk_of(rows[k]), chunk_of(rows[k + 1]), operands);
          HAL_UNROLL
          for (int step = 0; step < Reader::kSteps; ++step) {
            HAL_UNROLL
            for (int r = 0; r < R; ++r) {
              const Vec q = load(queries + ((chunk * Reader::kSteps + step) * R + r) * kLanes);
              sums[r][k] = Reader::multiply_add(q, operands[0][step], sums[r][k]);
              sums[r][k + 1] = Reader::multiply_add(q, operands[1][step], sums[r][k + 1]);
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
    store_sums(pairs, dots + column, kNarrowTile);
  }
  shared = fetcher;
}

// Adds C chunks of every value, starting with chunk_of(row), to the sums.
template <class Reader, int R, int C, class ChunkOf>
HAL_INLINE void add_value_chunks(const float* weights, const TileRows& values, const ChunkOf& chunk_of,
                                 StreamFetcher& fetcher, float* sums, i64 stride) {
  Vec held[R][2 * C];
  HAL_UNROLL
  for (int i = 0; i < R * 2 * C; ++i) held[i / (2 * C)][i % (2 * C)] = Vec{};
  const auto first = chunk_of(values.base);
  for (const i64* offsets = values.offsets; offsets != values.offsets + values.columns; offsets += 2) {
    fetcher.tick();
    HAL_UNROLL
    for (int c = 0; c < C; ++c) {
      Vec operands[Reader::kSteps][2];
      const i64 skip = c * chunk_bytes(Reader::kFormat);
      Reader::values(first.moved(offsets[0] + skip), first.moved(offsets[1] + skip), operands);
      HAL_UNROLL
      for (int step = 0; step < Reader::kSteps; ++step) {
        HAL_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec weight = splat(weights[r * kNarrowTile + step]);
          held[r][2 * c] = Reader::multiply_add(weight, operands[step][0], held[r][2 * c]);
          held[r][2 * c + 1] = Reader::multiply_add(weight, operands[step][1], held[r][2 * c + 1]);
        }
      }
    }
    weights += Reader::kSteps;
  }
  HAL_UNROLL
  for (int i = 0; i < R * 2 * C; ++i) {
    float* const at = sums + i / (2 * C) * stride + i % (2 * C) * kLanes;
    store(at, load(at) + held[i / (2 * C)][i % (2 * C)]);
  }
}

// Adds the weighted values to R rows of sums. Row r's weights are at weights + r * kNarrowTile.
template <class Reader, int R>
__attribute__((noinline)) void add_values(const float* weights, const TileRows values, StreamFetcher& shared,
                                          float* sums, i64 stride) {
  constexpr Format F = Reader::kFormat;
  StreamFetcher fetcher = shared;
  int chunk = 0;
  for (; kChunksAtOnce > 1 && (chunk + kChunksAtOnce) * kChunk <= values.dim; chunk += kChunksAtOnce) {
    const auto chunk_of = [&](const char* row) HAL_LAMBDA { return WholeChunk{row + chunk * chunk_bytes(F)}; };
    add_value_chunks<Reader, R, kChunksAtOnce>(weights, values, chunk_of, fetcher, sums + chunk * kChunk, stride);
  }
  for_chunks<F>(
      values.dim,
      [&](i64 index, auto chunk_of) HAL_LAMBDA {
        add_value_chunks<Reader, R, 1>(weights, values, chunk_of, fetcher, sums + index * kChunk, stride);
      },
      chunk);
  shared = fetcher;
}

}  // namespace
}  // namespace hal
