// The order in which the narrow kernel goes through a cache's rows, and fetches them.
#pragma once

#include "narrow_fetch.h"

namespace hal {
namespace {

// Heads count from the unit's first. A pass with no tile comes after the last.
struct Pass {
  const NarrowTile* tile;
  i64 round, head;  // the first head of its round, and its own
  bool keys, values;
};

// The keys of a pass, or its values.
struct Sweep {
  const char* rows;  // a head's row is at rows + head * head_bytes + offsets[column]
  const i64* offsets;
  i64 head_bytes, row_bytes, columns, heads;
  int dim, width;
};

class Route {
 public:
  // `multiply_adds` is what one query costs for one slice of a row.
  Route(const Cache& cache, const Unit& unit, i64 queries, int multiply_adds)
      : cache(cache),
        unit(unit),
        packed(is_packed()),
        pass_heads(choose_pass_heads()),
        round_heads(round_up(std::max<i64>(kRoundQueries / queries, 1), pass_heads)),
        stretch(choose_stretch(queries)),
        how(choose_fetch(queries * multiply_adds)),
        lead(choose_lead()) {}

  // The columns whose values meet every head and query before the next ones do.
  int value_stretch() const { return stretch; }

  Pass first_pass(const NarrowTile* tile, i64 head = 0) const {
    return {tile, head, head, true, !cache.has_own_values() || packed};
  }

  Pass pass_after(const Pass& pass, const NarrowTile* next) const {
    const i64 head = pass.head + heads_of(pass);
    if (head < std::min(pass.round + round_heads, unit.heads)) {
      return {pass.tile, pass.round, head, pass.keys, pass.values};
    }
    if (!pass.values) return {pass.tile, pass.round, pass.round, false, true};
    return head < unit.heads ? first_pass(pass.tile, head) : first_pass(next);
  }

  HAL_INLINE Sweep keys_of(const Pass& pass) const { return sweep(pass, cache.key, pass.tile->keys); }
  HAL_INLINE Sweep values_of(const Pass& pass) const { return sweep(pass, cache.value, pass.tile->values); }

  // What to fetch during a pass of so much work.
  HAL_INLINE Fetcher fetcher_for(const Pass& pass, const Pass& after, i64 work, FetchLists& lists) const {
    if (after.tile && after.keys) fetch_scales(after);
    list_rows(pass, after, lead, lists.ahead);
    if (how != Fetch::through_l2) return {how, lists, work};
    list_rows(pass, after, stretch, lists.nearer);
    return {lists.nearer.count == lists.ahead.count ? how : Fetch::into_l2, lists, work};
  }

  // Fetches the rows that the first pass needs at its start.
  void fetch_at_once(const Pass& pass, FetchLists& lists) const {
    fetch_scales(pass);
    lists.ahead.count = 0;
    list_columns(pass, {0, lead}, lists.ahead);
    Fetcher fetcher(how < Fetch::into_l2 ? Fetch::into_l1 : Fetch::into_l2, lists, 1);
    Fetcher::Pace(fetcher, 1).tick();
  }

 private:
  // A pass over heads that lie side by side takes up to this much of each token.
  static constexpr i64 kPassBytes = 2048;
  // Queries whose weights a round holds at once.
  static constexpr i64 kRoundQueries = 64;
  // A whole tile of such keys and values fits well in L1.
  static constexpr i64 kShortRowBytes = 160;
  // With more queries than this, the arithmetic leaves ample time to fetch a whole tile.
  static constexpr i64 kFewQueries = 8;

  const Cache& cache;
  const Unit& unit;
  const bool packed;
  const i64 pass_heads, round_heads;
  const int stretch;
  const Fetch how;
  const int lead;  // the columns that fetching from memory runs ahead by

  static bool lie_side_by_side(const Side& side) {
    return side.rows.head > 0 && side.rows.head < side.rows.offset && side.rows.head <= 2 * side.row_bytes;
  }

  // Each value lies right behind its key.
  bool is_packed() const {
    const Paged &key = cache.key.rows, &value = cache.value.rows;
    return value.data == key.data + cache.key.row_bytes &&
           std::tie(key.block, key.offset, key.head) == std::tie(value.block, value.offset, value.head);
  }

  bool has_short_rows() const { return cache.key.row_bytes <= kShortRowBytes; }
  // Whether passes read their rows once and in address order, and all of one width.
  bool reads_in_order() const {
    return pass_heads == 1 && !packed && cache.has_own_values() && cache.key.row_bytes == cache.value.row_bytes;
  }

