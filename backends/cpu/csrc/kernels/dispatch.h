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

// Cuts `rows` into groups of at most Most, as evenly as it can, and calls body(constant size, first row).
template <int Most, class Body>
HAL_INLINE void for_even_groups(i64 rows, const Body& body) {
  for (int row = 0, groups = int(cdiv(rows, Most)); groups; --groups) {
    const int count = (int(rows) - row + groups - 1) / groups;
    with_constant<Most>(count, [&](auto constant) { body(constant, row); });
    row += count;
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
