// The arithmetic and the readers for AVX-512's bf16 dot product, which multiplies a pair of elements in each lane.
// Quantised formats decode through tables.
#pragma once

#include "dispatch.h"
#include "read_integers.h"
#include "slices.h"

namespace hal {
namespace {

#ifdef HAL_EMULATE_BF16
// Lets processors without the two instructions test the rest of this path.
HAL_INLINE Vec dot_pairs(Vec a, Vec b, Vec sum) {
  sum = fma((Vec)((Words)a & 0xFFFF0000), (Vec)((Words)b & 0xFFFF0000), sum);
  return fma((Vec)((Words)a << 16), (Vec)((Words)b << 16), sum);
}
HAL_INLINE __m512i round_to_bf16(Vec low, Vec high) {
  return _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)to_bfloat16(low)), (__m256i)to_bfloat16(high), 1);
}
#else
HAL_INLINE Vec dot_pairs(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
HAL_INLINE __m512i round_to_bf16(Vec low, Vec high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }
#endif

// Where the bytes of two slices go in two operands: source(i) is the byte for element i of the operands laid end to
// end, and the second slice's bytes count from kSecond. It allows for the unpacking that follows.
constexpr int kSecond = 64;
struct ByteOrder : Table<char, 64> {
  template <class Source>
  constexpr explicit ByteOrder(Source source)
      : Table([&](int i) { return source(i / 8 % 2 * 32 + i / 16 * 8 + i % 8); }) {}
};

// The bf16 bits of a byte format's magnitude. Entry 0 serves byte 0x80, as `lookup` masks out byte 0 where they differ.
constexpr int magnitude_bits(Format f, int code) {
  if (f == Format::int8) return bf16_bits(code ? code : 128, 0);
  if (f == Format::float8_e4m3fnuz ? code == 0 : f == Format::float8_e4m3fn ? code == 127 : code > 124) return kBf16NaN;
  if (f == Format::float8_e5m2 && code == 124) return kBf16Infinity;
  return float8_bits(f, code);
}

// With `Integers`, it decodes keys to 16-bit integers instead, for the integer queries of a rotated cache.
template <Format F, bool Integers = false>
struct Bf16Reader;
template <Format F>
struct Bf16Fp4Reader;
struct Bf16PairReader;

struct Bf16Math {
  static constexpr int kOperands = 1;
  template <Format F>
  using Reader = std::conditional_t<is_fp4(F), Bf16Fp4Reader<F>, Bf16Reader<F>>;
  using DecodedKeys = Bf16Reader<Format::bfloat16>;
  using DecodedValues = Bf16PairReader;
  static constexpr int kDecodeOnceFrom = 13;

  // The instruction is so fast that adding up all 16 lanes for each key would take as long again.
  static constexpr int kParts = 2, kQueryFloats = kLanes / 2, kKeysInVector = 2, kQueriesInVector = 1;

  static constexpr bool reads(Format f) { return f == Format::bfloat16 || is_quantised(f); }
  static float unit(Format) { return 1; }

  using Sum = Vec;
  static HAL_INLINE Vec as_float(Vec sum) { return sum; }
  static HAL_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return dot_pairs(a, b, sum); }

  static HAL_INLINE Vec query_operand(const float* part) { return broadcast_half(part); }

  template <class Body, bool Integers = true>  // clang wants no reader named before it is complete
  static void with_key_reader(const Side& key, const Body& body) {
    if (!key.is_rotated_integers()) return with_reader<Bf16Math>(key.format, body);
    key.format == Format::int8 ? body(Bf16Reader<Format::int8, Integers>())
                               : body(Bf16Reader<Format::int4, Integers>());
  }

  template <class Body>
  static HAL_INLINE void with_key_math(const Side& key, const Body& body) {
    key.is_rotated_integers() ? body(IntegerMath()) : body(Bf16Math());
  }

  static void query(const Side& key, float* row) {
    const auto shorts = [](Vec v) HAL_LAMBDA { return (__m256i)low_halves((Words)(v + kRounder)); };
    const bool integers = key.is_rotated_integers();
    for (int column = 0, dim = key.dim; column < dim; column += kSlice) {
      Vec v[2] = {load(row + column), load(row + column + kLanes)};
      if (is_fp4(key.format)) unzip(v);
      store(row + column / 2, integers ? (Vec)_mm512_inserti64x4(_mm512_castsi256_si512(shorts(v[0])), shorts(v[1]), 1)
                                       : (Vec)round_to_bf16(v[0], v[1]));
    }
  }

  // The operands of a bf16 query divided by 2^shift, without the way through floats. Returns whether the exponent of
  // its largest element is among `exponents`.
  static HAL_INLINE bool lower_query(const char* from, int dim, int shift, Span exponents, float* to) {
    const auto exponent = [](i64 field) HAL_LAMBDA { return _mm512_set1_epi16(short(field << 7)); };
    __m512i largest{};
    for_slices<Format::bfloat16>(dim, dim, [&](i64 index, auto slice_of) HAL_LAMBDA {
      const __m512i pairs = (__m512i)slice_of(from).template part<Words>(), sizes = pairs & _mm512_set1_epi16(0x7FFF);
      largest = _mm512_max_epu16(largest, sizes);
      store(to + index * kLanes, (Vec)(_mm512_subs_epu16(sizes, exponent(shift)) | (pairs ^ sizes)));
    });
    return _mm512_cmpge_epu16_mask(largest, exponent(exponents.begin + 127)) &&
           !_mm512_cmpge_epu16_mask(largest, exponent(exponents.end + 127));
  }

  static HAL_INLINE void put_in_order(Format values, Vec (&sums)[2]) {
    if (bits_of(values) == 4) zip(sums);
    if (values != Format::bfloat16) return;
    const Vec low = shuffle<Zip<4, kLanes, 0>>(sums[0], sums[1]);
    sums[1] = shuffle<Zip<4, kLanes, 1>>(sums[0], sums[1]), sums[0] = low;
  }

  static HAL_INLINE void encode(const Vec (&slice)[2], Format, char* out, int column, int dim) {
    const __m512i rounded = round_to_bf16(slice[0], slice[1]);
    if (column + kSlice <= dim) return _mm512_storeu_si512(out + 2 * column, rounded);
    _mm512_mask_storeu_epi16(out + 2 * column, (1u << (dim - column)) - 1, rounded);
  }

  static HAL_INLINE void weights_along(Vec first, Vec second, Vec (&out)[kOperands]) {
    out[0] = (Vec)round_to_bf16(first, second);
  }
  static HAL_INLINE void weights_across(Vec first, Vec second, Vec (&out)[kOperands]) {
    static constexpr Table<short, 32> interleave([](int i) { return i / 2 + i % 2 * 16; });
    out[0] = (Vec)_mm512_permutexvar_epi16(interleave.vector(), round_to_bf16(first, second));
  }

  static HAL_INLINE void scale_weights(const float* from, i64, const Vec (&factors)[2], float* to) {
    const Words pairs = load<Words>(from);
    Vec out[kOperands];
    weights_across((Vec)(pairs << 16) * factors[0], (Vec)(pairs & 0xFFFF0000) * factors[1], out);
    store(to, out[0]);
  }
};

