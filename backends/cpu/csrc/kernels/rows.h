// One row into or out of the cache, through its number format.
#pragma once

#include "../rotation.h"
#include "slices.h"

namespace hal {
namespace {

constexpr float largest_of(Format f) {
  constexpr float kLargest[] = {
      std::numeric_limits<float>::max(), 65504, 0x1.FEp127f, 448, 57344, 240, 127, 7, 6 * 448};
  return kLargest[int(f)];
}

// The codes of numbers of any size, rounded to nearest even. A NaN becomes 0, and lives on in its group's scale.
HAL_INLINE Words encode_e2m1(Vec x) {
  const Vec size = abs(x);
  const Ints passed = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
                      (size >= 3.5f) + (size > 5.f);
  return (Words)-passed | ((Words)x >> 28 & 8);
}

// The codes of numbers within the format's range, rounded to nearest even. Each is in its lane's low byte.
template <Format F>
HAL_INLINE Words encode(Vec x) {
  if constexpr (is_fp4(F)) {
    return encode_e2m1(x);
  } else if constexpr (F == Format::int8 || F == Format::int4) {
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

HAL_INLINE void multiply(float* row, int dim, float scale) {
  for (int column = 0; column < dim; column += kLanes) store(row + column, load(row + column) * scale);
}

template <Format F>
HAL_INLINE void divide_into_range(float* row, int dim, float divisor) {
  for (int column = 0; column < dim; column += kLanes) {
    store(row + column, clamp(load(row + column) / divisor, -largest_of(F), largest_of(F)));
  }
}

// Divides a row by its scale, which it first sets if that is the token's own, and brings it within the format's range.
template <Format F>
HAL_INLINE void scale_into_range(const Side& side, float* row, float* scale) {
  const bool own_scale = side.has_token_scales();
  if (F == Format::int4 && own_scale && side.rotation) return void(*scale = fit_int4(row, side.dim));
  if (own_scale) *scale = largest_magnitude(row, side.dim) / largest_of(F);
  divide_into_range<F>(row, side.dim, own_scale && *scale == 0 ? 1 : *scale);
}

// The code of the scale of a group with that largest magnitude, which nvfp4 brings to about `top`.
template <Format F>
HAL_INLINE std::uint8_t fit_fp4(float largest, float top) {
  if constexpr (F == Format::nvfp4) return encode<Format::float8_e4m3fn>(clamp(splat(largest / top), 0x1p-9f, 448))[0];
  return largest != largest ? 255 : std::clamp((load<int>(&largest) >> 23) - 2, 0, 252);
}

// The squared error of a group of nvfp4 with that scale.
inline float nvfp4_error(const float* group, float scale) {
  Vec squares{};
  for (int i = 0; i < group_of(Format::nvfp4); i += kLanes) {
    const Vec size = abs(load(group + i)), code = to_float((Ints)encode_e2m1(size / scale));
    const Vec error = max(max(code / 2, code - 2), code * 2 - 8) * scale - size;
    squares += error * error;
  }
  return sum_of_lanes(squares);
}

// Divides each group of a row by its scale, whose code it writes: clauses 5.8 and 5.9 of the contract.
template <Format F>
HAL_INLINE void scale_groups(const Side& side, float* row, char* scales) {
  for (float* group = row; group != row + side.dim; group += group_of(F)) {
    const float largest = largest_magnitude(group, group_of(F));
    std::uint8_t code = fit_fp4<F>(largest, 6);
    if (F == Format::nvfp4 && side.rotation) {
      const std::uint8_t other = fit_fp4<F>(largest, 4);
      code = nvfp4_error(group, fp4_scale<F>(other)) < nvfp4_error(group, fp4_scale<F>(code)) ? other : code;
    }
    for (int i = 0; i < group_of(F); i += kLanes) store(group + i, load(group + i) / fp4_scale<F>(code));
    *scales++ = char(code);
  }
}

// Stores a row of numbers in a format of one byte or less. Unless that is fp4, they are within its range.
template <Format F>
HAL_INLINE void pack_codes(const float* row, int dim, char* to) {
  alignas(64) char codes[kMaxDim];
  for (int column = 0; column < dim; column += kSlice) {
    Vec v[2] = {load(row + column), load(row + column + kLanes)};
    if constexpr (bits_of(F) == 4) {
      unzip(v);
      store_lanes(codes + column / 2, low_bytes((encode<F>(v[0]) & 0xF) | encode<F>(v[1]) << 4), kLanes);
    } else {
      store_lanes(codes + column, low_bytes(encode<F>(v[0])), kLanes);
      store_lanes(codes + column + kLanes, low_bytes(encode<F>(v[1])), kLanes);
    }
  }
  std::memcpy(to, codes, dim * bits_of(F) / 8);
}

// Finite numbers saturate, so that narrowing them makes no infinity.
template <Format F>
HAL_INLINE void pack_floats(const float* row, int dim, char* to) {
  for (int column = 0; column < dim; column += kLanes) {
    const Vec x = load(row + column);
    encode_floats(F, to, column, dim, abs(x) == kInf ? x : clamp(x, -largest_of(F), largest_of(F)));
  }
}

// Clause 5.10 of the contract.
inline void store_segments(float* row, char* to) {
  for (const Segment& segment : kLatentSegments) {
    float* const own = row + segment.column;
    const float least = std::clamp(largest_magnitude(own, kSegmentDim) / largest_of(kLatentFormat), 1e-4f, 0x1p119f);
    const unsigned power = (load<unsigned>(&least) + 0x7FFFFF) & 0x7F800000;
    const float scale = least == least ? load<float>(&power) : least;
    divide_into_range<kLatentFormat>(own, kSegmentDim, scale);
    pack_codes<kLatentFormat>(own, kSegmentDim, to + segment.byte);
    std::memcpy(to + segment.scale_byte, &scale, sizeof scale);
  }
  pack_floats<kRotarySegment.format>(row + kRotarySegment.column, kRotarySegment.dim, to + kRotarySegment.byte);
}

inline void load_segments(const char* from, float* row) {
  for (const Segment& segment : kLatentSegments) {
    decode_row<kLatentFormat>(from + segment.byte, kSegmentDim, row + segment.column);
    multiply(row + segment.column, kSegmentDim, load<float>(from + segment.scale_byte));
  }
  decode_row<kRotarySegment.format>(from + kRotarySegment.byte, kRotarySegment.dim, row + kRotarySegment.column);
}

template <Format F>
void store_row(const Side& side, const char* from, Format dtype, char* to, float* scale) {
  alignas(64) float row[kMaxDim];
  decode_float_row(dtype, from, side.dim, row);
  if (side.rotation) side.rotation->apply(row);
  if constexpr (!is_quantised(F)) {
    pack_floats<F>(row, side.dim, to);
  } else if constexpr (has_segments(F)) {
    store_segments(row, to);
  } else {
    if constexpr (takes_scales(F)) scale_into_range<F>(side, row, scale);
    if constexpr (is_fp4(F)) scale_groups<F>(side, row, to + side.dim / 2);
    pack_codes<F>(row, side.dim, to);
  }
}

template <Format F>
void load_row(const Side& side, const char* from, const float* scale, char* to) {
  alignas(64) float row[kMaxDim];
  if constexpr (has_segments(F)) {
    load_segments(from, row);
  } else {
    decode_row<F>(from, side.dim, row);
  }
  if (scale) multiply(row, side.dim, *scale);
  if (side.rotation) side.rotation->undo(row);
  std::memcpy(to, row, side.dim * sizeof(float));
}

}  // namespace
}  // namespace hal
