// A reader turns a cache's slices into the operands of its multiply-add. This one computes in float32.
//
// Readers take two keys at a time, because the bf16 one packs a pair into each lane. A slice of a key, or of a
// query, is kOperands operands. A slice of two values is kOperands pairs of operands, which add into a pair of sums.
#pragma once

#include "slices.h"

namespace hal {
namespace {

template <Format F>
struct FloatReader {
  static constexpr Format kFormat = F;
  static constexpr int kOperands = 2;
  static constexpr float kUnit = decoded_unit(F);
  static constexpr bool kPrecise = bits_of(F) != 16;

  static HAL_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }

  template <class Slice>
  static HAL_INLINE void keys(Slice first, Slice second, Vec (&out)[2][kOperands]) {
    decode<F>(first, out[0]), decode<F>(second, out[1]);
  }

  template <class Slice>
  static HAL_INLINE void values(Slice first, Slice second, Vec (&out)[kOperands][2]) {
    keys(first, second, out);
  }

  // Writes a query's operands, with its columns in the order that `keys` gives.
  static void query(Format dtype, const char* from, int dim, float* to) {
    decode_float_row(dtype, from, dim, to);
    for (int column = 0; decodes_unzipped(F) && column < dim; column += kSlice) {
      Vec v[2] = {load(to + column), load(to + column + kLanes)};
      unzip(v);
      store(to + column, v[0]), store(to + column + kLanes, v[1]);
    }
  }

  // Writes a pair of sums of `values` to an output of `dim` elements, from `column` on.
  static HAL_INLINE void output(Vec (&sums)[2], Format dtype, char* out, int column, int dim) {
    if (decodes_unzipped(F)) zip(sums);
    encode_floats(dtype, out, column, dim, sums[0]), encode_floats(dtype, out, column + kLanes, dim, sums[1]);
  }

  // The operands for two vectors of weights: of consecutive keys, or of two keys for the same queries.
  static HAL_INLINE void weights_along(Vec first, Vec second, Vec (&out)[kOperands]) {
    out[0] = first, out[1] = second;
  }
  static HAL_INLINE void weights_across(Vec first, Vec second, Vec (&out)[kOperands]) {
    out[0] = first, out[1] = second;
  }
};

}  // namespace
}  // namespace hal
