// The narrow kernel's dot products with a bf16 cache, whose keys need no decoding. Two queries share a vector, and
// half a slice of a key is broadcast to both, which takes fewer instructions than joining two keys.
#pragma once

#include "narrow_keys.h"
#include "read_bf16.h"

namespace hal {
namespace {

// A patch of sums fills the registers: up to so many pairs of queries, by so many keys.
constexpr int kPatchPairs = 6;
constexpr int keys_beside(int pairs) { return pairs <= 2 ? 8 : 4; }

// Dot products of N pairs of queries with the keys of so many columns. Each run of four lanes of a quad holds parts of
// four keys' sums, and the second query's are in its upper half.
template <int N, int Columns>
HAL_INLINE void dot_pairs_with_columns(const Product& keys, const char* head_rows, const i64* offsets,
                                       const float* queries, Fetcher::Pace& pace, Vec (*quads)[N]) {
  constexpr i64 kHalfBytes = kVectorBytes / 2;
  const i64 half_floats = keys.row_floats, row_bytes = keys.row_bytes;
  Vec sums[N][Columns] = {};
  const char* rows[Columns];
  HAL_UNROLL
  for (int k = 0; k < Columns; ++k) rows[k] = head_rows + offsets[k];
  const auto add_half_slice = [&](const auto& broadcast) HAL_LAMBDA {
    Vec q[N];
    HAL_UNROLL
    for (int n = 0; n < N; ++n) q[n] = in_register(load(queries + n * kLanes));
    HAL_UNROLL
    for (int k = 0; k < Columns; ++k) {
      const Vec key = broadcast(rows[k]);
      HAL_UNROLL
      for (int n = 0; n < N; ++n) sums[n][k] = dot_pairs(q[n], key, sums[n][k]);
    }
    queries += half_floats;
  };
  i64 byte = 0;
  for (const i64 last = row_bytes - kHalfBytes; byte <= last; byte += kHalfBytes) {
    pace.tick();
    add_half_slice([&](const char* row) HAL_LAMBDA { return broadcast_half(row + byte); });
  }
  if (byte < row_bytes) {
    add_half_slice([&](const char* row)
                       HAL_LAMBDA { return _mm512_maskz_broadcast_f32x4(0x0F0F, load<__m128>(row + byte)); });
  }
  HAL_UNROLL
  for (int k = 0; k < Columns; k += 4) {
    HAL_UNROLL
    for (int n = 0; n < N; ++n) {
      const Vec* four = sums[n] + k;
      quads[k / 4][n] = zip_add<2, 4>(zip_add<1, 4>(four[0], four[1]), zip_add<1, 4>(four[2], four[3]));
    }
  }
}

// Dot products of N pairs of queries of one head with the stretch of keys from column `first` on. The last pair may
// lack its second query.
template <int N>
__attribute__((noinline)) void dot_pairs_with_stretch(const Product& keys, i64 head, i64 query, i64 first,
                                                      Fetcher& fetcher) {
  constexpr int kColumns = keys_beside(N);
  const char* const rows = keys.rows + head * keys.head_bytes;
  const float* const queries = keys.vectors + head * keys.head_floats + query * kLanes / 2;
  const i64 count = std::min<i64>(2 * N, keys.queries - query);
  Fetcher::Pace pace(fetcher, count * kColumns);
  Vec quads[kKeyStretch / 4][N];
  for (i64 column = 0; column < kKeyStretch; column += kColumns) {
    dot_pairs_with_columns<N, kColumns>(keys, rows, keys.offsets + first + column, queries, pace, quads + column / 4);
  }
  float* const dots = keys.weights + (head * keys.queries + query) * kNarrowTile + first;
  HAL_UNROLL
  for (int n = 0; n < N; ++n) {
    const Vec early = add_neighbouring_runs(quads[0][n], quads[1][n]),
              late = add_neighbouring_runs(quads[2][n], quads[3][n]);
    store(dots + 2 * n * kNarrowTile, shuffle<Unzip<4, 0>>(early, late));
    if (n + 1 < N || count == 2 * N) store(dots + (2 * n + 1) * kNarrowTile, shuffle<Unzip<4, 1>>(early, late));
  }
}

inline void dot_keys(Bf16Reader<Format::bfloat16>, const Product& keys, Fetcher& fetcher) {
  const EvenGroups<kPatchPairs> groups(cdiv(keys.queries, 2));
  for (i64 column = 0; column < keys.columns; column += kKeyStretch) {
    for (i64 head = 0; head < keys.heads; ++head) {
      groups.for_each(
          [&](auto count, i64 pair) { dot_pairs_with_stretch<count>(keys, head, 2 * pair, column, fetcher); });
    }
  }
}

}  // namespace
}  // namespace hal
