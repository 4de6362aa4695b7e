// The readers that multiply int8 and int4 keys by 16-bit integers. Paths without such a product have none.
#pragma once

#include "slices.h"

namespace hal {
namespace {

// A part of a query is so many integers, and so many floats long.
constexpr int kIntegerPart = 16, kIntegerPartFloats = 8;

#ifdef HAL_NEON_DOT

constexpr bool kHasIntegerReader = true;
// It takes a key 16 bytes at a time. A part is one of the numbers in each byte.
constexpr int kIntegerBits = 8;

// SDOT multiplies bytes, so a query's integers, and their sums, are 256 * high - low.
struct HighAndLow {
  Ints high, low;
};

HAL_INLINE HighAndLow add_pairs(HighAndLow a, HighAndLow b) {
  return {vpaddq_s32(a.high, b.high), vpaddq_s32(a.low, b.low)};
}

HAL_INLINE void set_integer(float* part, int index, std::int16_t number) {
  auto* const bytes = reinterpret_cast<std::int8_t*>(part);
  bytes[index] = std::int8_t((number + 127) >> 8), bytes[kIntegerPart + index] = std::int8_t(-number);
}

template <Format F>
struct IntegerReader {
  // A format whose slices are that long.
  static constexpr Format kFormat = Format::bfloat16;
  static constexpr int kParts = kIntegerBits / bits_of(F), kQueryFloats = kIntegerPartFloats;
  static constexpr int kKeysInVector = 1, kQueriesInVector = 1, kSpareRegisters = 0, kOperands = 1;

  using Sum = HighAndLow;
  static HAL_INLINE Vec as_float(Sum sum) {
    return fma(to_float(sum.high), splat(256), -to_float(sum.low)) * (F == Format::int4 ? 0x1p-4f : 1);
  }
  static HAL_INLINE Sum multiply_add(HighAndLow query, Vec key, Sum sum) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.high) : "w"(query.high), "w"(key));
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.low) : "w"(query.low), "w"(key));
    return sum;
  }

  static HAL_INLINE HighAndLow query_operand(const float* part) {
    return {(Ints)load_floats(part), (Ints)load_floats(part + kLanes)};
  }

  // An int4 number stays in the high half of its byte, where it is 16 times too large.
  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice key, Slice, int part) {
    const auto bytes = key.template part<uint8x16_t>();
    return (Vec)(F == Format::int8 ? bytes : part ? bytes & 0xF0 : vshlq_n_u8(bytes, 4));
  }
};

#else

constexpr bool kHasIntegerReader = kLanes > 4;
// It takes a key 32 bytes at a time. A part is one of the numbers in each 16 bits.
constexpr int kIntegerBits = 16;

HAL_INLINE void set_integer(float* part, int index, std::int16_t number) {
  reinterpret_cast<std::int16_t*>(part)[index] = number;
}

struct IntegerMath {
  static constexpr int kOperands = 1;  // where the wide kernel uses it
  using Sum = Ints;
  static HAL_INLINE Vec as_float(Ints sum) { return to_float(sum); }

#ifdef HAL_VNNI
  static HAL_INLINE Ints multiply_add(Vec a, Vec b, Ints sum) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
  }
#elif HAL_LANES == 16
  static HAL_INLINE Ints multiply_add(Vec a, Vec b, Ints sum) {
    return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  }
#elif HAL_LANES == 8
  static HAL_INLINE Ints multiply_add(Vec a, Vec b, Ints sum) {
    return in_register(sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
  }
#endif
};

template <Format F>
struct IntegerReader : IntegerMath {
  // A format whose slices are that long.
  static constexpr Format kFormat = kLanes == 16 ? Format::int8 : Format::bfloat16;
  static constexpr int kParts = kIntegerBits / bits_of(F), kQueryFloats = kIntegerPartFloats;
  static constexpr int kKeysInVector = kLanes == 16 ? 2 : 1, kQueriesInVector = 1, kSpareRegisters = 4;

#if HAL_LANES == 16
  static HAL_INLINE Vec query_operand(const float* part) { return broadcast_half(part); }

  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice first, Slice second, int part) {
    const __m512i bytes = _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)first.template part<BytePairs>()),
                                             (__m256i)second.template part<BytePairs>(), 1);
    return number((Shorts)bytes, part);
  }
#else
  static HAL_INLINE Vec query_operand(const float* part) { return load_floats(part); }

  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice key, Slice, int part) {
    return number(key.template part<Shorts>(), part);
  }
#endif

 private:
  static HAL_INLINE Vec number(Shorts packed, int part) {
    return (Vec)((Shorts)((Halves)packed << (kParts - 1 - part) * bits_of(F)) >> (16 - bits_of(F)));
  }
};

#endif

}  // namespace
}  // namespace hal
