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

// Calls body(constant) for each from 0 up to Count.
template <int Count, class Body>
HAL_INLINE void for_constants(const Body& body) {
  if constexpr (Count > 1) for_constants<Count - 1>(body);
  body(std::integral_constant<int, Count - 1>());
}

// Cuts a number of things into groups of at most Most, as evenly as it can.
template <int Most>
class EvenGroups {
 public:
  explicit EvenGroups(i64 things)
      : groups(int(cdiv(things, Most))), size(int(things) / groups), larger(int(things) % groups) {}

  // Calls body(constant size, first) for each group.
  template <class Body>
  HAL_INLINE void for_each(const Body& body) const {
    for (i64 group = 0, first = 0; group < groups; ++group) {
      const int count = size + (group < larger);
      with_constant<Most>(count, [&](auto constant) HAL_LAMBDA { body(constant, first); });
      first += count;
    }
  }

 private:
  int groups, size, larger;  // the first `larger` groups have one more than `size`
};

// Calls body(std::true_type()) or body(std::false_type()).
template <class Body>
HAL_INLINE void with_flag(bool flag, const Body& body) {
  flag ? body(std::true_type()) : body(std::false_type());
}

template <Format F = Format::float32, class Body>
auto with_format(Format format, const Body& body) {
  if constexpr (F != Format::fp8_ds_mla) {
    if (format != F) return with_format<static_cast<Format>(static_cast<int>(F) + 1)>(format, body);
  }
  return body(std::integral_constant<Format, F>());
}

// Calls body(reader) with the arithmetic's reader for a format, which must be one that it reads, without segments.
template <class Math, class Body>
void with_reader(Format format, const Body& body) {
  with_format(format, [&](auto constant) {
    if constexpr (Math::reads(constant) && !has_segments(constant)) body(typename Math::template Reader<constant>());
  });
}

}  // namespace
}  // namespace hal
