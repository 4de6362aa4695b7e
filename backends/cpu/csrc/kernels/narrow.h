// Attention for a few rows a head, as in decode, where the speed of memory is the limit.
//
// Keys are taken in tiles. A tile is read as four streams in lockstep, each in address order, since memory serves
// several streams faster than one. Its values are prefetched while its keys are read, and then the next keys.
#pragma once

#include "narrow_products.h"
#include "state.h"

namespace hal {
namespace {

// Keys [begin, end) of one block list, as columns: column c is the next key of stream c % kStreams.
// Spare columns repeat the last key, with position -1.
struct NarrowTile {
  i64 begin, end;
  int columns;
  alignas(64) std::int32_t positions[kNarrowTile];
  i64 keys[kNarrowTile], values[kNarrowTile], k_scales[kNarrowTile], v_scales[kNarrowTile];  // byte offsets

  void locate(const Cache& cache, const std::int32_t* table, i64 first, i64 limit) {
    begin = first, end = std::min(limit, (first / kNarrowTile + 1) * kNarrowTile);
    columns = int(round_up(end - begin, kVisit));
    std::fill(positions, positions + kNarrowTile, -1);
    BlockCursor at(table, cache.block_size, begin);
    i64 position = begin;
    for (int stream = 0; stream < kStreams; ++stream) {
      for (int column = stream; column < columns; column += kStreams) {
        keys[column] = cache.key.offset_of(at), values[column] = cache.value.offset_of(at);
        if (cache.scales == Scales::token) {
          k_scales[column] = cache.k_scale.offset_of(at), v_scales[column] = cache.v_scale.offset_of(at);
        }
        if (position < end) positions[column] = std::int32_t(position);
        if (++position < end) at.advance();
      }
    }
    // A longer tile prefetches through these.
    std::fill(keys + columns, keys + kNarrowTile, keys[0]);
  }
};

template <class Reader>
class Narrow {
  static constexpr int kMostRows = kLanes == 16 ? 4 : 2;  // whose dot products fit the registers
  static constexpr int kMostValueRows = 4;

 public:
  static i64 query_floats(const Cache& cache) { return chunks_in(cache.key_dim) * Reader::kSteps * kLanes; }
  static i64 scratch_floats(const Cache& cache, i64 rows) { return rows * (query_floats(cache) + kNarrowTile); }

  Narrow(const Call& call, const Unit& unit, float* scratch)
      : call(call),
        cache(call.cache),
        unit(unit),
        query_stride(query_floats(cache)),
        dots(scratch),
        queries(scratch + unit.rows * unit.heads * kNarrowTile) {}

  void prepare() const {
    for (i64 index = 0; index < unit.rows * unit.heads; ++index) {
      const QueryRow where(call.batch, unit.seq, unit.first_head + index / unit.rows, index % unit.rows);
      Reader::query(call.dtype, call.q.at(where.token, where.head), cache.key_dim, queries + index * query_stride);
    }
  }

  void attend(i64 begin, i64 end, const Softmax& softmax) const {
    const std::int32_t* table = call.batch.table(unit.seq, unit.first_head);
    // Where heads lie side by side in a block, address order takes several heads in a pass.
    const bool interleaved = cache.key.head < cache.key.offset;
    const i64 most_heads = interleaved ? std::max<i64>(2048 * 8 / (cache.key_dim * bits_of(cache.format)), 1) : 1;
    const i64 pass_heads = ceil_div(unit.heads, ceil_div(unit.heads, most_heads));
    NarrowTile tiles[2], *tile = tiles, *next = tiles + 1;
    for (tile->locate(cache, table, begin, end);; std::swap(tile, next)) {
      const bool last = tile->end == end;
      if (!last) next->locate(cache, table, tile->end, end);
      for (i64 head = 0; head < unit.heads; head += pass_heads) {
        const Pass pass{*tile, head, std::min(pass_heads, unit.heads - head)};
        const bool wraps = head + pass_heads >= unit.heads;
        const Pass after{wraps && !last ? *next : *tile, wraps ? (last ? head : 0) : head + pass_heads, 0};
        for_even_groups<kMostRows>(unit.rows, [&](auto count, i64 row) { multiply_keys<count>(pass, row); });
        for (i64 h = 0; h < pass.heads; ++h) weigh(pass, after, h, softmax);
        for_even_groups<kMostValueRows>(unit.rows,
                                        [&](auto count, i64 row) { sum_values<count>(pass, after, row, softmax); });
      }
      if (last) return;
    }
  }

 private:
  struct Pass {
    const NarrowTile& tile;
    i64 head, heads;  // within the unit
  };

