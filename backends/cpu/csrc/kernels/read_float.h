// A kind of arithmetic has a multiply-add, and a reader for each format, which turns a cache's slices into the operands
// of that multiply-add. This kind computes in float32.
//
// Readers take two keys at a time, because the bf16 one packs a pair into each lane. A slice of a key, or of a
// query, is kOperands operands. A slice of two values is kOperands pairs of operands, which add into a pair of sums.
#pragma once

#include "dispatch.h"
#include "slices.h"

namespace hal {
namespace {

template <Format F>
struct FloatReader;

struct FloatMath {
  static constexpr int kOperands = 2;
  template <Format F>
  using Reader = FloatReader<F>;
  // The readers of what `keys` and `values` gave.
  using DecodedKeys = FloatReader<Format::float32>;
  using DecodedValues = DecodedKeys;
  // In queries. NEON decodes in the pipes that multiply, so it keeps all costly decoding out of its products.
  static constexpr int kDecodeOnceFrom = kIsNeon ? 1 : 5;

  // The narrow kernel multiplies a slice of a key in parts, each by so many floats of a query. A vector may hold that
  // part of two keys, or of two queries.
  static constexpr int kParts = 2, kQueryFloats = kLanes, kKeysInVector = 1, kQueriesInVector = 1;

  static constexpr bool reads(Format) { return true; }
  // An operand times this is the stored number.
  static float unit(Format format) { return decoded_unit(format); }

  using Sum = Vec;
  static HAL_INLINE Vec as_float(Vec sum) { return sum; }
  static HAL_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if HAL_LANES == 8  // g++ would pick forms that move the sum, and run out of registers
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#elif defined(HAL_NEON)
    asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
#else
    return fma(a, b, sum);
#endif
  }
#ifdef HAL_NEON
  // By one lane of `a`, which may be a float.
  template <int Lane = 0, class Lanes>
  static HAL_INLINE Vec multiply_add(Lanes a, Vec b, Vec sum) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(b), "w"(a), "n"(Lane));
    return sum;
  }
#endif

  static HAL_INLINE Vec query_operand(const float* part) { return load_floats(part); }

  // Calls body(reader) with the reader of those keys.
  template <class Body>
  static void with_key_reader(const Side& key, const Body& body) {
    with_reader<FloatMath>(key.format, body);
  }

  // Calls body(arithmetic) with the one whose multiply-add suits that reader's operands.
  template <class Body>
  static HAL_INLINE void with_key_math(const Side&, const Body& body) {
    body(FloatMath());
  }

  // Turns a query's floats into its operands, in place, with its columns in the order that the keys' reader gives.
  static void query(const Side& key, float* to) {
    for (int column = 0; column < key.dim; column += kSlice) {
      Vec v[2] = {load(to + column), load(to + column + kLanes)};
      to_decoded_order(format_at(key.format, column), v);
      store(to + column, v[0]), store(to + column + kLanes, v[1]);
    }
  }

  // Puts a pair of sums of values, which come in their reader's order, in the order of their columns.
  static HAL_INLINE void put_in_order(Format values, Vec (&sums)[2]) { to_column_order(values, sums); }

  // Writes a slice of an output of `dim` elements, from `column` on.
  static HAL_INLINE void encode(const Vec (&slice)[2], Format dtype, char* out, int column, int dim) {
    encode_floats(dtype, out, column, dim, slice[0]), encode_floats(dtype, out, column + kLanes, dim, slice[1]);
  }

  // The operands for two vectors of weights: of consecutive keys, or of two keys for the same queries.
  static HAL_INLINE void weights_along(Vec first, Vec second, Vec (&out)[kOperands]) {
    out[0] = first, out[1] = second;
  }
  static HAL_INLINE void weights_across(Vec first, Vec second, Vec (&out)[kOperands]) {
    out[0] = first, out[1] = second;
  }

  // Multiplies weights' operands, which lie `stride` floats apart, by the factors of their first and second keys.
  static HAL_INLINE void scale_weights(const float* from, i64 stride, const Vec (&factors)[2], float* to) {
    store(to, load(from) * factors[0]), store(to + stride, load(from + stride) * factors[1]);
  }
};

template <Format F>
struct FloatReader : FloatMath {
  static constexpr Format kFormat = F;
  // What decoding needs beside its result, unless each vector of a slice is decoded by itself.
  static constexpr int kSpareRegisters =
      (kIsNeon ? F == Format::float32 || F == Format::bfloat16 : !is_quantised(F) || F == Format::int8) ? 0 : 4;

  template <class Slice>
  static HAL_INLINE void keys(Slice first, Slice second, Vec (&out)[2][kOperands]) {
    decode<F>(first, out[0]), decode<F>(second, out[1]);
  }

  template <class Slice>
  static HAL_INLINE Vec key_operand(Slice key, Slice, int part) {
    Vec parts[kParts];
    decode<F>(key, parts);
    return parts[part];
  }

  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    keys(first, second, out);
  }
};

}  // namespace
}  // namespace hal
