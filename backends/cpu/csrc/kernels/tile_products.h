// The wide kernel's products in AMX's tiles. Staged keys and values and a panel's queries already have the order that
// tiles need, so only the weights are transposed.
#pragma once

#include "../tiles.h"
#include "wide_products.h"

namespace hal {
namespace {

// Every tile has so many rows of one vector.
constexpr int kTileRows = 16;
constexpr int kTileFloats = kTileRows * kLanes;

struct alignas(64) TileConfig {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};

  constexpr TileConfig() {
    for (int tile = 0; tile < 8; ++tile) row_bytes[tile] = kVectorBytes, rows[tile] = kTileRows;
  }
};
constexpr TileConfig kTileConfig;

// Configures this thread's tiles while it lives. Between our calls they are oneDNN's, in shapes of its own.
struct ConfiguredTiles {
  ConfiguredTiles() { tiles::ldtilecfg(kTileConfig); }
  ~ConfiguredTiles() { tiles::tilerelease(); }
  ConfiguredTiles(const ConfiguredTiles&) = delete;
};

// One side of a product. In floats: the distances between its rows, and between the tiles of two steps in depth.
// Staged rows are `Streamed`: they do not fit in the first-level cache, and should not push the rest out of it.
template <bool Streamed>
struct Factor {
  const float* data;
  i64 row, step;

  template <int Tile>
  HAL_INLINE void load(i64 at) const {
    Streamed ? tiles::tileloaddt1<Tile>(data + at, 4 * row) : tiles::tileloadd<Tile>(data + at, 4 * row);
  }
};

// M by N tiles of sums, from tile 0 on. Tiles 4 and 5 hold the left factor, and 6 and 7 the right one.
template <int M, int N>
struct TileSums {
  static HAL_INLINE void clear() {
    for_constants<M * N>([](auto tile) HAL_LAMBDA { tiles::tilezero<decltype(tile)::value>(); });
  }
  static HAL_INLINE void load(const float* from, i64 row) {
    for_constants<M * N>(
        [&](auto tile) HAL_LAMBDA { tiles::tileloadd<decltype(tile)::value>(from + corner(tile, row), 4 * row); });
  }
  static HAL_INLINE void store(float* to, i64 row) {
    for_constants<M * N>([&](auto tile)
                             HAL_LAMBDA { tiles::tilestored<decltype(tile)::value>(to + corner(tile, row), 4 * row); });
  }

  // Tiles are not renamed, so each load comes as long after its tile's last use as it can.
  template <class Left, class Right, class Between>
  static HAL_INLINE void add(Left left, Right right, i64 steps, const Between& between) {
    for (; steps; --steps, left.data += left.step, right.data += right.step) {
      left.template load<4>(0);
      right.template load<6>(0);
      tiles::tdpbf16ps<0, 4, 6>();
      if constexpr (N == 2) right.template load<7>(kLanes), tiles::tdpbf16ps<1, 4, 7>();
      if constexpr (M == 2) left.template load<5>(kTileRows * left.row), tiles::tdpbf16ps<N, 5, 6>();
      if constexpr (M == 2 && N == 2) tiles::tdpbf16ps<3, 5, 7>();
      between();
    }
  }

 private:
  static constexpr i64 corner(int tile, i64 row) { return tile / N * kTileRows * row + tile % N * kLanes; }
};

// Products take whole tiles. A spare row or column reaches only its own sums, which are never used. But spare keys lie
// along the depth of the values' product, so both their weights and their values are zeros.
template <class Math>
struct TileProducts {
  static constexpr int kKeyStep = 2 * kTileRows, kPatchQueries = 2 * kTileRows;
  template <int N>
  static constexpr int kPatchKeys = kKeyStep;
  static constexpr bool kHasTwoPeaks = true;

  // An integer query is the sum of two bf16 ones, whose slices take turns.
  static int query_terms(const Side& key) { return key.is_rotated_integers() ? 2 : 1; }
  static int query_depth(const Side& key) { return query_terms(key) * kLanes; }
  static void arrange_queries(float*, int) {}

  template <class Reader, bool Values>
  static HAL_INLINE void stage(const char* const* rows, i64 count, const Segment& segment, int width, float* to) {
    stage_rows<Reader, Values>(rows, count, segment, width, to);
    if (Values) clear_spare_values(to + segment.column / kSlice * kStagedSlice<Math>, slices_in(segment.dim), count);
  }

