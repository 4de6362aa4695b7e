// One row into or out of the cache, through its number format.
#pragma once

#include "../rotation.h"
#include "slices.h"

namespace hal {
namespace {

constexpr float largest_of(Format f) {
  constexpr float kLargest[] = {std::numeric_limits<float>::max(), 65504, 0x1.FEp127f, 448, 57344, 240, 127, 7};
  return kLargest[int(f)];
}

// The codes of numbers within the format's range, rounded to nearest even. Each is in its lane's low byte.
template <Format F>
HAL_INLINE Words encode(Vec x) {
  if constexpr (F == Format::int8 || F == Format::int4) {
    return x == x ? (Words)(x + kRounder) : Words{};
  } else {
    constexpr int kDropped = 23 - mantissa_bits_of(F), kBias = exponent_bias_of(F);
    const Words bits = (Words)abs(x), sign = (Words)x >> 24 & 0x80;
    // Adding a number whose last bit is worth the smallest subnormal does the rounding.
    const Words rounder = Words{} + ((128 - kBias + kDropped) << 23), tiny = (Words)(abs(x) + (Vec)rounder) - rounder;
    const Words normal =
        (bits - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    const Words code = bits < ((128 - kBias) << 23) ? tiny : normal;
    if (F == Format::float8_e4m3fnuz) return x == x ? (code == 0 ? code : code | sign) : Words{} + 0x80;
    return (x == x ? code : Words{} + 0x7F) | sign;
  }
}

// A NaN stays one.
HAL_INLINE Vec clamp(Vec x, float low, float high) { return -max(splat(-high), -max(splat(low), x)); }

// Rotated int4 rows use all 16 levels, and a scale that undoes the shrinking which rounding causes: clause 5.7 of the
// contract. It turns the row into its levels, and returns the scale.
inline float fit_int4(float* row, int dim) {
  Vec highest = splat(-kInf), lowest = splat(-kInf);  // the second is negated
  for (int column = 0; column < dim; column += kLanes) {
    // Zeros pad the row. They change neither of the two maxima that are taken below.
    highest = max(highest, load(row + column)), lowest = max(lowest, -load(row + column));
  }
  const float above = max_of_lanes(highest), below = max_of_lanes(lowest);
  const float positive = std::max(above / 7, below / 8), negative = std::max(below / 7, above / 8);
  const float unit = positive <= negative ? positive : -negative;
  Vec squares{}, products{};
  for (int column = 0; column < dim; column += kLanes) {
    const Vec exact = load(row + column) / (unit == 0 ? 1 : unit);
    const Vec levels = (clamp(exact, -8, 7) + kRounder) - kRounder;
    squares += exact * exact, products += exact * levels;
    store(row + column, levels);
  }
  return unit * (sum_of_lanes(squares) / std::max(sum_of_lanes(products), 1.f));
}

// Divides a row by its scale, which it first sets if that is the token's own, and brings it within the format's range.
template <Format F>
HAL_INLINE void scale_into_range(const Side& side, float* row, float* scale) {
  const bool own_scale = side.has_token_scales();
  if (F == Format::int4 && own_scale && side.rotation) return void(*scale = fit_int4(row, side.dim));
  if (own_scale) *scale = largest_magnitude(row, side.dim) / largest_of(F);
  const float divisor = own_scale && *scale == 0 ? 1 : *scale;
  for (int column = 0; column < side.dim; column += kLanes) {
    store(row + column, clamp(load(row + column) / divisor, -largest_of(F), largest_of(F)));
  }
}

template <Format F>
void store_row(const Side& side, const char* from, Format dtype, char* to, float* scale) {
  alignas(64) float row[kMaxDim];
  decode_float_row(dtype, from, side.dim, row);
  if (side.rotation) side.rotation->apply(row);
  if constexpr (!is_quantised(F)) {
    for (int column = 0; column < side.dim; column += kLanes) {
      // Finite numbers saturate, so that narrowing them makes no infinity.
      const Vec x = load(row + column);
      encode_floats(F, to, column, side.dim, abs(x) == kInf ? x : clamp(x, -largest_of(F), largest_of(F)));
    }
  } else {
    alignas(64) char codes[kMaxDim];
    scale_into_range<F>(side, row, scale);
    for (int column = 0; column < side.dim; column += kSlice) {
      Vec v[2] = {load(row + column), load(row + column + kLanes)};
      if constexpr (F == Format::int4) {
        unzip(v);
        store_lanes(codes + column / 2, low_bytes((encode<F>(v[0]) & 0xF) | encode<F>(v[1]) << 4), kLanes);
      } else {
        store_lanes(codes + column, low_bytes(encode<F>(v[0])), kLanes);
        store_lanes(codes + column + kLanes, low_bytes(encode<F>(v[1])), kLanes);
      }
    }
    std::memcpy(to, codes, side.row_bytes());
  }
}

template <Format F>
void load_row(const Side& side, const char* from, const float* scale, char* to) {
  alignas(64) float row[kMaxDim];
  decode_row<F>(from, side.dim, row);
  for (int column = 0; scale && column < side.dim; column += kLanes) store(row + column, load(row + column) * *scale);
  if (side.rotation) side.rotation->undo(row);
  std::memcpy(to, row, side.dim * sizeof(float));
}

}  // namespace
}  // namespace hal
