// A query, made ready for its dot products with keys' stored numbers.
#pragma once

#include "../rotation.h"
#include "dispatch.h"
#include "logits.h"
#include "slices.h"

namespace hal {
namespace {

// A dot product times `early`, its key's token scale and `late`, in that order, is a logit. Without token scales, and
// for all but extreme queries, `late` is 1.
struct LogitScale {
  float early, late;
};

// A rotated query is no longer exact in bf16, and keys with a common bias would all share that rounding error. So where
// the keys are integers, it is rounded to 16-bit integers, which multiply as fast.
inline bool has_integer_query(const Call& call) {
  return call.cache.key.is_rotated_integers() && call.dtype == Format::bfloat16;
}

// Reads the queries of one KV head. Each is multiplied by a power of two that brings its dot products near its logits,
// so that none overflows or vanishes on the way to a logit that would not.
template <class Math>
class QueryReader {
 public:
  QueryReader(const Call& call, i64 kv_head) : QueryReader(call, kv_head, call.batch.options.scale) {}
  QueryReader(const Call& call, i64 kv_head, double scale)
      : call(call),
        key(call.cache.key),
        factor(scale * Math::unit(key.format) * key.fixed_scale(kv_head)),
        usual_shift(std::clamp(exponent_of(factor), -kMostShift, kMostShift)),
        usual_scale{saturated(factor * power_of_two(-usual_shift)), 1} {}

  // Fills `row` with floats, rotated if the keys are, and padded with zeros to whole slices.
  HAL_INLINE LogitScale read(const Query& query, float* row) const {
    const char* const given = call.q.at(query.token, query.head);
    const Vec sizes = decode_shifted(given, usual_shift, row);
    const bool usual = any_above(sizes, power_of_two(kLeast)) && !any_above(sizes, power_of_two(kMost));
    LogitScale scale = usual ? usual_scale : read_extreme(given, row);
    if (key.rotation) key.rotation->apply(row);
    if (has_integer_query(call)) scale.early *= round_to_integers(row);
    return scale;
  }

  // Fills `row` with the arithmetic's operands.
  HAL_INLINE LogitScale read_operands(const Query& query, float* row) const {
    if constexpr (Math::kOperands == 1) {
      const char* const given = call.q.at(query.token, query.head);
      const bool direct = !key.rotation && !is_fp4(key.format) && usual_shift <= 0;
      if (direct && Math::lower_query(given, key.dim, -usual_shift, {kLeast - usual_shift, kMost}, row))
        return usual_scale;
    }
    const LogitScale scale = read(query, row);
    Math::query(key, row);
    return scale;
  }

 private:
  // The range of a shifted query's exponent. Its small elements stay normal, and its products with stored numbers
  // finite.
  static constexpr int kLeast = -40, kMost = 90;
  static constexpr int kMostShift = 126;
  // NEON holds an integer in two signed bytes. They reach 255 * 128, as a bf16 number of 15 bits does.
  static constexpr int kLargestInteger = kIsNeon ? 32640 : 32767;

  const Call& call;
  const Side& key;
  const double factor;
  const int usual_shift;
  const LogitScale usual_scale;

  static int exponent_of(double x) { return int(load<std::uint64_t>(&x) >> 52 & 0x7FF) - 1023; }

  static float power_of_two(int exponent) {
    const std::int32_t bits = (exponent + 127) << 23;
    return load<float>(&bits);
  }

  static float saturated(double x) { return float(std::clamp<double>(x, kLowest, -kLowest)); }

  // Returns each lane's largest magnitude.
  HAL_INLINE Vec decode_shifted(const char* given, int shift, float* row) const {
    Vec sizes{};
    const Vec power = splat(power_of_two(shift));
    with_constant<int(Format::bfloat16) + 1>(int(call.dtype) + 1, [&](auto number) HAL_LAMBDA {
      constexpr Format F = Format(number - 1);
      for_slices<F>(key.dim, key.dim, [&](i64 index, auto slice_of) HAL_LAMBDA {
        Vec v[2];
        decode<F>(slice_of(given), v);
        v[0] *= power, v[1] *= power;
        sizes = max(sizes, max(abs(v[0]), abs(v[1])));
        to_column_order(F, v);
        store(row + index * kSlice, v[0]), store(row + index * kSlice + kLanes, v[1]);
      });
    });
    return sizes;
  }

  __attribute__((cold, noinline)) LogitScale read_extreme(const char* given, float* row) const {
    decode_float_row(call.dtype, given, key.dim, row);
    const int exponent = exponent_of(largest_magnitude(row, key.dim));
    const int wanted = std::clamp(exponent + exponent_of(factor), kLeast, kMost) - exponent;
    const int shift = std::clamp(wanted, -kMostShift, kMostShift);
    decode_shifted(given, shift, row);
    const float rest = saturated(factor * power_of_two(-shift));
    return key.has_token_scales() ? LogitScale{1, rest} : LogitScale{rest, 1};
  }

  // Returns what one is worth. A row's products with int8 keys must add up within 32 bits.
  float round_to_integers(float* row) const {
    const float step =
        std::max(largest_magnitude(row, key.dim), 0x1p-100f) / (key.dim < 512 ? kLargestInteger : kLargestInteger / 2);
    for (int column = 0; column < key.dim; column += kLanes) {
      store(row + column, (load(row + column) / step + kRounder) - kRounder);
    }
    return step;
  }
};

}  // namespace
}  // namespace hal
