// Tables of what stored codes are worth, which the compiler fills. Every quantised number is exact in bf16, and so is
// an e2m1 number times its group's scale.
#pragma once

#include "simd.h"

namespace hal {
namespace {

template <class T, int N>
struct alignas(64) Table {
  T entries[N] = {};

  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < N; ++i) entries[i] = T(entry(i));
  }
  HAL_INLINE Longs vector(std::size_t index = 0) const {
    return load<Longs>(entries + index * (sizeof(Longs) / sizeof(T)));
  }
};

constexpr int kBf16Infinity = 0x7F80, kBf16NaN = 0x7FC0;

// The bf16 bits of count * 2^exponent.
constexpr int bf16_bits(int count, int exponent) {
  if (count <= 0) return count ? 0x8000 | bf16_bits(-count, exponent) : 0;
  const int shift = std::min(__builtin_clz(count) - 24, exponent + 133);
  return std::min((exponent - shift + 133) * 128 + (count << shift), kBf16Infinity);
}

// The bf16 bits of a finite float8 magnitude, times count * 2^exponent.
constexpr int float8_bits(Format f, int code, int count = 1, int exponent = 0) {
  const int mantissa_bits = mantissa_bits_of(f), field = code >> mantissa_bits, one = 1 << mantissa_bits;
  return bf16_bits(count * (code % one + (field ? one : 0)),
                   exponent + std::max(field, 1) - exponent_bias_of(f) - mantissa_bits);
}

// Twice the magnitude of an e2m1 code.
constexpr int e2m1_halves(int code) { return code % 8 < 2 ? code % 2 : (2 + code % 2) << (code % 8 / 2 - 1); }

// The bf16 bits of an e2m1 code times a group's scale. That product is exact in bf16, so a table can hold it.
constexpr unsigned fp4_bits(Format f, int scale, int code) {
  const int sign = code / 8 << 15;
  if (f == Format::mxfp4) return sign | (scale == 255 ? kBf16NaN : bf16_bits(e2m1_halves(code), scale - 128));
  const int size =
      scale % 128 == 127 ? kBf16NaN : float8_bits(Format::float8_e4m3fn, scale % 128, e2m1_halves(code), -1);
  return (sign ^ scale / 128 << 15) | size;
}

}  // namespace
}  // namespace hal
