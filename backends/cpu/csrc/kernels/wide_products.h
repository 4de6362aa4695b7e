// The wide kernel's two matrix products, over staged keys and values and a panel of queries.
#pragma once

#include "slices.h"

namespace hal {
namespace {

constexpr int kPanel = 2 * kLanes;
constexpr int kWideTile = 128;
// Broadcast operands in a patch of sums that fills the registers.
constexpr int kPatchHeight = kLanes == 16 ? 8 : 6;

// Turns kLanes numbers of each of kLanes queries into a panel's order, to[number][kPanel].
HAL_INLINE void store_transposed(Vec (&square)[kLanes], float* to) {
  transpose(square);
  HAL_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * kPanel, square[i]);
}

// sums[m][n] += a[m * Across + k * Along] times b[k * kPanel + n * kLanes], for each k up to `depth`.
template <class Math, int Across, int Along, int M, int N>
HAL_INLINE void multiply_patch(const float* a, const float* b, i64 depth, typename Math::Sum (&sums)[M][N]) {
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

// One slice of M queries' running sums, scaled by keep[m], gains weights[operand][kPanel] times
// values[operand][kSlice].
template <class Math, int M>
__attribute__((noinline)) void sum_values(const float* weights, const float* values, i64 depth, const float* keep,
                                          float* running, i64 stride) {
  Vec sums[M][2] = {};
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

}  // namespace
}  // namespace hal
