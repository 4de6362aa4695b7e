// The narrow kernel's dot products with int8 and int4 keys in integer arithmetic, which spares it most of the decoding.
//
// A bf16 query is scaled by a power of two and rounded to 16-bit integers. That is exact, except for elements far below
// its largest. So each query has a largest key scale up to which no logit can move by more than kHarmlessError. With a
// tile that holds a larger scale, that query takes the usual product.
//
// Values stay in floats. Fixed-point weights would lose a key that is far lighter than its tile's heaviest, which
// breaks the tolerances.
#pragma once

#include "narrow_keys.h"
#include "query.h"
#include "read_integers.h"

namespace hal {
namespace {

// A unit's queries as integers, in a thread's scratch memory.
class IntegerQueries {
 public:
  static bool serve(const Call& call) {
    return kHasIntegerReader && is_integer(call.cache.key.format) && call.dtype == Format::bfloat16;
  }

  static i64 floats(const Cache& cache, i64 queries) { return queries * (parts(cache.key) * 2 * kPartFloats + 1); }

  IntegerQueries(const Call& call, const Unit& unit, float* memory)
      : key(call.cache.key),
        unit(unit),
        stride((unit.queries | 1) * kPartFloats),
        operands(memory),
        largest_scales(operands + unit.heads * parts(key) * stride) {}

  // `row` and `scale` are what a QueryReader gave. It rescales both, so that either product gives the same units.
  void pack(i64 head, i64 query, float* row, LogitScale& scale) const {
    const int numbers = kIntegerBits / bits_of(key.format), padded = parts(key) * kPartElements;
    std::fill(row + key.dim, row + padded, 0);

    // The largest element gets 15 bits. A query that is not finite leaves an error that is NaN, and never fits.
    const float step = std::ldexp(1.f, std::clamp(std::ilogb(largest_magnitude(row, padded)), -100, 127) - 14);
    scale.early = std::clamp(scale.early * step, kLowest, -kLowest);
    alignas(64) std::int32_t integers[kMaxDim];
    Vec errors{};
    for (int column = 0; column < padded; column += kLanes) {
      const Vec exact = load(row + column) / step, rounded = exact + kRounder;
      errors += abs(exact - (rounded - kRounder));
      store(row + column, exact), store(reinterpret_cast<float*>(integers + column), rounded);
    }
    for (int part = 0; part < parts(key); ++part) {
      float* const to = operands + (head * parts(key) + part) * stride + query * kPartFloats;
      const std::int32_t* const first = integers + part / numbers * numbers * kPartElements + part % numbers;
      with_constant<4>(numbers, [&](auto constant) HAL_LAMBDA {
        for (int i = 0; i < kPartElements; ++i) set_integer(to, i, std::int16_t(first[constant * i]));
      });
    }
    const float largest_key = 1 << (bits_of(key.format) - 1);
    const float worst_error = sum_of_lanes(errors) * largest_key * std::abs(scale.early) * std::abs(scale.late);
    largest_scales[head * unit.queries + query] = kHarmlessError / worst_error;
  }

  // Does the product `keys`, whose first head and query are the unit's `head` and `first`. `scales` are the tile's
  // token scales, and `spare` is shaped like the product's weights.
  template <class Usual>
  HAL_INLINE void dot(const Product& keys, i64 head, i64 first, const float (*scales)[kNarrowTile], const Usual& usual,
                      float* spare, Fetcher& fetcher) const {
    const auto for_fitting = [&](const auto& body) HAL_LAMBDA {
      for (i64 h = 0; h < keys.heads; ++h) {
        const float* const limits = largest_scales + (head + h) * unit.queries + first;
        const float scale = key.has_token_scales() ? largest_magnitude(scales[h], kNarrowTile) : 1;
        // A rotated query is made of integers already.
        for (i64 q = 0; q < keys.queries; ++q) {
          if (scale <= limits[q] || key.rotation) body((h * keys.queries + q) * kNarrowTile);
        }
      }
    };
    i64 fitting = 0;
    for_fitting([&](i64) { ++fitting; });
    Product integers = keys;
    integers.stride = stride, integers.head_floats = parts(key) * stride;
    integers.vectors = operands + head * integers.head_floats + first * kPartFloats;
    if (fitting == keys.heads * keys.queries) return multiply(integers, fetcher);
    usual(keys, fetcher);
    if (!fitting) return;
    integers.weights = spare, integers.work = 0;
    multiply(integers, fetcher);
    for_fitting([&](i64 at) { std::copy_n(spare + at, keys.columns.end, keys.weights + at); });
  }

 private:
  // Half of what rounding a weight to bf16 may do.
  static constexpr float kHarmlessError = 0x1p-9f;
  static constexpr int kPartElements = kIntegerPart, kPartFloats = kIntegerPartFloats;

  const Side& key;
  const Unit& unit;
  const i64 stride;             // between parts
  float* const operands;        // [head][part][query][kPartFloats]
  float* const largest_scales;  // [head][query]

  static int parts(const Side& key) {
    return is_integer(key.format)
               ? int(cdiv(key.row_bytes, kPartElements * kIntegerBits / 8)) * kIntegerBits / bits_of(key.format)
               : 0;
  }

  void multiply([[maybe_unused]] Product keys, [[maybe_unused]] Fetcher& fetcher) const {
#if HAL_LANES > 4 || defined(HAL_NEON_DOT)
    constexpr int kBits = bits_of(IntegerReader<Format::int8>::kFormat);
    keys.dim = int(key.row_bytes) * 8 / kBits, keys.work = keys.work ? kBits : 0;
    (key.format == Format::int8 ? dot_keys<IntegerReader<Format::int8>>
                                : dot_keys<IntegerReader<Format::int4>>)(keys, fetcher);
#endif
  }
};

}  // namespace
}  // namespace hal
