// A tile of one head's keys and values, decoded once for all the panels that use it.
#pragma once

#include "state.h"
#include "wide_products.h"

namespace hal {
namespace {

template <class Reader>
struct WideTile {
  const Cache& cache;
  const BlockList table;
  i64 head;
  float *keys, *values;  // [slice][key][operands] and [slice][operand][kSlice]
  i64 begin = 0, end = 0;
  float k_scales[kWideTile + 1], v_scales[kWideTile + 1];

  static i64 floats(const Cache& cache) {
    return round_up((slices_in(cache.key_dim) + slices_in(cache.value_dim)) * kStagedSlice<Reader>, 16);
  }

  WideTile(const Call& call, i64 seq, i64 head, float* memory)
      : cache(call.cache),
        table(call.batch.table(seq, head)),
        head(head),
        keys(memory),
        values(memory + slices_in(cache.key_dim) * kStagedSlice<Reader>) {}

  bool has_scales() const { return is_quantised(Reader::kFormat) && cache.scales == Scales::token; }

  // Stages the keys from `first` to the next multiple of kWideTile, or to `limit`. An odd last one is doubled.
  template <bool WithValues>
  void stage(i64 first, i64 limit) {
    constexpr int kPairFloats = 2 * Reader::kOperands * kLanes;
    begin = first, end = std::min(limit, (first / kWideTile + 1) * kWideTile);
    BlockCursor at(table, cache.block_size, begin);
    for (i64 key = 0; key < end - begin; key += 2) {
      if (key) at.advance();
      const BlockCursor a = at;
      if (key + 1 < end - begin) at.advance();
      const auto copy = [&](const Paged& from, int dim, float* to, auto read) HAL_LAMBDA {
        const char *row_a = from.at(a, head), *row_b = from.at(at, head);
        for_slices<Reader::kFormat>(dim, [&](i64 slice, auto slice_of) HAL_LAMBDA {
          read(slice_of(row_a), slice_of(row_b), to + slice * kStagedSlice<Reader> + key / 2 * kPairFloats);
        });
      };
      copy(cache.key, cache.key_dim, keys, [](auto x, auto y, float* to) HAL_LAMBDA {
        Vec operands[2][Reader::kOperands];
        Reader::keys(x, y, operands);
        store_all(to, operands);
      });
      if (WithValues) {
        copy(cache.value, cache.value_dim, values, [](auto x, auto y, float* to) HAL_LAMBDA {
          Vec operands[Reader::kOperands][2];
          Reader::values(x, y, operands);
          store_all(to, operands);
        });
      }
      if (has_scales()) {
        k_scales[key] = load<float>(cache.k_scale.at(a, head)),
        k_scales[key + 1] = load<float>(cache.k_scale.at(at, head));
        v_scales[key] = load<float>(cache.v_scale.at(a, head)),
        v_scales[key + 1] = load<float>(cache.v_scale.at(at, head));
      }
    }
  }

 private:
  template <int A, int B>
  static HAL_INLINE void store_all(float* to, const Vec (&operands)[A][B]) {
    HAL_UNROLL
    for (int i = 0; i < A * B; ++i) store(to + i * kLanes, operands[i / B][i % B]);
  }
};

// Fetches the next tile's rows a few at a time, between the patches of this tile's products.
class TileFetcher {
 public:
  TileFetcher(const Cache& cache, const BlockList table, i64 head, i64 begin, i64 end, i64 calls, bool values = true)
      : cache(cache),
        head(head),
        values(values && cache.value.data != cache.key.data),
        at(table, cache.block_size, begin),
        left(std::clamp<i64>(end - begin, 0, kWideTile)),
        rows_per_call(cdiv(left, calls)) {}

  void fetch_some() {
    for (i64 count = std::min(left, rows_per_call); count; --count, --left, at.advance()) {
      prefetch_row(cache.key.at(at, head), cache.key_dim, cache.format);
      if (values) prefetch_row(cache.value.at(at, head), cache.value_dim, cache.format);
    }
  }

 private:
  const Cache& cache;
  const i64 head;
  const bool values;
  BlockCursor at;
  i64 left;
  const i64 rows_per_call;
};

}  // namespace
}  // namespace hal
