// Attention for a few rows a head, as in decode, where the speed of memory is the limit.
//
// Keys are taken in tiles, and a tile in rounds of heads. A round passes over all its keys and then over all its
// values, so that blocks are read in address order. Prefetching runs a fixed way ahead, from each pass into the next.
#pragma once

#include "narrow_products.h"
#include "narrow_weights.h"

namespace hal {
namespace {

template <class Reader>
class Narrow {
  // A pass over heads that lie side by side takes up to this much of each token.
  static constexpr i64 kPassBytes = 2048;
  // Rows whose weights a round holds at once.
  static constexpr i64 kRoundRows = 64;

 public:
  static i64 query_floats(const Cache& cache) { return slices_in(cache.key_dim) * Reader::kOperands * kLanes; }
  static i64 scratch_floats(const Cache& cache, i64 rows) { return rows * (query_floats(cache) + kNarrowTile); }

  Narrow(const Call& call, const Unit& unit, float* scratch)
      : call(call),
        cache(call.cache),
        unit(unit),
        query_stride(query_floats(cache)),
        pass_heads(choose_pass_heads()),
        round_heads(round_up(std::max<i64>(kRoundRows / unit.rows, 1), pass_heads)),
        lead(choose_lead()),
        dots(scratch),
        queries(scratch + unit.heads * unit.rows * kNarrowTile) {}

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
    const BlockList table = call.batch.table(unit.seq, unit.first_head);
    NarrowTile tiles[2], *tile = tiles, *next = tiles + 1;
    tile->locate(cache, table, begin, end);
    Pass pass = first_of_round(tile, 0);
    if (begin == unit.key_begin) {
      FetchList list;
      list_ahead(pass, list);
      StreamFetcher(list, bytes_of(pass), 1, false).tick();
    }
    for (;; std::swap(tile, next)) {
      // The next split is most often this thread's too, so prefetching runs on into it.
      const bool more = tile->end < unit.key_end;
      if (more) next->locate(cache, table, tile->end, unit.key_end);
      while (pass.tile == tile) {
        const Pass after = pass_after(pass, more ? next : nullptr);
        run_pass(pass, after, softmax);
        pass = after;
      }
      if (tile->end == end) return;
    }
  }

 private:
  // Heads count from the unit's first. A pass takes keys or values, or both where a value is part of its key.
  struct Pass {
    const NarrowTile* tile;
    i64 round, head;  // the first head of its round, and its own
    bool keys, values;
  };

  const Call& call;
  const Cache& cache;
  const Unit& unit;
  const i64 query_stride, pass_heads, round_heads;
  const int lead;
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

  i64 choose_pass_heads() const {
    if (!lie_side_by_side(cache.key, cache.key_dim) || !lie_side_by_side(cache.value, cache.value_dim)) return 1;
    return cdiv(unit.heads, cdiv(unit.heads, std::max<i64>(kPassBytes / cache.key.head, 1)));
  }

  // A lead of less than a tile needs passes that read their rows once and in order, all of one width.
  int choose_lead() const {
    const bool in_order = pass_heads == 1 && has_value() && cache.key_dim == cache.value_dim;
    return in_order ? lead_columns(row_bytes(cache.key_dim)) : kNarrowTile;
  }

  Pass first_of_round(const NarrowTile* tile, i64 head) const { return {tile, head, head, true, !has_value()}; }
  i64 end_of(const Pass& pass) const { return std::min(pass.head + pass_heads, unit.heads); }

  Pass pass_after(const Pass& pass, const NarrowTile* next) const {
    const i64 head = end_of(pass);
    if (head < std::min(pass.round + round_heads, unit.heads))
      return {pass.tile, pass.round, head, pass.keys, pass.values};
    if (!pass.values) return {pass.tile, pass.round, pass.round, false, true};
    return head < unit.heads ? first_of_round(pass.tile, head) : first_of_round(next, 0);
  }

  i64 bytes_of(const Pass& pass) const {
    const i64 more_heads = end_of(pass) - pass.head - 1;
    return pass.keys ? more_heads * cache.key.head + row_bytes(cache.key_dim)
                     : more_heads * cache.value.head + row_bytes(cache.value_dim);
  }

  void list_rows(const Pass& pass, int first, int end, FetchList& list) const {
    const NarrowTile& tile = *pass.tile;
    list.add(head_of(pass.keys ? cache.key : cache.value, pass.head), pass.keys ? tile.keys : tile.values, first,
             std::min(end, tile.columns));
  }

  // Lists the rows that a pass needs at its start, and fetches its scales.
  void list_ahead(const Pass& pass, FetchList& list) const {
    list_rows(pass, 0, lead, list);
    if (!has_scales() || !pass.keys) return;
    const int columns = pass.tile->has_dense_streams(cache.k_scale) ? kStreams : pass.tile->columns;
    for (int c = 0; c < columns; ++c) {
      __builtin_prefetch(head_of(cache.k_scale, pass.head) + pass.tile->k_scales[c]);
      __builtin_prefetch(head_of(cache.v_scale, pass.head) + pass.tile->v_scales[c]);
    }
  }

  HAL_INLINE void run_pass(const Pass& pass, const Pass& after, const Softmax& softmax) const {
    const NarrowTile& tile = *pass.tile;
    TileRows keys{nullptr, tile.keys, tile.columns, cache.key_dim},
        values{nullptr, tile.values, tile.columns, cache.value_dim};
    FetchList list;
    list_rows(pass, lead, kNarrowTile, list);
    if (after.tile) list_ahead(after, list);
    const i64 groups = cdiv(unit.rows, kNarrowGroup);
    const i64 ticks = (pass.keys ? groups * keys.key_ticks() + kWeighTicks * unit.rows : 0) +
                      (pass.values ? groups * values.value_ticks() : 0);
    StreamFetcher fetcher(list, bytes_of(after), (end_of(pass) - pass.head) * ticks, lead < kNarrowTile);
    // The sums' bits depend on this stretch, so it is not `lead`, which depends on how heads were shared out.
    const int stretch = has_value() ? lead_columns(row_bytes(cache.key_dim)) : kNarrowTile;
    for (i64 head = pass.head; head < end_of(pass); ++head) {
      float* const lines = dots + (head - pass.round) * unit.rows * kNarrowTile;
      keys.base = head_of(cache.key, head), values.base = head_of(cache.value, head);
      for (int column = 0; pass.keys && column < tile.columns; column += stretch) {
        for_even_groups<kNarrowGroup>(unit.rows, [&](auto count, i64 row) {
          dot_keys<Reader, count>(queries + (head * unit.rows + row) * query_stride, keys.part(column, stretch),
                                  fetcher, lines + row * kNarrowTile + column);
        });
      }
      if (pass.keys) weigh<Reader>(call, unit, tile, head, lines, softmax, fetcher);
      for (int column = 0; pass.values && column < tile.columns; column += stretch) {
        for_even_groups<kNarrowGroup>(unit.rows, [&](auto count, i64 row) {
          add_values<Reader, count>(lines + row * kNarrowTile + column / 2 * Reader::kOperands,
                                    values.part(column, stretch), fetcher,
                                    softmax.sums + (head * unit.rows + row) * softmax.stride, softmax.stride);
        });
      }
    }
  }
};

}  // namespace
}  // namespace hal
