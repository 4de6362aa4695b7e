// The narrow kernel's dot products with keys.
#pragma once

#include "narrow_product.h"

namespace hal {
namespace {

// So much of one head's keys stays in L1 while it meets every query.
constexpr i64 kKeyStepBytes = 16 << 10;

// The sums of R vectors of queries with N vectors of keys, whose lanes are still apart.
template <class Reader, bool Fetches, int R, int N>
HAL_INLINE void dot_patch(const Product& keys, const char* head_rows, const i64* offsets, const float* queries,
                          FetchWindow window, typename Reader::Sum (&sums)[R][N]) {
  constexpr int kKeys = Reader::kKeysInVector, kRowFloats = Reader::kQueryFloats * Reader::kQueriesInVector;
  // Decoding takes registers, so it serves two vectors at a time.
  constexpr int kAtOnce = Reader::kSpareRegisters ? 2 : N;
  // Each part loads its keys again, unless the parts share their bytes and there are registers to keep those in.
  constexpr bool kReloads = !Reader::kSpareRegisters &&
                            !(kIsNeon && Reader::kFormat != Format::float32 && R * N * kSumRegisters<Reader> <= 16);
  const char* rows[N][kKeys];
  HAL_UNROLL
  for (int i = 0; i < N * kKeys; ++i) rows[i % N][i / N] = head_rows + offsets[i];
  const i64 stride = keys.stride;
  constexpr bool kCountsBytes = !std::is_same_v<typename Reader::Sum, Vec>;
  for_slices<Reader::kFormat, kCountsBytes>(keys.dim, keys.dim, [&](i64, auto slice_of) HAL_LAMBDA {
    if (Fetches) window.fetch();
    const float* const first_part = queries;
    for_constants<N / kAtOnce>([&](auto index) HAL_LAMBDA {
      forget_loads();
      queries = first_part;
      HAL_UNROLL
      for (int part = 0; part < Reader::kParts; ++part, queries = opaque(queries + stride)) {
        if (Reader::kQueriesInVector == 2 && part && !slice_of(rows[0][0]).has(kVectorBytes / 2)) break;
        const auto query = [&](int r) HAL_LAMBDA { return Reader::query_operand(queries + r * kRowFloats); };
        const auto key = [&](int n) HAL_LAMBDA {
          auto& own = rows[index * kAtOnce + n];
          if (kReloads) own[0] = opaque(own[0]);
          return Reader::key_operand(slice_of(own[0]), slice_of(own[kKeys - 1]), part);
        };
        add_outer_product<Reader, index * kAtOnce, kAtOnce>(sums, query, key);
      }
    });
  });
}

// Each run of four lanes of the result holds parts of the sums of the four vectors.
template <class Reader>
HAL_INLINE Vec quad_of(const typename Reader::Sum* sums) {
#ifdef HAL_NEON
  return Reader::as_float(add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3])));
#else
  return Reader::as_float(zip_add<2, 4>(zip_add<1, 4>(sums[0], sums[1]), zip_add<1, 4>(sums[2], sums[3])));
#endif
}

// Turns a stretch's quads into the dot products of one vector's queries. The second of those may be `missing`.
template <class Reader>
HAL_INLINE void add_quads(const Vec* quads, bool missing, float* dots) {
  if constexpr (Reader::kKeysInVector == 2) {
    store(dots, add_neighbouring_runs(quads[0], quads[1]));
  } else if constexpr (Reader::kQueriesInVector == 2) {
    const Vec early = add_neighbouring_runs(quads[0], quads[1]), late = add_neighbouring_runs(quads[2], quads[3]);
    store(dots, shuffle<Unzip<4, 0>>(early, late));
    if (!missing) store(dots + kNarrowTile, shuffle<Unzip<4, 1>>(early, late));
  } else {
    HAL_UNROLL
    for (int column = 0; column < kStretch; column += kLanes) store(dots + column, sum_quads(quads + column / 4));
  }
}