template <Format F, bool Integers>
struct Bf16Reader : Bf16Math {
  static constexpr Format kFormat = F;
  static constexpr int kSpareRegisters = is_quantised(F) ? 8 : 0;
  // Loading a bf16 key for two queries takes fewer instructions than joining two keys.
  static constexpr int kKeysInVector = is_quantised(F) ? 2 : 1, kQueriesInVector = 3 - kKeysInVector;

  static HAL_INLINE Vec query_operand(const float* part) {
    return is_quantised(F) ? broadcast_half(part) : load_floats(part);
  }

  template <class Slice>
  static HAL_INLINE void keys(Slice first, Slice second, Vec (&out)[2][kOperands]) {
    if constexpr (bits_of(F) == 8) {
      static constexpr ByteOrder by_key([](int i) { return i % 32 + i / 32 * kSecond; });
      lookup(first, second, by_key, out[0][0], out[1][0]);
    } else {
      out[0][0] = (Vec)pairs(first), out[1][0] = (Vec)pairs(second);
    }
  }

  // One half of the first key's slice, and then that half of the second's.
  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice first, Slice second, int half) {
    if constexpr (F == Format::bfloat16) {
      return _mm512_maskz_broadcast_f32x8(0xFFFF, first.template part<__m256>(half));
    } else if constexpr (bits_of(F) == 8) {
      static constexpr ByteOrder by_half([](int i) { return i % 16 + i / 32 * 16 + i / 16 % 2 * kSecond; });
      Vec halves[2];
      lookup(first, second, by_half, halves[0], halves[1]);
      return halves[half];
    } else {
      static constexpr Table<char, 64> nibble_bits([](int i) { return i / 2 % 16 * 4; });
      const __m512i both = _mm512_mask_set1_epi64(_mm512_set1_epi64(first.template part<i64>(half)), 0xF0,
                                                  second.template part<i64>(half));
      return (Vec)from_nibbles(_mm512_multishift_epi64_epi8(nibble_bits.vector(), both));
    }
  }

  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    if constexpr (bits_of(F) == 8) {
      static constexpr ByteOrder by_column([](int i) { return i / 2 + i % 2 * kSecond; });
      lookup(first, second, by_column, out[0][0], out[0][1]);
    } else if constexpr (F == Format::int4) {
      static constexpr Table<char, 64> by_byte([](int i) { return i / 4 + i / 2 % 2 * kSecond; });
      const auto bytes_of = [](Slice slice)
                                HAL_LAMBDA { return _mm512_castsi128_si512((__m128i)slice.template part<Bytes>()); };
      const __m512i bytes = _mm512_permutex2var_epi8(bytes_of(first), by_byte.vector(), bytes_of(second));
      out[0][0] = (Vec)from_nibbles(bytes), out[0][1] = (Vec)from_nibbles(_mm512_srli_epi16(bytes, 4));
    } else {
      const __m512i a = pairs(first), b = pairs(second);
      out[0][0] = (Vec)_mm512_unpacklo_epi16(a, b), out[0][1] = (Vec)_mm512_unpackhi_epi16(a, b);
    }
  }

 private:
  // Each 16 bits of `codes` hold a number in their lowest four.
  static HAL_INLINE __m512i from_nibbles(__m512i codes) {
    static constexpr Table<short, 32> numbers([](int i) {
      const int number = (i % 16 ^ 8) - 8;
      return Integers ? number : bf16_bits(number, 0);
    });
    return _mm512_permutexvar_epi16(codes, numbers.vector());
  }

  template <class Slice>
  static HAL_INLINE __m512i pairs(Slice slice) {
    if constexpr (F == Format::bfloat16) return (__m512i)slice.template part<Words>();
    const Words bytes = (Words)_mm512_cvtepu8_epi32((__m128i)slice.template part<Bytes>());
    return from_nibbles((__m512i)(bytes | bytes << 12));
  }

  // Looks up the low and the high byte of all 64 numbers, and joins them in the given order.
  template <class Slice>
  static HAL_INLINE void lookup(Slice first, Slice second, const ByteOrder& order, Vec& out0, Vec& out1) {
    static constexpr Table<unsigned char, 128> lows([](int code) { return magnitude_bits(F, code) & 0xFF; });
    static constexpr Table<unsigned char, 128> highs([](int code) { return magnitude_bits(F, code) >> 8; });
    const auto bytes_of = [](Slice slice)
                              HAL_LAMBDA { return _mm512_castsi256_si512((__m256i)slice.template part<BytePairs>()); };
    const __m512i bytes = _mm512_permutex2var_epi8(bytes_of(first), order.vector(), bytes_of(second));
    const __m512i codes = F == Format::int8 ? _mm512_abs_epi8(bytes) : bytes;
    constexpr bool kHasNegativeZero = F == Format::float8_e4m3fn || F == Format::float8_e5m2;
    const __mmask64 used = kHasNegativeZero ? ~__mmask64() : _mm512_test_epi8_mask(bytes, bytes);
    const __m512i low = Integers ? bytes : _mm512_maskz_permutex2var_epi8(used, lows.vector(0), codes, lows.vector(1));
    const __m512i high = Integers ? _mm512_movm_epi8(_mm512_movepi8_mask(bytes))
                                  : _mm512_maskz_permutex2var_epi8(used, highs.vector(0), codes, highs.vector(1)) |
                                        (bytes & _mm512_set1_epi8(-128));
    out0 = (Vec)_mm512_unpacklo_epi8(low, high), out1 = (Vec)_mm512_unpackhi_epi8(low, high);
  }
};

