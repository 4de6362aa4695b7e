// From values known at run time to template arguments.
#pragma once

#include "simd.h"

namespace hal {
namespace {

// Calls body(constant), where the constant equals `value`, which is from 1 to Most.
template <int Most, class Body>
HAL_INLINE void with_constant(int value, const Body& body) {
  if constexpr (Most > 1) {
    if (value < Most) return with_constant<Most - 1>(value, body);
  }
  body(std::integral_constant<int, Most>());
}

// Cuts `total` into groups of at most Most, as evenly as it can, and calls body(constant size, first).
template <int Most, class Body>
HAL_INLINE void for_even_groups(i64 total, const Body& body) {
  // Only a total of more than two groups needs a division.
  for (int first = 0, groups = int(cdiv(total, Most)); groups; --groups) {
    const int left = int(total) - first;
    const int count = groups == 1 ? left : groups == 2 ? (left + 1) / 2 : (left + groups - 1) / groups;
    with_constant<Most>(count, [&](auto constant) { body(constant, first); });
    first += count;
  }
}

template <Format F = Format::float32, class Body>
auto with_format(Format format, const Body& body) {
  if constexpr (F != Format::int4) {
    if (format != F) return with_format<static_cast<Format>(static_cast<int>(F) + 1)>(format, body);
  }
  return body(std::integral_constant<Format, F>());
}

}  // namespace
}  // namespace hal