// The dot products of R vectors of queries, from `query` on. Each patch meets every head before the next one does.
template <class Reader, int R>
__attribute__((noinline)) void dot_rows(const Product& keys, i64 query, Fetcher& fetcher) {
  using Sum = typename Reader::Sum;
  constexpr int kQueries = Reader::kQueriesInVector, kKeys = Reader::kKeysInVector, kVectors = kStretch / kKeys;
  constexpr int N = patch_width<Reader>(R);
  // With more queries, the bursts between patches are small. Two keys in a vector leave no registers for addresses.
  constexpr bool kFetches = R * kQueries <= 6 && kKeys == 1 && fetches_within(N * slice_bytes(Reader::kFormat));
  const i64 count = std::min<i64>(R * kQueries, keys.queries - query), work = count * kKeys * keys.dim * keys.work;
  const Turns turns = kFetches ? Turns(slices_in(keys.dim)) : Turns();
  for (i64 column = keys.columns.begin; column < keys.columns.end; column += kStretch) {
    // A patch leaves quads, or its sums if it is too narrow for that.
    std::conditional_t<N >= 4, Vec[kVectors / 4], Sum[kVectors]> held[kRoundHeads][R];
    const auto multiply = [&](auto width, i64 begin, i64 end) HAL_LAMBDA {
      for (i64 first = begin; first < end; first = opaque(first + width)) {
        const char* rows = keys.rows;
        const float* queries = keys.vectors + query * Reader::kQueryFloats;
        i64 head = 0;
        do {
          const FetchWindow window = fetcher.advance(width * work, turns);
          Sum sums[R][width] = {};
          dot_patch<Reader, kFetches>(keys, rows, keys.offsets + column + first * kKeys, queries, window, sums);
          HAL_UNROLL
          for (int r = 0; r < R; ++r) {
            if constexpr (N >= 4) {
              held[head][r][first >> 2] = quad_of<Reader>(sums[r]);
              if constexpr (N == 8) held[head][r][(first >> 2) + 1] = quad_of<Reader>(sums[r] + 4);
            } else {
              HAL_UNROLL
              for (int n = 0; n < decltype(width)::value; ++n) held[head][r][first + n] = sums[r][n];
            }
          }
          rows += keys.head_bytes, queries += keys.head_floats;
        } while (++head < keys.heads);
      }
    };
    // Patches of three leave four keys over.
    multiply(std::integral_constant<int, N>(), 0, N == 3 ? kVectors - 4 : kVectors);
    if constexpr (N == 3) multiply(std::integral_constant<int, 2>(), kVectors - 4, kVectors);
    for (i64 head = 0; head < keys.heads; ++head) {
      float* dots = keys.weights + (head * keys.queries + query) * kNarrowTile + column;
      for (i64 r = 0; r < R; r = opaque(r + 1), dots += kQueries * kNarrowTile) {
        Vec quads[kVectors / 4];
        HAL_UNROLL
        for (int i = 0; i < kVectors / 4; ++i) {
          if constexpr (N >= 4) quads[i] = held[head][r][i];
          if constexpr (N < 4) quads[i] = quad_of<Reader>(held[head][r] + 4 * i);
        }
        add_quads<Reader>(quads, (r + 1) * kQueries > count, dots);
      }
    }
  }
}

template <class Reader>
void dot_keys(const Product& keys, Fetcher& fetcher) {
  constexpr int kQueries = Reader::kQueriesInVector, kRows = kPatchRows<Reader>;
  const i64 rows = cdiv(keys.queries, kQueries);
  if (rows <= kRows && !decodes_once<Reader>(keys)) {
    return with_constant<kRows>(int(rows), [&](auto count) { dot_rows<Reader, count>(keys, 0, fetcher); });
  }
  const i64 slice = decodes_once<Reader>(keys) ? Reader::kOperands * kVectorBytes : slice_bytes(Reader::kFormat);
  const i64 stretches = keys.heads > 1 ? 1 : std::max<i64>(kKeyStepBytes / (kStretch * slices_in(keys.dim) * slice), 1);
  const EvenGroups<kRows> groups(rows);
  for_each_step(keys, stretches * kStretch, [&](i64 head, Span columns) {
    const Product part = keys.part(head, columns);
    if (!decodes_once<Reader>(keys)) {
      groups.for_each([&](auto count, i64 row) { dot_rows<Reader, count>(part, row * kQueries, fetcher); });
    } else if constexpr (kCanDecodeOnce<Reader>) {
      alignas(64) float memory[kStretch * kMaxDim / 2 * Reader::kOperands];
      i64 offsets[kNarrowTile];
      dot_keys<typename Reader::DecodedKeys>(decoded<Reader, false>(part, {0, keys.dim}, memory, offsets), fetcher);
    }
  });
}

}  // namespace
}  // namespace hal