  template <int N>
  __attribute__((noinline)) static void dot_keys(const Side& key, const float* keys, const float* queries, int slices,
                                                 float* dots) {
    using Sums = TileSums<2, N>;
    Sums::clear();
    for (int term = 0; term < query_terms(key); ++term) {
      Sums::add(Factor<true>{keys, kLanes, kStagedSlice<Math>},
                Factor<false>{queries + term * kLanes * kPanel, kPanel, query_depth(key) * kPanel}, slices, [] {});
    }
    Sums::store(dots, kPanel);
  }

  // It reads whole tiles of queries.
  __attribute__((noinline)) static void dot_queries(const Side& key, const float* queries, int count, const float* keys,
                                                    int slices, float* dots) {
    with_constant<2>(int(cdiv(count, kTileRows)), [&](auto height) HAL_LAMBDA {
      using Sums = TileSums<decltype(height)::value, 2>;
      Sums::clear();
      for (int term = 0; term < query_terms(key); ++term) {
        Sums::add(Factor<false>{queries + term * kLanes, kMaxDim, query_depth(key)},
                  Factor<false>{keys, kPanel, kLanes * kPanel}, slices, [] {});
      }
      Sums::store(dots, kPanel);
    });
  }

  // `running` must have room for whole tiles of queries.
  template <int N, class Between>
  static HAL_INLINE void add_values(const float* weights, const float* values, i64 pairs, int slices, i64 queries,
                                    const float* keep, float* running, i64 stride, const Between& between) {
    using Sums = TileSums<N, 2>;
    rescale(running, stride, slices, queries, keep);
    const i64 steps = cdiv(pairs, kLanes);
    alignas(64) float by_query[kWideTile / kKeyStep * N * kTileFloats];
    for (int n = 0; n < N; ++n) transpose_weights(weights + n * kLanes, pairs, by_query + n * kTileFloats, N);
    for (int slice = 0; slice < slices; ++slice, values += kStagedSlice<Math>, running += kSlice) {
      Sums::load(running, stride);
      Sums::add(Factor<false>{by_query, kLanes, N * kTileFloats}, Factor<true>{values, kSlice, kTileRows * kSlice},
                steps, between);
      Sums::store(running, stride);
    }
  }

  static i64 value_patches(i64 queries) { return cdiv(queries, kPanel) * (kWideTile / kKeyStep); }

 private:
  __attribute__((noinline)) static void clear_spare_values(float* values, int slices, i64 count) {
    const i64 spare = round_up(count, kKeyStep) - count;
    for (int slice = 0; spare && slice < slices; ++slice) {
      std::memset(values + slice * kStagedSlice<Math> + count * kLanes, 0, spare * kVectorBytes);
    }
  }

  // After the first few tiles, few queries find a new peak.
  __attribute__((noinline)) static void rescale(float* running, i64 stride, int slices, i64 queries,
                                                const float* keep) {
    std::uint32_t changed = 0;
    for (int query = 0; query < queries; ++query) changed |= std::uint32_t(keep[query] != 1) << query;
    for (; changed; changed &= changed - 1) {
      const int query = __builtin_ctz(changed);
      const Vec factor = splat(keep[query]);
      float* own = running + query * stride;
      for (int i = 0; i < 2 * slices; ++i, own += kLanes) store(own, load(own) * factor);
    }
  }

  // From one vector of weights[pair][kPanel] to a tile [query][pair] for each step. Those lie so many tiles apart.
  __attribute__((noinline)) static void transpose_weights(const float* weights, i64 pairs, float* to, int apart) {
    for (; pairs > 0; pairs -= kLanes, weights += kLanes * kPanel, to += apart * kTileFloats) {
      Vec square[kLanes];
      HAL_UNROLL
      for (int pair = 0; pair < kLanes; ++pair) square[pair] = pair < pairs ? load(weights + pair * kPanel) : Vec{};
      transpose(square);
      HAL_UNROLL
      for (int query = 0; query < kLanes; ++query) store(to + query * kLanes, square[query]);
    }
  }
};

}  // namespace
}  // namespace hal
