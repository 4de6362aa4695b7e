// The wide kernel's two matrix products, over staged keys and values and a panel of queries.
#pragma once

#include "dispatch.h"
#include "slices.h"

namespace hal {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kWideTile = 128;
// Broadcast operands in a patch of sums that fills the registers.
constexpr int kPatchHeight = kLanes == 16 || kIsNeon ? 8 : 6;

// Turns kLanes numbers of each of kLanes queries into a panel's order, to[number][kPanel].
HAL_INLINE void store_transposed(Vec (&square)[kLanes], float* to) {
  transpose(square);
  HAL_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * kPanel, square[i]);
}

// sums[m][n] += a[m * Across + k * Along] times b[k * kPanel + n * kLanes], for each k up to `depth`.
template <class Math, int Across, int Along, int M, int N>
HAL_INLINE void multiply_patch(const float* a, const float* b, i64 depth, typename Math::Sum (&sums)[M][N]) {
#ifdef HAL_NEON
  // A vector of `a` serves four multiply-adds, one for each of its lanes.
  constexpr int kSteps = Along == 1 ? kLanes : 1;
  for (const float* end = b + depth * kPanel; b != end; a += kSteps * Along, b += kSteps * kPanel) {
    Vec right[kSteps][N];
    HAL_UNROLL
    for (int i = 0; i < kSteps * N; ++i) right[i / N][i % N] = load_floats(b + i / N * kPanel + i % N * kLanes);
    HAL_UNROLL
    for (int first = 0; first < M; first += kLanes) {
      forget_loads();
      Vec left[kSteps];
      HAL_UNROLL
      for (int i = 0; i < kSteps; ++i) left[i] = load_floats(a + (first + i) * Across);
      for_constants<kLanes>([&](auto lane) HAL_LAMBDA {
        HAL_UNROLL
        for (int i = 0; i < kSteps * N; ++i) {
          Vec& sum = sums[first + (Along == 1 ? i / N : lane)][i % N];
          sum = Math::template multiply_add<lane>(left[i / N], right[lane % kSteps][i % N], sum);
        }
      });
    }
  }
#else
  _Pragma("GCC unroll 2") for (const float* end = b + depth * kPanel; b != end; a += Along, b += kPanel) {
    Vec right[N];
    HAL_UNROLL
    for (int n = 0; n < N; ++n) right[n] = load(b + n * kLanes);
    HAL_UNROLL
    for (int m = 0; m < M; ++m) {
      const Vec left = splat(a[m * Across]);
      HAL_UNROLL
      for (int n = 0; n < N; ++n) sums[m][n] = Math::multiply_add(left, right[n], sums[m][n]);
    }
  }
#endif
}

template <class Math, int M, int N>
HAL_INLINE void store_patch(const typename Math::Sum (&sums)[M][N], float* dots) {
  HAL_UNROLL
  for (int m = 0; m < M; ++m) {
    HAL_UNROLL
    for (int n = 0; n < N; ++n) store(dots + m * kPanel + n * kLanes, Math::as_float(sums[m][n]));
  }
}

// Floats between two slices of a staged tile. The spare line keeps the slices of one key in different cache sets.
template <class Math>
constexpr int kStagedSlice = (kWideTile + 2 * kPatchHeight) * Math::kOperands * kLanes + 16;

// Decodes a segment of an even number of rows, of `width` numbers each, into to[slice][pair of rows][operands].
template <class Reader, bool Values>
__attribute__((noinline)) void stage_rows(const char* const* rows, i64 count, const Segment segment, int width,
                                          float* to) {
  constexpr int kPairVectors = 2 * Reader::kOperands;
  to += segment.column / kSlice * kStagedSlice<Reader>;
  for (i64 row = 0; row < count; row += 2, to += kPairVectors * kLanes) {
    const char *const first = rows[row] + segment.byte, *const second = rows[row + 1] + segment.byte;
    for_slices<Reader::kFormat>(segment.dim, width, [&](i64 slice, auto slice_of) HAL_LAMBDA {
      Vec operands[kPairVectors];
      decode_pair<Reader, Values>(slice_of(first), slice_of(second), operands);
      HAL_UNROLL
      for (int i = 0; i < kPairVectors; ++i) store(to + slice * kStagedSlice<Reader> + i * kLanes, operands[i]);
    });
  }
}

// dots[key][kPanel] for M keys and N vectors of queries. keys: [slice][key][operands]. queries: [operand lane][kPanel].
template <class Math, int M, int N>
__attribute__((noinline)) void multiply_keys(const float* keys, const float* queries, int slices, float* dots) {
  constexpr int kDepth = Math::kOperands * kLanes;
  typename Math::Sum sums[M][N] = {};
  for (int slice = 0; slice < slices; ++slice) {
    multiply_patch<Math, kDepth, 1>(keys + slice * kStagedSlice<Math>, queries + slice * kDepth * kPanel, kDepth, sums);
  }
  store_patch<Math>(sums, dots);
}

