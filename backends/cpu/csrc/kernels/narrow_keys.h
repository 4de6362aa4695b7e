// The narrow kernel's dot products with keys, which it reads straight from the cache.
#pragma once

#include "narrow_product.h"

namespace hal {
namespace {

// A patch of sums fills the registers: up to so many queries, by so many vectors of keys.
constexpr int kKeyPatchQueries = 4;
constexpr int key_vectors_in_patch(int queries, bool decodes_by_table) {
  return queries < 3 || (kLanes == 16 && !decodes_by_table) ? 4 : 2;
}

// Dot products of R queries with a vector of keys from each stream. Each run of four lanes of quads[r] holds parts of
// four keys' sums. Where a vector has two keys, the later ones are in its upper half.
template <class Reader, int R>
HAL_INLINE void dot_streams(const Product& keys, const char* head_rows, const i64* offsets, const float* queries,
                            Fetcher::Pace& pace, Vec (&quads)[R]) {
  constexpr int kVectors = key_vectors_in_patch(R, Reader::kDecodesByTable),
                kLater = (Reader::kKeysInVector - 1) * kStreams;
  const i64 half_floats = keys.row_floats;
  const int dim = keys.dim;
  Vec pairs[R][2];
  HAL_UNROLL
  for (int first = 0; first < kStreams; first += kVectors) {
    typename Reader::Sum sums[R][kVectors] = {};
    const char *rows[kVectors], *later_rows[kVectors];
    HAL_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      rows[k] = head_rows + offsets[first + k], later_rows[k] = head_rows + offsets[first + k + kLater];
    }
    const float* halves = queries;
    for_slices<Reader::kFormat>(dim, dim, [&](i64, auto slice_of) HAL_LAMBDA {
      pace.tick();
      HAL_UNROLL
      for (int half = 0; half < 2; ++half, halves += half_floats) {
        // The compiler drops the work for the other half, which keeps its registers free.
        Vec operands[kVectors][2];
        HAL_UNROLL
        for (int k = 0; k < kVectors; ++k) Reader::key_halves(slice_of(rows[k]), slice_of(later_rows[k]), operands[k]);
        HAL_UNROLL
        for (int r = 0; r < R; ++r) {
          Vec q = Reader::query_operand(halves + r * Reader::kOperands * kLanes / 2);
          if (kVectors > 2) q = in_register(q);
          HAL_UNROLL
          for (int k = 0; k < kVectors; ++k) sums[r][k] = Reader::multiply_add(q, operands[k][half], sums[r][k]);
        }
      }
    });
    HAL_UNROLL
    for (int r = 0; r < R; ++r) {
      HAL_UNROLL
      for (int k = 0; k < kVectors; k += 2)
        pairs[r][(first + k) / 2] = zip_add<1, 4>(Reader::as_float(sums[r][k]), Reader::as_float(sums[r][k + 1]));
    }
  }
  HAL_UNROLL
  for (int r = 0; r < R; ++r) quads[r] = zip_add<2, 4>(pairs[r][0], pairs[r][1]);
}

// Dot products of R queries of one head with the stretch of keys from column `first` on.
template <class Reader, int R>
__attribute__((noinline)) void dot_stretch(const Product& keys, i64 head, i64 query, i64 first, Fetcher& fetcher) {
  constexpr int kColumns = kStreams * Reader::kKeysInVector, kQuads = kKeyStretch / kColumns;
  const char* const rows = keys.rows + head * keys.head_bytes;
  const float* const queries = keys.vectors + head * keys.head_floats + query * Reader::kOperands * kLanes / 2;
  Fetcher::Pace pace(fetcher, R * 2 * key_vectors_in_patch(R, Reader::kDecodesByTable) * Reader::kKeysInVector);
  Vec quads[kQuads][R];
  for (i64 quad = 0; quad < kQuads; ++quad) {
    dot_streams<Reader, R>(keys, rows, keys.offsets + first + quad * kColumns, queries, pace, quads[quad]);
  }
  float* dots = keys.weights + (head * keys.queries + query) * kNarrowTile + first;
  HAL_UNROLL
  for (int r = 0; r < R; ++r, dots += kNarrowTile) {
    if constexpr (Reader::kKeysInVector == 2) {
      store(dots, add_neighbouring_runs(quads[0][r], quads[1][r]));
    } else {
      const Vec own[kQuads] = {quads[0][r], quads[1][r], quads[2][r], quads[3][r]};
      HAL_UNROLL
      for (int c = 0; c < kKeyStretch; c += kLanes) store(dots + c, sum_quads(own + c / kStreams));
    }
  }
}

template <class Reader>
void dot_keys(Reader, const Product& keys, Fetcher& fetcher) {
  const EvenGroups<kKeyPatchQueries> groups(keys.queries);
  for (i64 column = 0; column < keys.columns; column += kKeyStretch) {
    for (i64 head = 0; head < keys.heads; ++head) {
      groups.for_each([&](auto count, i64 query) { dot_stretch<Reader, count>(keys, head, query, column, fetcher); });
    }
  }
}

}  // namespace
}  // namespace hal
