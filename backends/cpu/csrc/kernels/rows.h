// One row into or out of the cache, through its number format.
#pragma once

#include "slices.h"

namespace hal {
namespace {

constexpr float largest_of(Format f) {
  constexpr float kLargest[] = {448, 57344, 240, 127, 7};
  return kLargest[int(f) - int(Format::float8_e4m3fn)];
}

// The codes of numbers within the format's range, rounded to nearest even. Each is in its lane's low byte.
template <Format F>
HAL_INLINE Words encode(Vec x) {
  if constexpr (F == Format::int8 || F == Format::int4) {
    return x == x ? (Words)(x + 0x1.8p23f) : Words{};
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

// NaN if the row holds one: as integers, a NaN's bits are the largest.
HAL_INLINE float largest_magnitude(const float* row, int dim) {
  Ints largest{};
  for (int column = 0; column < dim; column += kLanes) {
    const Ints bits = (Ints)abs(load(row + column));
    largest = bits > largest ? bits : largest;
  }
  std::int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, largest[lane]);
  return load<float>(&bits);
}

template <Format F>
void store_row(const char* from, Format dtype, int dim, char* to, float* scale, bool token_scale) {
  if constexpr (!is_quantised(F)) {
    std::memcpy(to, from, dim * bits_of(F) / 8);
  } else {
    alignas(64) float row[kMaxDim];
    alignas(64) char codes[kMaxDim];
    decode_float_row(dtype, from, dim, row);
    if (token_scale) *scale = largest_magnitude(row, dim) / largest_of(F);
    const float divisor = token_scale && *scale == 0 ? 1 : *scale;
    const auto quantise = [&](Vec x) HAL_LAMBDA {
      return encode<F>(-max(splat(-largest_of(F)), -max(splat(-largest_of(F)), x / divisor)));
    };
    for (int column = 0; column < dim; column += kSlice) {
      Vec v[2] = {load(row + column), load(row + column + kLanes)};
      if constexpr (F == Format::int4) {
        unzip(v);
        store_lanes(codes + column / 2, low_bytes((quantise(v[0]) & 0xF) | quantise(v[1]) << 4), kLanes);
      } else {
        store_lanes(codes + column, low_bytes(quantise(v[0])), kLanes);
        store_lanes(codes + column + kLanes, low_bytes(quantise(v[1])), kLanes);
      }
    }
    std::memcpy(to, codes, dim * bits_of(F) / 8);
  }
}

template <Format F>
void load_row(const char* from, int dim, const float* scale, char* to) {
  if constexpr (!is_quantised(F)) {
    std::memcpy(to, from, dim * bits_of(F) / 8);
  } else {
    alignas(64) float row[kMaxDim];
    decode_row<F>(from, dim, row);
    for (int column = 0; column < dim; column += kLanes) {
      encode_floats(Format::float32, to, column, dim, load(row + column) * *scale);
    }
  }
}

}  // namespace
}  // namespace hal
