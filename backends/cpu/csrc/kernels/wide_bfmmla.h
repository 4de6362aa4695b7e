// The wide kernel's products by BFMMLA, which does the work of two BFDOTs.
//
// Its operands are blocks of two rows by four bf16 numbers. It adds the four dot products of one block's rows with the
// other's to a square of sums.
#pragma once

#include "read_bfdot.h"
#include "wide_products.h"

namespace hal {
namespace {

struct BfmmlaMath : BfdotMath {};

// Interleaves two vectors' halves. That turns two rows into two blocks, and two squares into two rows.
HAL_INLINE void zip_halves(Vec (&v)[2]) {
  const Vec low = shuffle<Zip<2, kLanes, 0>>(v[0], v[1]);
  v[1] = shuffle<Zip<2, kLanes, 1>>(v[0], v[1]), v[0] = low;
}

// Turns two lines of a pair of numbers for each of kPanel rows into blocks. It may work in place.
HAL_INLINE void join_lines(const float* first, const float* second, float* blocks) {
  Vec low[2] = {load(first), load(second)}, high[2] = {load(first + kLanes), load(second + kLanes)};
  zip(low), zip(high);
  HAL_UNROLL
  for (int i = 0; i < 4; ++i) store(blocks + i * kLanes, i < 2 ? low[i] : high[i - 2]);
}

// squares[m][n] += the block at a + m * Across times the one at b + n * kLanes.
template <int Across, int M, int N>
HAL_INLINE void multiply_blocks(const float* a, const float* b, Vec (&squares)[M][N]) {
  forget_loads();
  Vec right[N];
  HAL_UNROLL
  for (int n = 0; n < N; ++n) right[n] = load_floats(b + n * kLanes);
  HAL_UNROLL
  for (int m = 0; m < M; ++m) {
    const Vec left = load_floats(a + m * Across);
    HAL_UNROLL
    for (int n = 0; n < N; ++n) {
      asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(squares[m][n]) : "w"(left), "w"(right[n]));
    }
  }
}

template <int M, int N>
HAL_INLINE void squares_to_rows(const Vec (&squares)[M][N], Vec (&rows)[2 * M][N / 2]) {
  HAL_UNROLL
  for (int i = 0; i < M * N; i += 2) {
    const int m = i / N, n = i % N;
    Vec both[2] = {squares[m][n], squares[m][n + 1]};
    zip_halves(both);
    rows[2 * m][n / 2] = both[0], rows[2 * m + 1][n / 2] = both[1];
  }
}

// Within a slice, keys are [pair of keys][half][block], and values [four keys][pair of columns][block].
template <>
struct WideProducts<BfmmlaMath> : VectorProducts<BfmmlaMath> {
  static constexpr int kKeyStep = 4;
  static constexpr bool kHasTwoPeaks = true;

  // To [four elements][pair of queries][block].
  static void arrange_queries(float* operands, int depth) {
    for (float* at = operands; at != operands + depth * kPanel; at += 2 * kPanel) join_lines(at, at + kPanel, at);
  }

  template <class Reader, bool Values>
  static HAL_INLINE void stage(const char* const* rows, i64 count, const Segment& segment, int width, float* to) {
    stage_rows<Reader, Values>(rows, count, segment, width, to);
    arrange_rows<Values>(to + segment.column / kSlice * kStaged, count, slices_in(segment.dim));
  }

  template <int N>
  __attribute__((noinline)) static void dot_keys(const Side&, const float* keys, const float* queries, int slices,
                                                 float* dots) {
    Vec squares[kPatchKeys<N> / 2][2 * N] = {}, rows[kPatchKeys<N>][N];
    for (int slice = 0; slice < slices; ++slice, keys += kStaged, queries += kLanes * kPanel) {
      multiply_blocks<kSlice>(keys, queries, squares);
      multiply_blocks<kSlice>(keys + kLanes, queries + 2 * kPanel, squares);
    }
    squares_to_rows(squares, rows);
    store_patch<BfmmlaMath>(rows, dots);
  }

  template <int N, class Between>
  static HAL_INLINE void add_values(const float* weights, const float* values, i64 pairs, int slices, i64 queries,
                                    const float* keep, float* running, i64 stride, const Between& between) {
    alignas(64) float blocks[kWideTile / 2 * kPanel];
    for (i64 pair = 0; pair < pairs; pair += 2, weights += 2 * kPanel) {
      join_lines(weights, pair + 1 < pairs ? weights + kPanel : kZeros, blocks + pair * kPanel);
    }
    for (int slice = 0; slice < slices; ++slice, values += kStaged, running += kSlice) {
      sum_blocks(blocks, values, cdiv(pairs, 2), queries, keep, running, stride);
      between();
    }
  }

 private:
  static constexpr int kStaged = kStagedSlice<BfmmlaMath>;
  static constexpr float kZeros[kPanel] = {};

  template <bool Values>
  __attribute__((noinline)) static void arrange_rows(float* staged, i64 count, int slices) {
    for (int slice = 0; slice < slices; ++slice, staged += kStaged) {
      for (i64 row = 0; row < count; row += Values ? 4 : 2) {
        float* const at = staged + row * kLanes;
        if constexpr (Values) {
          join_lines(at, row + 2 < count ? at + kSlice : kZeros, at);
        } else {
          Vec both[2] = {load(at), load(at + kLanes)};
          zip_halves(both);
          store(at, both[0]), store(at + kLanes, both[1]);
        }
      }
    }
  }

  __attribute__((noinline)) static void sum_blocks(const float* weights, const float* values, i64 steps, i64 queries,
                                                   const float* keep, float* running, i64 stride) {
    Vec squares[kPanel / 2][kSlice / 2] = {}, sums[kPanel][2];
    for (const float* end = values + steps * 2 * kSlice; values != end; weights += 2 * kPanel, values += 2 * kSlice) {
      multiply_blocks<kLanes>(weights, values, squares);
    }
    squares_to_rows(squares, sums);
    HAL_UNROLL
    for (int i = 0; i < 2 * kPanel; ++i) {
      if (i / 2 == queries) break;
      float* const own = running + i / 2 * stride + i % 2 * kLanes;
      store(own, fma(splat(keep[i / 2]), load(own), sums[i / 2][i % 2]));
    }
  }
};

}  // namespace
}  // namespace hal