  // A column of several heads is so wide that L1 holds few of them.
  bool streams_wide_rows_into_l1() const { return pass_heads > 1 && !packed && best_streaming() == Streaming::into_l1; }

  // About 8 KiB of rows. On Zen 5, fetching into L1 from further ahead stalls on lines that have not come yet.
  int choose_stretch(i64 queries) const {
    if (pass_heads > 1) return streams_wide_rows_into_l1() ? kKeyStretch : kNarrowTile / 2;
    if (queries > kFewQueries || !cache.has_own_values()) return kNarrowTile;
    const i64 bytes = cache.value.row_bytes;
    return bytes > 2 * kShortRowBytes ? kKeyStretch : bytes > kShortRowBytes ? 32 : kNarrowTile;
  }

  bool is_bound_by_memory(i64 multiply_adds_a_slice) const {
    constexpr i64 kMultiplyAddsWhileALineArrives = 8;
    return multiply_adds_a_slice * kLineBytes <= kMultiplyAddsWhileALineArrives * slice_bytes(cache.key.format);
  }

  Fetch choose_fetch(i64 multiply_adds_a_slice) const {
    const Streaming best = best_streaming();
    const bool used_soon = reads_in_order() && stretch < kNarrowTile;
    if (best == Streaming::into_l1) return used_soon || streams_wide_rows_into_l1() ? Fetch::past_l2 : Fetch::into_l1;
    if (best == Streaming::never_past_l2) return pass_heads > 1 ? Fetch::into_l2 : Fetch::into_l1;
    if (is_quantised(cache.key.format)) return Fetch::into_l1;
    if (!used_soon) return Fetch::into_l2;
    return is_bound_by_memory(multiply_adds_a_slice) ? Fetch::through_l2 : Fetch::past_l2;
  }

  int choose_lead() const {
    if (how >= Fetch::into_l2) return kNarrowTile;
    // A packed pass has used all its keys when it is half done, so its lead must be well over half a tile.
    if (packed && pass_heads == 1 && !has_short_rows()) return kNarrowTile * 3 / 4;
    return reads_in_order() || streams_wide_rows_into_l1() ? stretch : kNarrowTile;
  }

  i64 choose_pass_heads() const {
    if (!lie_side_by_side(cache.key) || !lie_side_by_side(cache.value)) return 1;
    const i64 most = std::max<i64>(kPassBytes / std::max(cache.key.rows.head, cache.value.rows.head), 1);
    return cdiv(unit.heads, cdiv(unit.heads, most));
  }

  i64 heads_of(const Pass& pass) const { return std::min(pass_heads, unit.heads - pass.head); }
  const char* first_head_of(const Pass& pass, const Paged& tensor) const {
    return tensor.data + (unit.first_head + pass.head) * tensor.head;
  }

  HAL_INLINE Sweep sweep(const Pass& pass, const Side& side, const i64* offsets) const {
    const i64 columns = pass.tile->columns;
    return {first_head_of(pass, side.rows),
            offsets,
            side.rows.head,
            side.row_bytes,
            columns,
            heads_of(pass),
            side.dim,
            side.width};
  }

  // Lists all that a pass reads of those columns.
  HAL_INLINE void list_columns(const Pass& pass, Span columns, FetchList& list) const {
    if (columns.empty()) return;
    const Sweep first = pass.keys ? keys_of(pass) : values_of(pass);
    const i64 bytes = (first.heads - 1) * first.head_bytes + first.row_bytes + (packed ? cache.value.row_bytes : 0);
    list.add(first.rows, first.offsets, columns.within({0, first.columns}), bytes);
  }

  // Lists the rows that lie so many columns ahead of a pass's own.
  HAL_INLINE void list_rows(const Pass& pass, const Pass& after, i64 columns, FetchList& list) const {
    list.count = 0;
    list_columns(pass, {columns, kNarrowTile}, list);
    if (after.tile) list_columns(after, {0, columns}, list);
  }

  HAL_INLINE void fetch_scales(const Pass& pass) const {
    const auto fetch = [&](const Side& side, const i64* offsets) HAL_LAMBDA {
      if (!side.has_token_scales()) return;
      const int columns = pass.tile->has_dense_streams(side.scales) ? kStreams : pass.tile->columns;
      for (int c = 0; c < columns; ++c) __builtin_prefetch(first_head_of(pass, side.scales) + offsets[c]);
    };
    fetch(cache.key, pass.tile->k_scales), fetch(cache.value, pass.tile->v_scales);
  }
};

}  // namespace
}  // namespace hal
