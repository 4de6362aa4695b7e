// Attention for a few rows a head, as in decode, where the speed of memory is the limit.
//
// Keys are taken in tiles, and a tile in passes over its heads. While one pass is computed, the next is prefetched.
#pragma once

#include "narrow_products.h"
#include "state.h"

namespace hal {
namespace {

template <class Reader>
class Narrow {
  // A pass over heads that lie side by side takes up to this much of each token.
  static constexpr i64 kPassBytes = 2048;

 public:
  static i64 query_floats(const Cache& cache) { return chunks_in(cache.key_dim) * Reader::kSteps * kLanes; }
  static i64 scratch_floats(const Cache& cache, i64 rows) { return rows * (query_floats(cache) + kNarrowTile); }

  Narrow(const Call& call, const Unit& unit, float* scratch)
      : call(call),
        cache(call.cache),
        unit(unit),
        query_stride(query_floats(cache)),
        dots(scratch),
        queries(scratch + unit.rows * kNarrowTile) {}

  void prepare() const {
    alignas(64) float operands[kMaxDim];
    for (i64 head = 0; head < unit.heads; ++head) {
      for_even_groups<kNarrowGroup>(unit.rows, [&](int count, i64 first) {
        float* const group = queries + (head * unit.rows + first) * query_stride;
        for (int row = 0; row < count; ++row) {
          const QueryRow where(call.batch, unit.seq, unit.first_head + head, first + row);
          Reader::query(call.dtype, call.q.at(where.token, where.head), cache.key_dim, operands);
          for (i64 i = 0; i < query_stride; i += kLanes) store(group + i * count + row * kLanes, load(operands + i));
        }
      });
    }
  }

  void attend(i64 begin, i64 end, const Softmax& softmax) const {
    const std::int32_t* table = call.batch.table(unit.seq, unit.first_head);
    const bool side_by_side =
        lie_side_by_side(cache.key, cache.key_dim) && lie_side_by_side(cache.value, cache.value_dim);
    const i64 most_heads = side_by_side ? std::max<i64>(kPassBytes / cache.key.head, 1) : 1;
    const i64 pass_heads = ceil_div(unit.heads, ceil_div(unit.heads, most_heads));
    const auto pass_at = [&](const NarrowTile* tile, i64 head) {
      return Pass{tile, head, std::min(pass_heads, unit.heads - head)};
    };
    NarrowTile tiles[2], *tile = tiles, *next = tiles + 1;
    tile->locate(cache, table, begin, end);
    if (begin == unit.key_begin) {
      Fetchers first = fetchers_for(pass_at(tile, 0), 1, 1);
      first.keys.tick(), has_value() ? first.values.tick() : first.keys.tick();
    }
    for (;; std::swap(tile, next)) {
      // The next split is most often this thread's too, so prefetching runs on into it.
      const bool more = tile->end < unit.key_end;
      if (more) next->locate(cache, table, tile->end, unit.key_end);
      for (i64 head = 0; head < unit.heads; head += pass_heads) {
        const bool wraps = head + pass_heads >= unit.heads;
        run_pass(pass_at(tile, head), wraps ? pass_at(more ? next : nullptr, 0) : pass_at(tile, head + pass_heads),
                 softmax);
      }
      if (tile->end == end) return;
    }
  }

 private:
  struct Pass {
    const NarrowTile* tile;
    i64 head, heads;  // within the unit
  };
  struct Fetchers {
    StreamFetcher keys, values;
  };

  const Call& call;
  const Cache& cache;
  const Unit& unit;
  const i64 query_stride;
  float *const dots, *const queries;

  static i64 row_bytes(int dim) { return dim * bits_of(Reader::kFormat) / 8; }
  static bool lie_side_by_side(const Paged& rows, int dim) {
    return rows.head > 0 && rows.head < rows.offset && rows.head <= 2 * row_bytes(dim);
  }
  bool has_value() const { return cache.value.data != cache.key.data; }
  bool has_scales() const { return is_quantised(Reader::kFormat) && cache.scales == Scales::token; }
  const char* head_of(const Paged& tensor, i64 head) const {
    return tensor.data + (unit.first_head + head) * tensor.head;
  }

  Fetchers fetchers_for(const Pass& pass, i64 key_ticks, i64 value_ticks) const {
    if (!pass.tile) return {};
    const auto fetcher = [&](const Paged& rows, const i64* offsets, i64 bytes, i64 ticks) {
      return StreamFetcher(head_of(rows, pass.head), offsets, pass.tile->columns, (pass.heads - 1) * rows.head + bytes,
                           ticks);
    };
    if (has_scales()) {
      const int columns = pass.tile->has_dense_streams(cache.k_scale) ? kStreams : pass.tile->columns;
      for (int c = 0; c < columns; ++c) {
        __builtin_prefetch(head_of(cache.k_scale, pass.head) + pass.tile->k_scales[c]);
        __builtin_prefetch(head_of(cache.v_scale, pass.head) + pass.tile->v_scales[c]);
      }
    }
    if (!has_value())
      return {fetcher(cache.key, pass.tile->keys, row_bytes(cache.key_dim), key_ticks + value_ticks), {}};
    return {fetcher(cache.key, pass.tile->keys, row_bytes(cache.key_dim), key_ticks),
            fetcher(cache.value, pass.tile->values, row_bytes(cache.value_dim), value_ticks)};
  }

