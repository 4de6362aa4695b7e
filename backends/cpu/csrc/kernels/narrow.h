// Attention for a few queries a head, as in decode, where the speed of memory is the limit.
//
// Keys are taken in tiles, and a tile in rounds of heads. A round passes over all its keys and then over all its
// values, so that blocks are read in address order. Where a value lies with its key, one pass takes both.
// Prefetching runs a fixed way ahead, from each pass into the next.
#pragma once

#include "narrow_products.h"
#include "narrow_weights.h"

namespace hal {
namespace {

template <class Reader>
class Narrow {
  // A pass over heads that lie side by side takes up to this much of each token.
  static constexpr i64 kPassBytes = 2048;
  // Queries whose weights a round holds at once.
  static constexpr i64 kRoundQueries = 64;

 public:
  static i64 query_floats(const Cache& cache) { return slices_in(cache.key_dim) * Reader::kOperands * kLanes; }
  static i64 scratch_floats(const Cache& cache, i64 queries) { return queries * (query_floats(cache) + kNarrowTile); }

  Narrow(const Call& call, const Unit& unit, float* scratch)
      : call(call),
        cache(call.cache),
        unit(unit),
        source(call, unit),
        query_stride(query_floats(cache)),
        packed(is_packed()),
        through_l2(choose_through_l2()),
        pass_heads(choose_pass_heads()),
        round_heads(through_l2 ? pass_heads : round_up(std::max<i64>(kRoundQueries / unit.queries, 1), pass_heads)),
        lead(choose_lead()),
        dots(scratch),
        queries(scratch + unit.heads * unit.queries * kNarrowTile) {}

  void prepare() const {
    alignas(64) float operands[kMaxDim];
    for (i64 head = 0; head < unit.heads; ++head) {
      for_even_groups<kNarrowGroup>(unit.queries, [&](int count, i64 first) {
        float* const group = queries + (head * unit.queries + first) * query_stride;
        for (int query = 0; query < count; ++query) {
          const Query where(call.batch.options, unit.first_head + head, unit.first_query + first + query);
          Reader::query(call.dtype, call.q.at(where.token, where.head), cache.key_dim, operands);
          for (i64 i = 0; i < query_stride; i += kLanes) store(group + i * count + query * kLanes, load(operands + i));
        }
      });
    }
  }

  void attend(Span split, const Softmax& softmax) const {
    // The next split is most often this thread's too, so prefetching runs on into it.
    const i64 reach = std::min(split.end + kNarrowTile, unit.candidates.end);
    NarrowTile tiles[2], *tile = tiles, *next = tiles + 1;
    if (!locate_first(split, *tile)) return;
    Pass pass = first_of_round(tile, 0);
    if (split.begin == unit.candidates.begin) {
      FetchList list;
      list_ahead(pass, list);
      StreamFetcher(list, bytes_of(pass), 1, through_l2 ? kL2 : locality_for(false)).tick();
    }
    for (;; std::swap(tile, next)) {
      const bool more = locate_first({tile->candidates.end, reach}, *next);
      while (pass.tile == tile) {
        const Pass after = pass_after(pass, more ? next : nullptr);
        run_pass(pass, after, softmax);
        pass = after;
      }
      if (!more || next->candidates.begin >= split.end) return;
    }
  }

 private:
  // Heads count from the unit's first. A pass takes keys or values, or both where they lie together.
  struct Pass {
    const NarrowTile* tile;
    i64 round, head;  // the first head of its round, and its own
    bool keys, values;
  };

  const Call& call;
  const Cache& cache;
  const Unit& unit;
  const Keys source;
  const i64 query_stride;
  const bool packed, through_l2;
  const i64 pass_heads, round_heads;
  const int lead;
  float *const dots, *const queries;

  static i64 row_bytes(int dim) { return dim * bits_of(Reader::kFormat) / 8; }
  static bool lie_side_by_side(const Paged& rows, int dim) {
    return rows.head > 0 && rows.head < rows.offset && rows.head <= 2 * row_bytes(dim);
  }
  bool has_value() const { return cache.value.data != cache.key.data; }
  // Each value lies right behind its key.
  bool is_packed() const {
    const Paged &key = cache.key, &value = cache.value;
    return value.data == key.data + row_bytes(cache.key_dim) &&
           std::tie(key.block, key.offset, key.head) == std::tie(value.block, value.offset, value.head);
  }
  bool has_short_rows() const { return row_bytes(cache.key_dim) <= kShortRowBytes; }
  bool has_scales() const { return is_quantised(Reader::kFormat) && cache.scales == Scales::token; }
  const char* head_of(const Paged& tensor, i64 head) const {
    return tensor.data + (unit.first_head + head) * tensor.head;
  }

