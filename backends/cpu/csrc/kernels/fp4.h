// Slices of nvfp4 and mxfp4 as floats. A group's scale picks the table in which its codes are looked up.
#pragma once

#include "tables.h"

namespace hal {
namespace {

constexpr int kScaleCodes = 256;
// The code of 1.
constexpr int kE2m1One = 2;

template <Format F>
HAL_INLINE float fp4_scale(std::size_t scale) {
  static constexpr Table<unsigned, kScaleCodes> scales([](int i) { return fp4_bits(F, i, kE2m1One) << 16; });
  return load<float>(scales.entries + scale);
}

#if HAL_LANES == 16

template <Format F>
constexpr Table<unsigned, kScaleCodes * 16> kFp4Numbers([](int i) { return fp4_bits(F, i / 16, i % 16) << 16; });

template <Format F, class Slice>
HAL_INLINE void decode_fp4(Slice slice, Vec (&out)[2]) {
  static constexpr Table<unsigned, 16> places([](int i) { return i / 2 * 4; });
  HAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Words codes = (Words)_mm512_set1_epi64(slice.template part<i64>(half)) >> (Words)places.vector();
    out[half] = _mm512_permutexvar_ps((__m512i)codes, (Vec)kFp4Numbers<F>.vector(slice.template scale<F>(half)));
  }
}

#elif HAL_LANES == 8 || defined(HAL_NEON)

// For each scale, the low bytes of 16 bf16 numbers, and then their high bytes.
template <Format F>
constexpr Table<char, kScaleCodes * 32> kFp4Numbers([](int i) {
  return fp4_bits(F, i / 32, i % 16) >> i / 16 % 2 * 8;
});

#ifdef HAL_NEON

// Eight codes as bf16, from a table like those above.
HAL_INLINE Words look_up_nibbles(std::uint32_t codes, const char* table) {
  const uint8x16_t fourfold =
      vqtbl1q_u8((uint8x16_t)vdupq_n_u32(codes), (uint8x16_t)Words{0, 0x01010101, 0x02020202, 0x03030303});
  const Words nibbles = (Words)vshlq_u8(fourfold, (int8x16_t)vdupq_n_u32(0xFCFC0000));
  const uint8x16x2_t bytes = vld1q_u8_x2(reinterpret_cast<const std::uint8_t*>(table));
  return (Words)vqtbl2q_u8(bytes, (uint8x16_t)((nibbles & 0x0F0F0F0F) | 0x10001000));
}

// A slice of any four-bit format as bf16.
template <Format F, class Slice>
HAL_INLINE Words decode_nibbles(Slice slice) {
  static constexpr Table<char, 32> integers([](int i) { return bf16_bits((i % 16 ^ 8) - 8, 0) >> i / 16 * 8; });
  const char* table = integers.entries;
  if constexpr (is_fp4(F)) table = kFp4Numbers<F>.entries + slice.template scale<F>(0) * 32;
  return look_up_nibbles(slice.template part<std::uint32_t>(), table);
}

template <Format F, class Slice>
HAL_INLINE void decode_fp4(Slice slice, Vec (&out)[2]) {
  const Words pairs = decode_nibbles<F>(slice);
  out[0] = (Vec)(pairs << 16), out[1] = (Vec)(pairs & 0xFFFF0000);
}

#else

template <Format F, class Slice>
HAL_INLINE void decode_fp4(Slice slice, Vec (&out)[2]) {
  const __m256i nibbles = _mm256_srlv_epi64(_mm256_set1_epi64x(slice.template part<i64>()), __m256i{0, 0, 4, 4});
  const __m256i codes = nibbles & _mm256_set1_epi8(0xF);
  const char* const table = kFp4Numbers<F>.entries + slice.template scale<F>(0) * 32;
  const Words pairs =
      (Words)_mm256_unpacklo_epi8(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), codes),
                                  _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table + 16)), codes));
  out[0] = (Vec)(pairs << 16), out[1] = (Vec)(pairs & 0xFFFF0000);
}

#endif
#else

// There is no lookup within a vector, so a table gives both numbers of a byte.
constexpr Table<unsigned, 256 * 2> kE2m1Pairs([](int i) {
  return fp4_bits(Format::mxfp4, 127, i / 2 >> i % 2 * 4 & 0xF) << 16;
});

template <Format F, class Slice>
HAL_INLINE void decode_fp4(Slice slice, Vec (&out)[2]) {
  using TwoPairs = double __attribute__((vector_size(kVectorBytes)));
  const auto pair = [&](int byte) HAL_LAMBDA {
    return load<double>(kE2m1Pairs.entries + 2 * std::size_t(slice.template part<std::uint8_t>(byte)));
  };
  const float scale = fp4_scale<F>(slice.template scale<F>(0));
  out[0] = (Vec)TwoPairs{pair(0), pair(1)} * scale, out[1] = (Vec)TwoPairs{pair(2), pair(3)} * scale;
}

#endif

// The column of a slice that `decode_fp4` gives in a lane of its two vectors, laid end to end.
constexpr int fp4_column(int lane) {
  if (kLanes == 16) return lane / 16 * 16 + lane % 2 * 8 + lane % 16 / 2;
  if (kIsNeon) return lane % 4 * 2 + lane / 4;
  return kLanes == 8 ? lane % 4 * 4 + lane / 8 * 2 + lane / 4 % 2 : lane;
}

}  // namespace
}  // namespace hal