// dots[query][kPanel] for M queries. queries: [query][kMaxDim]. keys: [operand lane][kPanel].
template <class Math, int M>
__attribute__((noinline)) void multiply_queries(const float* queries, const float* keys, i64 depth, float* dots) {
  typename Math::Sum sums[M][2] = {};
  multiply_patch<Math, kMaxDim, 1>(queries, keys, depth, sums);
  store_patch<Math>(sums, dots);
}

// One slice of M queries' running sums, scaled by keep[m], gains weights[operand][kPanel] times
// values[operand][kSlice].
template <class Math, int M>
__attribute__((noinline)) void sum_values(const float* weights, const float* values, i64 depth, const float* keep,
                                          float* running, i64 stride) {
  Vec sums[kIsNeon ? kPanel : M][2] = {};  // NEON needs a whole panel's sums to keep its pipes busy
  HAL_UNROLL
  for (int m = 0; m < M; ++m)
    __builtin_prefetch(running + m * stride), __builtin_prefetch(running + m * stride + kLanes);
  multiply_patch<Math, 1, kPanel>(weights, values, depth, sums);
  HAL_UNROLL
  for (int m = 0; m < M; ++m) {
    float* const own = running + m * stride;
    store(own, fma(splat(keep[m]), load(own), sums[m][0]));
    store(own + kLanes, fma(splat(keep[m]), load(own + kLanes), sums[m][1]));
  }
}

// The products by an arithmetic's multiply-add. Only they know the order of what is staged within a slice.
template <class Math>
struct VectorProducts {
  // A panel's products begin a multiple of so many keys into the tile.
  static constexpr int kKeyStep = 2;
  // Keys in a patch of dot products with N vectors of queries. It divides kKeyStep, or is at most 2 * kPatchHeight.
  template <int N>
  static constexpr int kPatchKeys = 2 * kPatchHeight / N;

  // Queries in a patch of `select`'s dot products.
  static constexpr int kPatchQueries = kPatchHeight;
  // Whether the products are so fast that waiting for one running maximum would show.
  static constexpr bool kHasTwoPeaks = false;

  // Floats in a slice of a query's operands.
  static int query_depth(const Side&) { return Math::kOperands * kLanes; }
  // May reorder a panel's operands[depth][kPanel], within each slice.
  static void arrange_queries(float*, int /*depth*/) {}

  // `count` is even.
  template <class Reader, bool Values>
  static HAL_INLINE void stage(const char* const* rows, i64 count, const Segment& segment, int width, float* to) {
    stage_rows<Reader, Values>(rows, count, segment, width, to);
  }

  // dots[key][kPanel] for a patch of keys, over so many slices of them and of the queries.
  template <int N>
  static HAL_INLINE void dot_keys(const Side& key, const float* keys, const float* queries, int slices, float* dots) {
    Math::with_key_math(key, [&](auto math) HAL_LAMBDA {
      multiply_keys<decltype(math), kPatchKeys<N>, N>(keys, queries, slices, dots);
    });
  }

  // dots[query][kPanel] for so many queries[query][kMaxDim], and keys that are staged and then transposed.
  static HAL_INLINE void dot_queries(const Side& key, const float* queries, int count, const float* keys, int slices,
                                     float* dots) {
    Math::with_key_math(key, [&](auto math) HAL_LAMBDA {
      with_constant<kPatchQueries>(count, [&](auto rows) HAL_LAMBDA {
        multiply_queries<decltype(math), kIsNeon ? kPatchQueries : rows>(queries, keys,
                                                                         slices * Math::kOperands * kLanes, dots);
      });
    });
  }

  // So many slices of running[query][stride], scaled by keep[query], gain the weights times the values of so many pairs
  // of keys. weights: [pair][operand][kPanel], from `Math::weights_across`. Only the lanes of N vectors are set.
  template <int N, class Between>
  static HAL_INLINE void add_values(const float* weights, const float* values, i64 pairs, int slices, i64 queries,
                                    const float* keep, float* running, i64 stride, const Between& between) {
    const EvenGroups<kPatchHeight> groups(queries);
    for (int slice = 0; slice < slices; ++slice, values += kStagedSlice<Math>, running += kSlice) {
      groups.for_each([&](auto count, i64 query) {
        sum_values<Math, count>(weights + query, values, pairs * Math::kOperands, keep + query,
                                running + query * stride, stride);
        between();
      });
    }
  }

  // How often `add_values` calls `between` for a slice of a whole tile, over all the panels of so many queries.
  static i64 value_patches(i64 queries) { return cdiv(queries, kPatchHeight); }
};

// An arithmetic that has matrix instructions specialises this.
template <class Math>
struct WideProducts : VectorProducts<Math> {};

}  // namespace
}  // namespace hal
