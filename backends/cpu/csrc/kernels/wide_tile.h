// A tile of one head's keys and values, decoded once for all the panels that use it.
#pragma once

#include "keys.h"
#include "state.h"
#include "wide_products.h"

namespace hal {
namespace {

template <class Reader>
struct WideTile {
  const Cache& cache;
  const Keys& source;
  i64 head;
  float *keys, *values;  // [slice][key][operands] and [slice][operand][kSlice]
  Span candidates;
  i64 count = 0;  // of keys
  std::int32_t positions[kWideTile];
  float k_scales[kWideTile + 1], v_scales[kWideTile + 1];

  static i64 floats(const Cache& cache) {
    return round_up((slices_in(cache.key_dim) + slices_in(cache.value_dim)) * kStagedSlice<Reader>, 16);
  }

  WideTile(const Cache& cache, const Keys& source, i64 head, float* memory)
      : cache(cache),
        source(source),
        head(head),
        keys(memory),
        values(memory + slices_in(cache.key_dim) * kStagedSlice<Reader>) {}

  bool has_scales() const { return is_quantised(Reader::kFormat) && cache.scales == Scales::token; }

  // Stages the keys of the leading tile of `rest`. An odd last one is doubled.
  template <bool WithValues>
  void stage(Span rest) {
    constexpr int kPairFloats = 2 * Reader::kOperands * kLanes;
    const bool sifted = source.is_sifted();
    candidates = leading_tile(rest, kWideTile);
    count = sifted ? source.list(candidates, positions) : candidates.size();
    if (!count) return;
    for (i64 key = 0; !sifted && key < count; ++key) positions[key] = std::int32_t(candidates.begin + key);
    BlockCursor at(source.table, cache.block_size, positions[0]);
    const auto move_to = [&](i64 key) HAL_LAMBDA {
      sifted ? void(at = BlockCursor(source.table, cache.block_size, positions[key])) : at.advance();
    };
    for (i64 key = 0; key < count; key += 2) {
      if (key) move_to(key);
      const BlockCursor a = at;
      if (key + 1 < count) move_to(key + 1);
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
  TileFetcher(const Cache& cache, const Keys& source, i64 head, Span rest, i64 calls, bool values = true)
      : cache(cache),
        source(source),
        head(head),
        values(values && cache.value.data != cache.key.data),
        left(leading_tile(rest, kWideTile)),
        rows_per_call(cdiv(left.size(), calls)) {
    if (!source.is_sifted() && !left.empty()) at.emplace(source.table, cache.block_size, left.begin);
  }

  void fetch_some() {
    for (const i64 end = std::min(left.end, left.begin + rows_per_call); left.begin < end; ++left.begin) {
      if (at) {
        fetch(*at);
        at->advance();
      } else if (const i64 key = source.position(left.begin); key >= 0) {
        fetch(BlockCursor(source.table, cache.block_size, key));
      }
    }
  }

 private:
  const Cache& cache;
  const Keys& source;
  const i64 head;
  const bool values;
  Span left;
  std::optional<BlockCursor> at;  // at the first of `left`, unless they are sifted
  const i64 rows_per_call;

  HAL_INLINE void fetch(const BlockCursor& key) const {
    prefetch_row(cache.key.at(key, head), cache.key_dim, cache.format);
    if (values) prefetch_row(cache.value.at(key, head), cache.value_dim, cache.format);
  }
};

}  // namespace
}  // namespace hal