  void run_pass(const Pass& pass, const Pass& after, const Softmax& softmax) const {
    const NarrowTile& tile = *pass.tile;
    TileRows keys{nullptr, tile.keys, tile.columns, cache.key_dim},
        values{nullptr, tile.values, tile.columns, cache.value_dim};
    const i64 groups = pass.heads * ceil_div(unit.rows, kNarrowGroup);
    Fetchers ahead = fetchers_for(after, groups * keys.key_ticks(), groups * values.value_ticks());
    for (i64 head = pass.head; head < pass.head + pass.heads; ++head) {
      keys.base = head_of(cache.key, head), values.base = head_of(cache.value, head);
      for_even_groups<kNarrowGroup>(unit.rows, [&](auto count, i64 row) {
        dot_keys<Reader, count>(queries + (head * unit.rows + row) * query_stride, keys, ahead.keys,
                                dots + row * kNarrowTile);
      });
      weigh(tile, head, softmax);
      for_even_groups<kNarrowGroup>(unit.rows, [&](auto count, i64 row) {
        add_values<Reader, count>(dots + row * kNarrowTile, values, has_value() ? ahead.values : ahead.keys,
                                  softmax.sums + (head * unit.rows + row) * softmax.stride, softmax.stride);
      });
    }
  }

  // Turns one head's dot products into weights, in place.
  __attribute__((noinline)) void weigh(const NarrowTile& tile, i64 head, const Softmax& softmax) const {
    constexpr int kVectors = kNarrowTile / kLanes;
    const Batch& batch = call.batch;
    const LogitRule rule(call);
    const bool token_scales = has_scales();
    alignas(64) float k_scales[kNarrowTile], v_scales[kNarrowTile];
    if (token_scales) {
      tile.gather(cache.k_scale, unit.first_head + head, tile.k_scales, k_scales);
      tile.gather(cache.v_scale, unit.first_head + head, tile.v_scales, v_scales);
    }
    const float factor = batch.options.scale * Reader::kUnit * layer_scale(cache, cache.k_scale);
    const i64 kv_head = unit.first_head + head, first_position = batch.position(unit.seq, kv_head, 0);
    const bool plain = tile.end - tile.begin == kNarrowTile &&
                       rule.is_idle(first_position - tile.end + 1, batch.kv_len(unit.seq, kv_head) - 1 - tile.begin);
    for (i64 row = 0; row < unit.rows; ++row) {
      float* const line = dots + row * kNarrowTile;
      Vec x[kVectors];
      HAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        x[i] = load(line + i * kLanes) * factor;
        if (token_scales) x[i] *= load(k_scales + i * kLanes);
      }
      if (!plain) {
        const QueryRow where(batch, unit.seq, kv_head, row);
        const Vec slope = splat(rule.alibi ? call.slopes[where.head] : 0);
        HAL_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const Ints keys = load<Ints>(tile.positions + i * kLanes);
          x[i] = keys < 0 ? splat(-kInf) : rule.apply(x[i], std::int32_t(first_position + where.query) - keys, slope);
        }
      }
      const i64 index = head * unit.rows + row;
      Vec peaks = x[0], totals{};
      HAL_UNROLL
      for (int i = 1; i < kVectors; ++i) peaks = max(peaks, x[i]);
      raise_peak(softmax, index, max_of_lanes(peaks));
      const float peak = softmax.peaks[index];
      HAL_UNROLL
      for (int i = 0; i < kVectors; i += 2) {
        Vec a = exp<Reader::kPrecise>(x[i] - peak), b = exp<Reader::kPrecise>(x[i + 1] - peak), out[Reader::kSteps];
        totals += a + b;
        if (token_scales) a *= load(v_scales + i * kLanes), b *= load(v_scales + (i + 1) * kLanes);
        Reader::weights_along(a, b, out);
        for (int step = 0; step < Reader::kSteps; ++step)
          store(line + (i / 2 * Reader::kSteps + step) * kLanes, out[step]);
      }
      softmax.totals[index] += sum_of_lanes(totals);
    }
  }

  static HAL_INLINE void raise_peak(const Softmax& softmax, i64 index, float peak) {
    if (!(peak > softmax.peaks[index])) return;
    const Vec keep = exp<true>(splat(softmax.peaks[index] - peak));
    softmax.peaks[index] = peak, softmax.totals[index] *= keep[0];
    float* const sums = softmax.sums + index * softmax.stride;
    for (i64 i = 0; i < softmax.stride; i += kLanes) store(sums + i, keep * load(sums + i));
  }
};

}  // namespace
}  // namespace hal
