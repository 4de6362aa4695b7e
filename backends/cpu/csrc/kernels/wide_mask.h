// The mask for a panel, whose lanes each have a line of it. Neighbours share their line unless heads differ.
#pragma once

#include "keys.h"
#include "wide_products.h"

namespace hal {
namespace {

// `keys`, less those at either end that every line hides.
inline Span trim_by_mask(const MaskReader& mask, const char* const* lines, i64 count, Span keys) {
  Span seen;
  for (i64 lane = 0; lane < count && !seen.holds(keys); ++lane) {
    if (!lane || lines[lane] != lines[lane - 1]) seen = seen.joined(mask.trimmed(lines[lane], keys));
  }
  return seen;
}

// Fills biases[key][kPanel] for the keys at `positions`, and up to a vector more. Returns false if all are 0.
__attribute__((noinline)) bool read_biases(const Keys& source, const char* const* lines, int lanes,
                                           const std::int32_t* positions, i64 count, float* biases) {
  const auto read = [&](const char* line, i64 first) HAL_LAMBDA {
    if (!source.is_sifted()) return source.mask.biases(line, positions[first]);
    float picked[kLanes] = {};
    for (i64 i = 0; i < std::min<i64>(kLanes, count - first); ++i)
      picked[i] = source.mask.bias(line, positions[first + i]);
    return load(picked);
  };
  Words any_bits{};
  for (int first_lane = 0; first_lane < lanes; first_lane += kLanes, lines += kLanes) {
    for (i64 key = 0; key < count; key += kLanes) {
      Vec square[kLanes];
      HAL_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = lane && lines[lane] == lines[lane - 1] ? square[lane - 1] : read(lines[lane], key);
        any_bits |= (Words)square[lane];
      }
      store_transposed(square, biases + key * kPanel + first_lane);
    }
  }
  return any_lane((Ints)any_bits);
}

}  // namespace
}  // namespace hal
