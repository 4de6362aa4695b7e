// Attention for a few queries a head, as in decode. It reads the cache in place, a tile of 64 keys at a time.
// Each read serves a whole group of queries. It is decoded in registers, or once into L1 if the queries are many.
//
// A column is a key's place in its tile. A round is some heads of a tile: first the dot products of them all, and then
// their sums of values, so that each block is read in address order.
#pragma once

#include "narrow_route.h"
#include "narrow_scratch.h"
#include "narrow_segments.h"
#include "narrow_weights.h"

namespace hal {
namespace {

// One leg of a unit.
template <class Math>
class Narrow {
 public:
  Narrow(const Call& call, const Unit& unit, const Leg& leg, const Softmax& softmax, const NarrowScratch<Math>& scratch)
      : call(call),
        cache(call.cache),
        unit(unit),
        leg(leg),
        softmax(softmax),
        scratch(scratch),
        source(call, unit, leg.seq),
        weigher(call, unit, leg, source.mask, softmax, scratch.totals, scratch.scales) {
    with_reader<Math>(cache.key.format, [&](auto reader) { dot_stored = dot_keys<decltype(reader)>; });
    with_reader<Math>(cache.value.format, [&](auto reader) { add_stored = add_values<decltype(reader)>; });
  }

  void attend(Span split) {
    // The next split is most often this thread's too, so prefetching runs on into it.
    const i64 reach = std::min(split.end + kNarrowTile, leg.candidates.end);
    NarrowTile tiles[2], *tile = tiles, *next = tiles + 1;
    if (!locate_first(split, *tile)) return;
    queue(*tile, round_from(0));
    fetcher.aim(route.lead, 1), fetcher.advance(1);
    for (;; std::swap(tile, next)) {
      const bool more = locate_first({tile->candidates.end, reach}, *next);
      for (Span heads = round_from(0); !heads.empty(); heads = round_from(heads.end)) {
        const i64 goal = fetcher.end() + route.lead;
        if (heads.end < unit.heads) queue(*tile, round_from(heads.end));
        if (heads.end == unit.heads && more) queue(*next, round_from(0));
        fetcher.aim(goal, heads.size() * (tile->columns + route.softmax_columns) * queries * row_bits);
        const i64 at_once = route.heads_together ? heads.size() : 1;
        for (i64 i = 0; i < heads.size(); i += at_once) weigh_keys(*tile, heads.begin + i, at_once, weights_of(i));
        for (i64 i = 0; i < heads.size(); i += at_once) sum_values(*tile, heads.begin + i, at_once, weights_of(i));
      }
      if (!more || next->candidates.begin >= split.end) return;
    }
  }

 private:
  const Call& call;
  const Cache& cache;
  const Unit& unit;
  const Leg& leg;
  const Softmax& softmax;
  const NarrowScratch<Math>& scratch;
  const Keys source;
  const Weigher<Math> weigher;
  const i64 queries = leg.queries.size();
  const i64 row_bits = cache.key.dim * bits_of(cache.key.format) + cache.value.dim * bits_of(cache.value.format);
  const Route route{cache, unit.heads, queries * Math::kOperands};
  Fetcher fetcher;
  void (*dot_stored)(const Product&, Fetcher&) = nullptr;
  void (*add_stored)(const Product&, const Chain&, Fetcher&) = nullptr;

  Span round_from(i64 head) const { return {head, std::min(head + route.round_heads, unit.heads)}; }

  float* weights_of(i64 head_in_round) const { return scratch.weights + head_in_round * queries * kNarrowTile; }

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

  void queue(const NarrowTile& tile, Span round) {
    const Span heads = round.moved(unit.first_head);
    const Side &key = cache.key, &value = cache.value;
    if (key.has_token_scales()) fetcher.push(tile, key.scales, tile.k_scales, heads, sizeof(float));
    if (value.has_token_scales()) fetcher.push(tile, value.scales, tile.v_scales, heads, sizeof(float));
    fetcher.push(tile, key.rows, tile.keys, heads, route.row_bytes);
    if (route.values_apart) fetcher.push(tile, value.rows, tile.values, heads, value.row_bytes);
  }

  HAL_INLINE Product product(const Side& side, const NarrowTile& tile, const i64* offsets, i64 head, i64 heads) const {
    Product product{};
    product.rows = side.rows.at(0, 0, unit.first_head + head), product.offsets = offsets;
    product.head_bytes = side.rows.head, product.heads = heads, product.columns = {0, tile.columns};
    product.dim = side.dim, product.width = side.width, product.queries = queries, product.work = bits_of(side.format);
    return product;
  }

  // Leaves the weights of so many heads, from `head` on.
  HAL_INLINE void weigh_keys(const NarrowTile& tile, i64 head, i64 heads, float* weights) {
    Product keys = product(cache.key, tile, tile.keys, head, heads);
    keys.weights = weights, keys.vectors = scratch.operands_of(head, leg.queries.begin);
    keys.head_floats = scratch.head_floats, keys.stride = scratch.part_floats;
    alignas(64) float scales[kRoundHeads][kNarrowTile];
    for (i64 i = 0; cache.key.has_token_scales() && i < heads; ++i) {
      tile.gather(cache.key.scales, unit.first_head + head + i, tile.k_scales, scales[i]);
    }
    if (has_segments(cache.key.format)) {
      SegmentProducts<Math>(scratch.spare, fetcher).dot(keys);
    } else if (IntegerQueries::serve(call)) {
      scratch.integers.dot(keys, head, leg.queries.begin, scales, dot_stored, scratch.spare, fetcher);
    } else {
      dot_stored(keys, fetcher);
    }
    for (i64 i = 0; i < heads; ++i, weights += queries * kNarrowTile) {
      weigher.weigh(tile, head + i, scales[i], weights, fetcher, route.softmax_columns * row_bits);
    }
  }

  HAL_INLINE void sum_values(const NarrowTile& tile, i64 head, i64 heads, float* weights) {
    Product values = product(cache.value, tile, tile.values, head, heads);
    values.head_floats = unit.queries * softmax.stride, values.stride = softmax.stride;
    values.weights = weights,
    values.vectors = softmax.sums + head * values.head_floats + leg.queries.begin * values.stride;
    const Chain chain{route.value_step, tile.columns, scratch.parked - values.vectors};
    if (has_segments(cache.value.format)) return SegmentProducts<Math>(scratch.spare, fetcher).add(values, chain);
    add_stored(values, chain, fetcher);
  }
};

template <class Math>
void attend_narrow(const Call& call, const Unit& unit, Span split, const Softmax& softmax, float* memory) {
  const NarrowScratch<Math> scratch(call, unit, memory);
  const i64 queries = unit.heads * unit.queries;
  std::memset(scratch.totals, 0, queries * sizeof(Vec));
  for (i64 index = 0; index < unit.legs(); ++index) {
    const Leg leg = unit.leg(index);
    const Span candidates = leg.candidates.within(split);
    if (!candidates.empty()) Narrow<Math>(call, unit, leg, softmax, scratch).attend(candidates);
  }
  for (i64 query = 0; query < queries; ++query) {
    softmax.totals[query] = sum_of_lanes(load(scratch.totals + query * kLanes));
  }
}

}  // namespace
}  // namespace hal
