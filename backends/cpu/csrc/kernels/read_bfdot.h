// The arithmetic and the readers for NEON's BFDOT, which multiplies a pair of bf16 elements in each lane.
// It rounds its sums to odd, and takes a subnormal number for zero.
#pragma once

#include "dispatch.h"
#include "slices.h"

namespace hal {
namespace {

// Instructions are spelt out, because compilers disagree on the target that their intrinsics need.
HAL_INLINE Halves round_to_bf16(Vec low, Vec high) {
  Halves both;
  asm("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(both) : "w"(low), "w"(high));
  return both;
}

template <Format F>
struct BfdotReader;
struct BfdotPairReader;

struct BfdotMath {
  static constexpr int kOperands = 1;
  template <Format F>
  using Reader = BfdotReader<F>;
  using DecodedKeys = BfdotReader<Format::bfloat16>;
  using DecodedValues = BfdotPairReader;
  static constexpr int kDecodeOnceFrom = 1;
  static constexpr int kParts = 1, kQueryFloats = kLanes, kKeysInVector = 1, kQueriesInVector = 1;

  static constexpr bool reads(Format f) { return f == Format::bfloat16 || is_quantised(f); }
  static float unit(Format format) { return decoded_unit(format); }

  using Sum = Vec;
  static HAL_INLINE Vec as_float(Vec sum) { return sum; }
  static HAL_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    asm volatile("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
  template <int Lane = 0, class Lanes>
  static HAL_INLINE Vec multiply_add(Lanes a, Vec b, Vec sum) {
    asm volatile("bfdot %0.4s, %1.8h, %2.2h[%3]" : "+w"(sum) : "w"(b), "w"(a), "n"(Lane));
    return sum;
  }

  static HAL_INLINE Vec query_operand(const float* part) { return load_floats(part); }

  template <class Body>
  static void with_key_reader(const Side& key, const Body& body) {
    with_reader<BfdotMath>(key.format, body);
  }

  template <class Body>
  static HAL_INLINE void with_key_math(const Side&, const Body& body) {
    body(BfdotMath());
  }

  static void query(const Side& key, float* row) {
    for (int column = 0; column < key.dim; column += kSlice) {
      store(row + column / 2, (Vec)round_to_bf16(load(row + column), load(row + column + kLanes)));
    }
  }

  // The operands of a bf16 query divided by 2^shift, without the way through floats. Returns whether the exponent of
  // its largest element is among `exponents`.
  static HAL_INLINE bool lower_query(const char* from, int dim, int shift, Span exponents, float* to) {
    Halves largest{};
    for (int column = 0; column < dim; column += kSlice) {
      const Halves numbers = load<Halves>(from + 2 * column), sizes = numbers & 0x7FFF;
      largest = vmaxq_u16(largest, sizes);
      store(to + column / 2, (Vec)(vqsubq_u16(sizes, vdupq_n_u16(shift << 7)) | (numbers ^ sizes)));
    }
    return exponents.holds((vmaxvq_u16(largest) >> 7) - 127);
  }

  static HAL_INLINE void put_in_order(Format, Vec (&)[2]) {}

  static HAL_INLINE void encode(const Vec (&slice)[2], Format, char* out, int column, int) {
    const Halves rounded = round_to_bf16(slice[0], slice[1]);
    std::memcpy(out + 2 * column, &rounded, sizeof rounded);
  }

  static HAL_INLINE void weights_along(Vec first, Vec second, Vec (&out)[kOperands]) {
    out[0] = (Vec)round_to_bf16(first, second);
  }
  static HAL_INLINE void weights_across(Vec first, Vec second, Vec (&out)[kOperands]) {
    constexpr Halves kInterleave = {0x0100, 0x0908, 0x0302, 0x0B0A, 0x0504, 0x0D0C, 0x0706, 0x0F0E};
    out[0] = (Vec)vqtbl1q_u8((uint8x16_t)round_to_bf16(first, second), (uint8x16_t)kInterleave);
  }

  static HAL_INLINE void scale_weights(const float* from, i64, const Vec (&factors)[2], float* to) {
    Vec weights[2], out[kOperands];
    decode<Format::bfloat16>(WholeSlice{reinterpret_cast<const char*>(from), nullptr}, weights);
    weights_across(weights[0] * factors[0], weights[1] * factors[1], out);
    store(to, out[0]);
  }
};

template <Format F>
struct BfdotReader : BfdotMath {
  static constexpr Format kFormat = F;
  static constexpr int kSpareRegisters = is_quantised(F) ? 4 : 0;

  template <class Slice>
  static HAL_INLINE void keys(Slice first, Slice second, Vec (&out)[2][kOperands]) {
    out[0][0] = (Vec)numbers(first), out[1][0] = (Vec)numbers(second);
  }

  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice key, Slice, int) {
    return (Vec)numbers(key);
  }

  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    const Halves a = numbers(first), b = numbers(second);
    out[0][0] = (Vec)vzip1q_u16(a, b), out[0][1] = (Vec)vzip2q_u16(a, b);
  }

 private:
  template <class Slice>
  static HAL_INLINE Halves numbers(Slice slice) {
    if constexpr (F == Format::bfloat16) {
      return slice.template part<Halves>();
    } else if constexpr (bits_of(F) == 4) {
      return (Halves)decode_nibbles<F>(slice);
    } else {
      Vec floats[2];
      decode<F>(slice, floats);
      return vuzp2q_u16((Halves)floats[0], (Halves)floats[1]);
    }
  }
};

// Values whose two rows were already joined.
struct BfdotPairReader : BfdotReader<Format::bfloat16> {
  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    out[0][0] = first.template part<Vec>(), out[0][1] = second.template part<Vec>();
  }
};

}  // namespace
}  // namespace hal
