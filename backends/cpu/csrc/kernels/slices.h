// Rows are read a slice at a time: two vectors' worth of elements, of any format, as floats.
#pragma once

#include "fp4.h"

namespace hal {
namespace {

constexpr int kSlice = 2 * kLanes;

constexpr int slice_bytes(Format format) { return kSlice * bits_of(format) / 8; }
constexpr int slices_in(int dim) { return int(cdiv(dim, kSlice)); }

HAL_INLINE void prefetch_row(const char* row, i64 bytes) {
  for (i64 byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 0, 2);
}

struct WholeSlice {
  const char *data, *scales;  // only fp4 has the second

  // The slice so many further on. Unless this one is the first of a group, they must end within its group.
  template <Format F>
  HAL_INLINE WholeSlice later(std::size_t slices) const {
    const std::size_t groups = kSlice < group_of(F) ? slices / (group_of(F) / kSlice) : slices * (kSlice / group_of(F));
    return {data + slices * slice_bytes(F), scales + groups};
  }
  static constexpr bool has(int) { return true; }
  HAL_INLINE WholeSlice moved(i64 by) const { return {data + by, scales + by}; }
  // The code of the scale of one half of it. Two codes are loaded together, which spares registers for addresses.
  template <Format F>
  HAL_INLINE std::size_t scale(int half) const {
    return group_of(F) < kSlice ? load<std::uint16_t>(scales) >> 8 * half & 0xFF : load<std::uint8_t>(scales);
  }
  template <class V>
  HAL_INLINE V part(int index = 0) const {
    return load<V>(data + index * sizeof(V));
  }
};

// A row's last slice. What lies past the row is not touched, and reads as zeros.
struct ShortSlice {
  WholeSlice whole;
  int bytes;