// Values whose two rows were already joined.
struct Bf16PairReader : Bf16Math {
  static constexpr Format kFormat = Format::bfloat16;
  static constexpr int kSpareRegisters = 0;

  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    out[0][0] = first.template part<Vec>(), out[0][1] = second.template part<Vec>();
  }
};

// Its two operands are the even columns of two rows, and the odd ones. It looks codes up in their scales' tables.
template <Format F>
struct Bf16Fp4Reader : Bf16Math {
  static constexpr Format kFormat = F;
  static constexpr int kSpareRegisters = 8;

  template <class Slice>
  static HAL_INLINE void keys(Slice first, Slice second, Vec (&out)[2][kOperands]) {
    const Vec halves[2] = {key_operand(first, second, 0), key_operand(first, second, 1)};
    out[0][0] = shuffle<Zip<8, kLanes, 0>>(halves[0], halves[1]);
    out[1][0] = shuffle<Zip<8, kLanes, 1>>(halves[0], halves[1]);
  }

  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice first, Slice second, int half) {
    static constexpr Table<short, 32> by_key([](int i) { return source(i / 16, i % 16); });
    Vec halves[2];
    lookup(first, second, by_key.vector(), halves);
    return halves[half];
  }

  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    static constexpr Table<short, 32> by_column([](int i) { return source(i % 2, i / 2); });
    lookup(first, second, by_column.vector(), out[0]);
  }

 private:
  static constexpr int kGroups = kSlice / group_of(F);
  static constexpr Table<short, kScaleCodes * 16> kNumbers{[](int i) { return fp4_bits(F, i / 16, i % 16); }};

  // Its low byte says where that byte of a row's slice is, and its high byte which table the byte's codes use.
  static constexpr int source(int row, int byte) {
    return (row * kSecond + byte) | (row + byte * kGroups / 16 * 2) << 8;
  }

  template <class Slice>
  static HAL_INLINE void lookup(Slice first, Slice second, __m512i sources, Vec (&out)[2]) {
    const auto bytes_of = [](Slice slice)
                              HAL_LAMBDA { return _mm512_castsi128_si512((__m128i)slice.template part<Bytes>()); };
    const auto tables = [&](int group) HAL_LAMBDA {
      const auto of = [&](Slice slice)
                          HAL_LAMBDA { return load<__m256i>(kNumbers.entries + slice.template scale<F>(group) * 16); };
      return _mm512_inserti64x4(_mm512_castsi256_si512(of(first)), of(second), 1);
    };
    // The high bytes stay, so that a shift leaves an odd code with the number of its table above it.
    const Halves both =
        (Halves)_mm512_mask2_permutex2var_epi8(bytes_of(first), sources, 0x5555555555555555, bytes_of(second));
    const Halves codes[2] = {(both & 0xF) | (Halves)sources >> 8 << 4, both >> 4};
    HAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      out[half] = (Vec)(kGroups == 1 ? _mm512_permutexvar_epi16((__m512i)codes[half], tables(0))
                                     : _mm512_permutex2var_epi16(tables(0), (__m512i)codes[half], tables(1)));
    }
  }
};

}  // namespace
}  // namespace hal
