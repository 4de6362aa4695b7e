// The readers that multiply int8 and int4 keys by 16-bit integers. The portable path has none.
#pragma once

#include "slices.h"

namespace hal {
namespace {

constexpr bool kHasIntegerReader = kLanes > 4;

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

// It takes a key 32 bytes at a time. A part is one of the numbers in each 16 bits.
constexpr int kIntegerBytes = 32;

template <Format F>
struct IntegerReader : IntegerMath {
  // A format whose slices are that long.
  static constexpr Format kFormat = kLanes == 16 ? Format::int8 : Format::bfloat16;
  static constexpr int kParts = 16 / bits_of(F), kQueryFloats = kIntegerBytes / sizeof(float);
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

}  // namespace
}  // namespace hal
