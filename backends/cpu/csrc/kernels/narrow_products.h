// The narrow kernel's two inner loops. Each reads rows straight from the cache, and while it does, prefetches
// as many rows that are needed later.
#pragma once

#include "chunks.h"

namespace hal {
namespace {

constexpr int kStreams = 4;
// Keys in one visit to a head.
constexpr int kVisit = 2 * kStreams;
constexpr int kNarrowTile = 64;

// Rows at base + offsets[i].
struct RowList {
  const char* base;
  const i64* offsets;

  HAL_INLINE const char* operator[](int i) const { return base + offsets[i]; }
};

template <Format F, int Count>
HAL_INLINE void prefetch_chunk(const RowList& rows, i64 chunk) {
  if (chunk_bytes(F) < 64 && chunk * chunk_bytes(F) % 64) return;
  HAL_UNROLL
  for (int i = 0; i < Count; ++i) {
    __builtin_prefetch(rows[i] + chunk * chunk_bytes(F), 0, 2);
    if (chunk_bytes(F) > 64) __builtin_prefetch(rows[i] + chunk * chunk_bytes(F) + 64, 0, 2);
  }
}

// dots[r * kNarrowTile + k] = query r times key k, for R queries and kStreams keys.
template <class Reader, int R>
HAL_INLINE void dot_keys(const float* queries, i64 query_stride, RowList keys, RowList ahead, int dim, float* dots) {
  Vec sums[R][kStreams] = {};
  const char* rows[kStreams] = {keys[0], keys[1], keys[2], keys[3]};
  for_chunks<Reader::kFormat>(dim, [&](i64 chunk, auto chunk_of) HAL_LAMBDA {
    prefetch_chunk<Reader::kFormat, kStreams>(ahead, chunk);
    HAL_UNROLL
    for (int k = 0; k < kStreams; k += 2) {
      Vec operands[2][Reader::kSteps];
      Reader::keys(chunk_of(rows[k]), chunk_of(rows[k + 1]), operands);
      HAL_UNROLL
      for (int step = 0; step < Reader::kSteps; ++step) {
        HAL_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec q = load(queries + r * query_stride + (chunk * Reader::kSteps + step) * kLanes);
          sums[r][k] = Reader::multiply_add(q, operands[0][step], sums[r][k]);
          sums[r][k + 1] = Reader::multiply_add(q, operands[1][step], sums[r][k + 1]);
        }
      }
    }
  });
  store_sums(sums, dots, kNarrowTile);
}

// Adds kVisit values to each of R rows of sums. Row r's weights are at weights + r * kNarrowTile.
template <class Reader, int R>
HAL_INLINE void add_values(const float* weights, RowList values, RowList ahead, int dim, float* sums, i64 stride) {
  const char* rows[kVisit];
  HAL_UNROLL
  for (int k = 0; k < kVisit; ++k) rows[k] = values[k];
  for_chunks<Reader::kFormat>(dim, [&](i64 chunk, auto chunk_of) HAL_LAMBDA {
    prefetch_chunk<Reader::kFormat, kVisit>(ahead, chunk);
    float* const at = sums + chunk * kChunk;
    Vec held[R][2];
    HAL_UNROLL
    for (int r = 0; r < R; ++r) held[r][0] = load(at + r * stride), held[r][1] = load(at + r * stride + kLanes);
    HAL_UNROLL
    for (int pair = 0; pair < kVisit / 2; ++pair) {
      Vec operands[Reader::kSteps][2];
      Reader::values(chunk_of(rows[2 * pair]), chunk_of(rows[2 * pair + 1]), operands);
      HAL_UNROLL
      for (int step = 0; step < Reader::kSteps; ++step) {
        HAL_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec weight = splat(weights[r * kNarrowTile + pair * Reader::kSteps + step]);
          held[r][0] = Reader::multiply_add(weight, operands[step][0], held[r][0]);
          held[r][1] = Reader::multiply_add(weight, operands[step][1], held[r][1]);
        }
      }
    }
    HAL_UNROLL
    for (int r = 0; r < R; ++r) store(at + r * stride, held[r][0]), store(at + r * stride + kLanes, held[r][1]);
  });
}

}  // namespace
}  // namespace hal
