// The narrow kernel's dot products with int8 keys in integer arithmetic, which spares it decoding them.
//
// A bf16 query becomes 16-bit integers times a power of two. That is exact, except for elements far below its largest.
// So each query has a largest key scale up to which no logit can move by more than kHarmlessError. With a tile that
// holds a larger scale, that query takes the usual product.
#pragma once

#include "narrow_keys.h"
#include "query.h"
#include "read_integers.h"

namespace hal {
namespace {

inline void dot_integer_keys([[maybe_unused]] const Product& keys, [[maybe_unused]] Fetcher& fetcher) {
#if HAL_LANES > 4
  dot_keys(IntegerReader(), keys, fetcher);
#endif
}

// A unit's queries as integers, in a thread's scratch memory.
class IntegerQueries {
 public:
  // Which of a pass's queries take the integer product.
  struct Choice {
    bool fits[kUnitQueries];  // [head][query]
    bool any = false, all = false;
  };

  static bool serve(const Call& call) {
    return kHasIntegerReader && call.cache.key.format == Format::int8 && call.dtype == Format::bfloat16;
  }

  static i64 floats(const Cache& cache, i64 queries) { return queries * (halves(cache) * 2 * kHalfFloats + 2); }

  IntegerQueries(const Call& call, const Unit& unit, float* dots, float* memory)
      : call(call),
        unit(unit),
        half_floats((unit.queries | 1) * kHalfFloats),
        head_floats(halves(call.cache) * half_floats),
        dots(dots),
        operands(memory),
        steps(operands + unit.heads * head_floats),
        largest_scales(steps + unit.heads * unit.queries) {}

  // `row` and `scale` are what a QueryReader gave.
  void pack(i64 head, i64 query, float* row, LogitScale scale) const {
    const int dim = call.cache.key.dim, padded = int(round_up(dim, IntegerReader::kElements));
    std::fill(row + dim, row + padded, 0);

    // The largest element gets 15 bits. A query that is not finite leaves an error that is NaN, and never fits.
    const int exponent = std::clamp(std::ilogb(largest_magnitude(row, padded)), -100, 127) - 14;
    const float step = std::ldexp(1.f, exponent);
    alignas(64) std::int32_t integers[kMaxDim];
    Vec errors{};
    for (int column = 0; column < padded; column += kLanes) {
      const Vec exact = load(row + column) / step, rounded = exact + kRounder;
      errors += abs(exact - (rounded - kRounder));
      store(reinterpret_cast<float*>(integers + column), rounded);
    }
    for (int half = 0; half < halves(call.cache); ++half) {
      auto* const to =
          reinterpret_cast<std::int16_t*>(operands + head * head_floats + half * half_floats + query * kHalfFloats);
      const std::int32_t* const first = integers + half / 2 * IntegerReader::kElements + half % 2;
      for (int i = 0; i < IntegerReader::kElements / 2; ++i) to[i] = std::int16_t(first[2 * i]);
    }
    const float worst_error = sum_of_lanes(errors) * step * kLargestKey * std::abs(scale.early) * std::abs(scale.late);
    steps[head * unit.queries + query] = step;
    largest_scales[head * unit.queries + query] = kHarmlessError / worst_error;
  }

  void choose(const Pass& pass, i64 heads, Span queries, Choice& choice) const {
    i64 index = 0, fitting = 0;
    for (i64 head = pass.head; head < pass.head + heads; ++head) {
      const float scale = largest_scale(*pass.tile, unit.first_head + head);
      const float* const limits = largest_scales + head * unit.queries;
      for (i64 query = queries.begin; query < queries.end; ++query)
        fitting += choice.fits[index++] = scale <= limits[query];
    }
    choice.any = fitting, choice.all = fitting == index;
  }

  // The integer product that stands in for the usual one.
  Product product(Product keys, const Pass& pass, Span queries) const {
    keys.dim = keys.dim * 8 / bits_of(IntegerReader::kFormat);
    keys.weights = dots;
    keys.vectors = operands + pass.head * head_floats + queries.begin * kHalfFloats;
    keys.head_floats = head_floats, keys.row_floats = half_floats;
    return keys;
  }

  // Puts its results in the usual product's place, for the queries that fit.
  void deliver(const Product& usual, const Pass& pass, Span queries, const Choice& choice) const {
    for (i64 head = pass.head, index = 0; head < pass.head + usual.heads; ++head) {
      for (i64 query = queries.begin; query < queries.end; ++query, ++index) {
        if (!choice.fits[index]) continue;
        const float step = steps[head * unit.queries + query];
        const float* const from = dots + index * kNarrowTile;
        float* const to = usual.weights + index * kNarrowTile;
        HAL_UNROLL
        for (i64 column = 0; column < kNarrowTile; column += kLanes) store(to + column, load(from + column) * step);
      }
    }
  }

 private:
  // Half of what rounding a weight to bf16 may do.
  static constexpr float kHarmlessError = 0x1p-9f;
  static constexpr float kLargestKey = 128;
  static constexpr i64 kHalfFloats = IntegerReader::kElements / 4;

  const Call& call;
  const Unit& unit;
  const i64 half_floats, head_floats;  // the strides of `operands`
  float* const dots;                   // [head][query][kNarrowTile], for one pass
  float* const operands;               // [head][half slice][query][kHalfFloats]
  float* const steps;                  // [head][query]: what one of its integers is worth
  float* const largest_scales;         // [head][query]

  static int halves(const Cache& cache) { return 2 * int(cdiv(cache.key.dim, IntegerReader::kElements)); }

  float largest_scale(const NarrowTile& tile, i64 kv_head) const {
    const Side& key = call.cache.key;
    if (!key.has_token_scales()) return 1;
    alignas(64) float scales[kNarrowTile];
    tile.gather(key.scales, kv_head, tile.k_scales, scales);
    return largest_magnitude(scales, kNarrowTile);
  }
};

}  // namespace
}  // namespace hal