  template <Format F>
  HAL_INLINE ShortSlice later(std::size_t slices) const {
    return {whole.later<F>(slices), bytes};
  }
  HAL_INLINE bool has(int byte) const { return byte < bytes; }
  HAL_INLINE ShortSlice moved(i64 by) const { return {whole.moved(by), bytes}; }
  template <Format F>
  HAL_INLINE std::size_t scale(int half) const {
    return load<std::uint8_t>(whole.scales + (2 * bytes > group_of(F) ? half : 0));
  }
  template <class V>
  HAL_INLINE V part(int index = 0) const {
    const int offset = std::min<int>(index * sizeof(V), bytes);
    const Words words = load_bytes(whole.data + offset, std::min<int>(bytes - offset, sizeof(V)));
    return load<V>(&words);
  }
};

template <Format F>
HAL_INLINE WholeSlice first_slice(const char* row, int width) {
  return {row, is_fp4(F) ? row + unsigned(width) / 2 : row};
}

// Calls body(index, slice_of) for each slice of the first `dim` of a row's `width` elements, where slice_of(row) is
// that slice. `dim` is a multiple of 8, unless the row is Ragged.
template <Format F, bool Ragged = false, class Body>
HAL_INLINE void for_slices(int dim, int width, const Body& body, i64 first = 0) {
  // A row of whole groups may end in a whole slice. If `dim` stops within it, its other columns are never used.
  constexpr bool kAlwaysWhole = (kSlice == 8 && !Ragged) || (is_fp4(F) && group_of(F) >= kSlice);
  const i64 whole = unsigned(kAlwaysWhole ? dim + kSlice - 1 : dim) / kSlice;
  for (i64 index = first, byte = first * slice_bytes(F); byte < whole * slice_bytes(F); ++index) {
    body(index, [&](const char* row) HAL_LAMBDA {
      return WholeSlice{row + byte, first_slice<F>(row, width).template later<F>(index).scales};
    });
    byte = opaque(byte + slice_bytes(F));
  }
  if constexpr (!kAlwaysWhole) {
    if (const int bytes = unsigned(dim) % kSlice * bits_of(F) / 8; bytes) {
      body(whole, [&](const char* row)
                      HAL_LAMBDA { return ShortSlice{first_slice<F>(row, width).template later<F>(whole), bytes}; });
    }
  }
}

// A decoded number times this is the stored one: e4m3 goes through float16, whose exponent bias is larger.
constexpr float decoded_unit(Format f) {
  return f == Format::float8_e4m3fn ? 256 : f == Format::float8_e4m3fnuz ? 128 : 1;
}

template <Format F>
HAL_INLINE Halves float8_as_float16(Halves sign_extended) {
  if constexpr (F == Format::float8_e5m2) return sign_extended << 8;
  // Bit 14 is now a copy of the sign. It must be 0, or 1 for a NaN.
  const Halves shifted = sign_extended << 7;
  if constexpr (F == Format::float8_e4m3fn) return shifted ^ ((shifted + 0x80) & 0x4000);
  return shifted == 0xC000 ? Halves{} + 0x7E00 : shifted & 0xBFFF;
}

// With few registers, none can be spared for it.
HAL_INLINE Words high_halves() {
  static constexpr Table<unsigned, kLanes> mask([](int) { return 0xFFFF0000; });
  return kRegisters > 16 ? Words{} + 0xFFFF0000 : *reinterpret_cast<const Words*>(opaque(mask.entries + 0));
}

template <Format F, class Slice>
HAL_INLINE void decode(Slice slice, Vec (&out)[2]) {
  if constexpr (F == Format::float32) {
    out[0] = slice.template part<Vec>(0), out[1] = slice.template part<Vec>(1);
  } else if constexpr (F == Format::float16) {
    out[0] = from_float16(slice.template part<HalfVec>(0)), out[1] = from_float16(slice.template part<HalfVec>(1));
  } else if constexpr (F == Format::bfloat16) {
    const Words pairs = slice.template part<Words>();
    out[0] = (Vec)(pairs << 16), out[1] = (Vec)(pairs & high_halves());
#ifdef HAL_NEON
  } else if constexpr (F == Format::int8) {
    const Shorts numbers = (Shorts)widen(slice.template part<BytePairs>());
    out[0] = to_float(vmovl_s16(vget_low_s16(numbers))), out[1] = to_float(vmovl_high_s16(numbers));
  } else if constexpr (F == Format::int4) {
    decode_fp4<F>(slice, out);
#endif
  } else if constexpr (F == Format::int8) {
    out[0] = to_float(widen(slice.template part<Bytes>(0))), out[1] = to_float(widen(slice.template part<Bytes>(1)));
  } else if constexpr (F == Format::int4) {
    const Ints pairs = widen(slice.template part<Bytes>());
#if HAL_LANES == 16
    const Vec nibbles = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    out[0] = _mm512_permutexvar_ps((__m512i)pairs, nibbles);
#else
    out[0] = to_float((Ints)((Words)pairs << 28) >> 28);
#endif
    out[1] = to_float(pairs >> 4);
  } else if constexpr (is_fp4(F)) {
    decode_fp4<F>(slice, out);
  } else {
    const Halves halves = float8_as_float16<F>(widen(slice.template part<BytePairs>()));
    out[0] = from_float16(half_of<0>(halves)), out[1] = from_float16(half_of<1>(halves));
  }
}

// A slice of two rows as a reader's operands, for keys or for values.
template <class Reader, bool Values, class Slice>
HAL_INLINE void decode_pair(Slice first, Slice second, Vec (&out)[2 * Reader::kOperands]) {
  constexpr int kColumns = Values ? 2 : Reader::kOperands;
  Vec operands[2 * Reader::kOperands / kColumns][kColumns];
  if constexpr (Values) Reader::values(first, second, operands);
  if constexpr (!Values) Reader::keys(first, second, operands);
  HAL_UNROLL
  for (int i = 0; i < 2 * Reader::kOperands; ++i) out[i] = operands[i / kColumns][i % kColumns];
}

HAL_INLINE void zip(Vec (&v)[2]) {
  const Vec low = shuffle<Zip<1, kLanes, 0>>(v[0], v[1]);
  v[1] = shuffle<Zip<1, kLanes, 1>>(v[0], v[1]), v[0] = low;
}

HAL_INLINE void unzip(Vec (&v)[2]) {
  const Vec even = shuffle<Unzip<1, 0>>(v[0], v[1]);
  v[1] = shuffle<Unzip<1, 1>>(v[0], v[1]), v[0] = even;
}

// The shuffles that take one vector of a slice of fp4 from decoded order into that of its columns, or back.
template <int Half, bool Back>
struct Fp4Order {
  static constexpr int lane(int i) {
    int found = 0;
    while (fp4_column(found) != Half * kLanes + i) ++found;
    return Back ? fp4_column(Half * kLanes + i) : found;
  }
};

template <bool Back>
HAL_INLINE void reorder(Format f, Vec (&v)[2]) {
  if (f == Format::bfloat16 || f == Format::int4) return Back ? unzip(v) : zip(v);
  if (!is_fp4(f)) return;
  const Vec low = shuffle<Fp4Order<0, Back>>(v[0], v[1]);
  v[1] = shuffle<Fp4Order<1, Back>>(v[0], v[1]), v[0] = low;
}

// Each format decodes in the order that is fastest for it, such as a vector of the even elements and one of the odd.
HAL_INLINE void to_column_order(Format f, Vec (&v)[2]) { reorder<false>(f, v); }
HAL_INLINE void to_decoded_order(Format f, Vec (&v)[2]) { reorder<true>(f, v); }

// A row's stored numbers, in order, padded with zeros to whole slices.
template <Format F>
HAL_INLINE void decode_row(const char* row, int dim, float* to) {
  for_slices<F>(dim, dim, [&](i64 index, auto slice_of) HAL_LAMBDA {
    Vec v[2];
    decode<F>(slice_of(row), v);
    to_column_order(F, v);
    if (decoded_unit(F) != 1) v[0] *= decoded_unit(F), v[1] *= decoded_unit(F);
    store(to + index * kSlice, v[0]), store(to + index * kSlice + kLanes, v[1]);
  });
}

inline void decode_float_row(Format dtype, const char* row, int dim, float* to) {
  if (dtype == Format::bfloat16) return decode_row<Format::bfloat16>(row, dim, to);
  if (dtype == Format::float16) return decode_row<Format::float16>(row, dim, to);
  decode_row<Format::float32>(row, dim, to);
}

// NaN if the row holds one: as integers, a NaN's bits are the largest.
HAL_INLINE float largest_magnitude(const float* row, int dim) {
  Ints largest{};
  for (int column = 0; column < dim; column += kLanes) {
    const Ints bits = (Ints)abs(load(row + column));
    largest = bits > largest ? bits : largest;
  }
  return any_lane((Vec)largest != (Vec)largest) ? std::numeric_limits<float>::quiet_NaN() : max_of_lanes((Vec)largest);
}

// Stores the first `count` lanes, where that is a multiple of 8 or at least the vector's length.
template <class V>
HAL_INLINE void store_lanes(char* to, V v, int count) {
  if (count >= kLanes) return void(std::memcpy(to, &v, sizeof v));
  if (count > 0) std::memcpy(to, &v, sizeof v / 2);
}

HAL_INLINE void encode_floats(Format dtype, char* row, int column, int dim, Vec v) {
  if (column >= dim) return;
  if (dtype == Format::float32) return store_lanes(row + 4 * column, v, dim - column);
  store_lanes(row + 2 * column, dtype == Format::float16 ? to_float16(v) : to_bfloat16(v), dim - column);
}

}  // namespace
}  // namespace hal