  const Call& call;
  const Cache& cache;
  const Unit& unit;
  const i64 query_stride;
  float *const dots, *const queries;

  const char* head_of(const Paged& tensor, i64 head) const {
    return tensor.data + (unit.first_head + std::min(head, unit.heads - 1)) * tensor.head;
  }

  // Row groups share out the prefetching, so that memory is busy during all of them.
  bool prefetches(int column, i64 row, int count) const {
    const i64 owner = column * unit.rows / kNarrowTile;
    return owner >= row && owner < row + count;
  }

  template <int R>
  __attribute__((noinline)) void multiply_keys(const Pass& pass, i64 row) const {
    const NarrowTile& tile = pass.tile;
    for (int column = 0; column < tile.columns; column += kStreams) {
      const bool fetch = prefetches(column, row, R);
      for (i64 h = 0; h < pass.heads; ++h) {
        const RowList keys{head_of(cache.key, pass.head + h), tile.keys + column};
        const RowList ahead = fetch ? RowList{head_of(cache.value, pass.head + h), tile.values + column} : keys;
        dot_keys<Reader, R>(queries + ((pass.head + h) * unit.rows + row) * query_stride, query_stride, keys, ahead,
                            cache.key_dim, dots + (h * unit.rows + row) * kNarrowTile + column);
      }
    }
  }

  template <int R>
  __attribute__((noinline)) void sum_values(const Pass& pass, const Pass& after, i64 row,
                                            const Softmax& softmax) const {
    const NarrowTile& tile = pass.tile;
    for (int column = 0; column < tile.columns; column += kVisit) {
      const bool fetch = prefetches(column, row, R);
      for (i64 h = 0; h < pass.heads; ++h) {
        const RowList values{head_of(cache.value, pass.head + h), tile.values + column};
        const RowList ahead = fetch ? RowList{head_of(cache.key, after.head + h), after.tile.keys + column} : values;
        add_values<Reader, R>(dots + (h * unit.rows + row) * kNarrowTile + column * Reader::kSteps / 2, values, ahead,
                              cache.value_dim, softmax.sums + ((pass.head + h) * unit.rows + row) * softmax.stride,
                              softmax.stride);
      }
    }
  }

  void gather_scales(const Pass& pass, const Pass& after, i64 h, float* k_scales, float* v_scales) const {
    const RowList k{head_of(cache.k_scale, pass.head + h), pass.tile.k_scales};
    const RowList v{head_of(cache.v_scale, pass.head + h), pass.tile.v_scales};
    for (int c = 0; c < pass.tile.columns; ++c) k_scales[c] = load<float>(k[c]), v_scales[c] = load<float>(v[c]);
    std::fill(k_scales + pass.tile.columns, k_scales + kNarrowTile, 0.f);
    std::fill(v_scales + pass.tile.columns, v_scales + kNarrowTile, 0.f);
    const RowList next_k{head_of(cache.k_scale, after.head + h), after.tile.k_scales};
    const RowList next_v{head_of(cache.v_scale, after.head + h), after.tile.v_scales};
    const int columns = cache.k_scale.offset == sizeof(float) && cache.block_size >= 16 ? kStreams : after.tile.columns;
    for (int c = 0; c < columns; ++c) __builtin_prefetch(next_k[c]), __builtin_prefetch(next_v[c]);
  }

  // Turns one head's dot products into weights, in place.
  __attribute__((noinline)) void weigh(const Pass& pass, const Pass& after, i64 h, const Softmax& softmax) const {
    constexpr int kVectors = kNarrowTile / kLanes;
    const Batch& batch = call.batch;
    const NarrowTile& tile = pass.tile;
    const LogitRule rule(call);
    const bool token_scales = is_quantised(Reader::kFormat) && cache.scales == Scales::token;
    alignas(64) float k_scales[kNarrowTile], v_scales[kNarrowTile];
    if (token_scales) gather_scales(pass, after, h, k_scales, v_scales);
    const float factor = batch.options.scale * Reader::kUnit * layer_scale(cache, cache.k_scale);
    const i64 kv_head = unit.first_head + pass.head + h, first_position = batch.position(unit.seq, kv_head, 0);
    const bool plain = tile.end - tile.begin == kNarrowTile &&
                       rule.is_idle(first_position - tile.end + 1, batch.kv_len(unit.seq, kv_head) - 1 - tile.begin);
    for (i64 row = 0; row < unit.rows; ++row) {
      float* const line = dots + (h * unit.rows + row) * kNarrowTile;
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
      const i64 index = (pass.head + h) * unit.rows + row;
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