  // Makes `tile` the first among the candidates that has a key to read. Returns false if there is none.
  bool locate_first(Span candidates, NarrowTile& tile) const {
    while (!candidates.empty()) {
      const Span span = leading_tile(candidates, kNarrowTile);
      candidates.begin = span.end;
      if (!unit.sifted && source.mask.touches(span) && is_masked_out(span)) continue;
      tile.locate(cache, source, span);
      if (tile.columns) return true;
    }
    return false;
  }

  // It asks every head, so that the answer does not depend on how heads were shared out.
  bool is_masked_out(Span keys) const {
    const Options& options = call.batch.options;
    const bool heads_differ = call.mask.lines.head;
    for (i64 kv_head = 0; kv_head < (heads_differ ? options.kv_heads : 1); ++kv_head) {
      for (i64 query = 0; query < unit.queries; query += heads_differ ? 1 : options.group) {
        const char* line = source.mask.line(Query(options, kv_head, unit.first_query + query));
        if (!source.mask.trimmed(line, keys).empty()) return false;
      }
    }
    return true;
  }

  // The products take packed rows in strides, and short ones leave no time to wait for L2.
  bool choose_through_l2() const {
    const i64 multiply_adds_per_slice = unit.queries * Reader::kOperands * (has_value() ? 1 : 2);
    return streams_through_l2(multiply_adds_per_slice * 64 / slice_bytes(Reader::kFormat)) &&
           !(packed && has_short_rows());
  }

  i64 choose_pass_heads() const {
    if (!lie_side_by_side(cache.key, cache.key_dim) || !lie_side_by_side(cache.value, cache.value_dim)) return 1;
    return cdiv(unit.heads, cdiv(unit.heads, std::max<i64>(kPassBytes / cache.key.head, 1)));
  }

  // A lead of less than a tile needs passes that read their rows once and in order, all of one width.
  int choose_lead() const {
    // A packed pass has used all its keys when it is half done, so its lead must be well over half a tile.
    if (packed && pass_heads == 1 && !has_short_rows()) return kNarrowTile * 3 / 4;
    const bool in_order = pass_heads == 1 && has_value() && cache.key_dim == cache.value_dim;
    return in_order && !through_l2 ? lead_columns(row_bytes(cache.key_dim)) : kNarrowTile;
  }

  Pass first_of_round(const NarrowTile* tile, i64 head) const {
    return {tile, head, head, true, !has_value() || packed};
  }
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
    if (packed) return more_heads * cache.key.head + row_bytes(cache.key_dim + cache.value_dim);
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
    const i64 groups = cdiv(unit.queries, kNarrowGroup);
    const i64 ticks = (pass.keys ? groups * keys.key_ticks() + kWeighTicks * unit.queries : 0) +
                      (pass.values ? groups * values.value_ticks() : 0);
    const Locality locality = through_l2 ? kL2 : locality_for(lead < kNarrowTile && !packed);
    StreamFetcher fetcher(list, bytes_of(after), (end_of(pass) - pass.head) * ticks, locality);
    // The sums' bits depend on this stretch, so it is not `lead`, which depends on how heads were shared out.
    const int stretch = has_value() ? lead_columns(row_bytes(cache.key_dim)) : kNarrowTile;
    for (i64 head = pass.head; head < end_of(pass); ++head) {
      float* const own = dots + (head - pass.round) * unit.queries * kNarrowTile;
      keys.base = head_of(cache.key, head), values.base = head_of(cache.value, head);
      for (int column = 0; pass.keys && column < tile.columns; column += stretch) {
        for_even_groups<kNarrowGroup>(unit.queries, [&](auto count, i64 query) {
          dot_keys<Reader, count>(queries + (head * unit.queries + query) * query_stride, keys.part(column, stretch),
                                  fetcher, own + query * kNarrowTile + column);
        });
      }
      if (pass.keys) weigh<Reader>(call, unit, tile, source.mask, head, own, softmax, fetcher);
      for (int column = 0; pass.values && column < tile.columns; column += stretch) {
        for_even_groups<kNarrowGroup>(unit.queries, [&](auto count, i64 query) {
          add_values<Reader, count>(own + query * kNarrowTile + column / 2 * Reader::kOperands,
                                    values.part(column, stretch), fetcher,
                                    softmax.sums + (head * unit.queries + query) * softmax.stride, softmax.stride);
        });
      }
    }
  }
};

}  // namespace
}  // namespace hal
