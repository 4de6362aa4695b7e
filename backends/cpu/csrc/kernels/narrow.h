// Attention for a few queries a head, as in decode, where the speed of memory is most often the limit.
//
// It divides its work as follows, from the largest part to the smallest:
//   leg      some of a unit's queries, and keys that they all read from one sequence's blocks
//   tile     up to 64 keys, in four streams of 16 that are read in lockstep; a column is a key's place in the tile
//   round    the heads whose keys are all read before their values, so that blocks are read in address order
//   pass     the keys or the values of one head, or of heads that lie side by side; both if they lie together
//   sweep    a pass's keys alone, or its values alone
//   stretch  the columns that meet every head and query of a sweep before the next ones do
//   patch    the sums that the registers hold at one time
#pragma once

#include "narrow_keys.h"
#include "narrow_route.h"
#include "narrow_scratch.h"
#include "narrow_segments.h"
#include "narrow_values.h"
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
        route(cache, unit, leg.queries.size(), Math::kOperands),
        weigher(call, unit, leg, source.mask, softmax, scratch.totals, scratch.scales) {}

  void attend(Span split) const {
    // The next split is most often this thread's too, so prefetching runs on into it.
    const i64 reach = std::min(split.end + kNarrowTile, leg.candidates.end);
    NarrowTile tiles[2], *tile = tiles, *next = tiles + 1;
    if (!locate_first(split, *tile)) return;
    FetchLists lists;
    Pass pass = route.first_pass(tile);
    if (split.begin == leg.candidates.begin) route.fetch_at_once(pass, lists);
    for (;; std::swap(tile, next)) {
      const bool more = locate_first({tile->candidates.end, reach}, *next);
      while (pass.tile == tile) {
        const Pass after = route.pass_after(pass, more ? next : nullptr);
        run_pass(pass, after, lists);
        pass = after;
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
  const Route route;
  const Weigher<Math> weigher;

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

  HAL_INLINE Product product(const Pass& pass, const Sweep& sweep, float* vectors, i64 head_floats,
                             i64 row_floats) const {
    const i64 queries = leg.queries.size();
    float* const weights = scratch.weights + (pass.head - pass.round) * queries * kNarrowTile;
    return {sweep, queries, weights, vectors + pass.head * head_floats, head_floats, row_floats};
  }

  HAL_INLINE void run_pass(const Pass& pass, const Pass& after, FetchLists& lists) const {
    const Product keys = product(pass, route.keys_of(pass), scratch.operands + leg.queries.begin * scratch.kHalfFloats,
                                 scratch.head_floats, scratch.half_floats);
    const Product values = product(pass, route.values_of(pass), softmax.sums + leg.queries.begin * softmax.stride,
                                   unit.queries * softmax.stride, softmax.stride);
    IntegerQueries::Choice integers;
    if (pass.keys && IntegerQueries::serve(call)) scratch.integers.choose(pass, keys.heads, leg.queries, integers);
    const Product integer_keys = scratch.integers.product(keys, pass, leg.queries);

    i64 work = pass.values ? values.work() : 0;
    if (pass.keys) work += (integers.all ? 0 : keys.work()) + keys.heads * keys.queries * kWeighWork;
    if (integers.any) work += integer_keys.work();
    Fetcher fetcher = route.fetcher_for(pass, after, work, lists);

    if (pass.keys) {
      if (has_segments(cache.key.format)) {
        SegmentProducts<Math>(scratch.spare, fetcher).dot(keys);
      } else if (!integers.all) {
        Math::with_key_reader(cache.key, [&](auto reader) { dot_keys(reader, keys, fetcher); });
      }
      if (integers.any) {
        dot_integer_keys(integer_keys, fetcher);
        scratch.integers.deliver(keys, pass, leg.queries, integers);
      }
      for (i64 head = 0; head < keys.heads; ++head) {
        weigher.weigh(*pass.tile, pass.head + head, keys.weights + head * keys.queries * kNarrowTile, fetcher);
      }
    }
    if (pass.values && has_segments(cache.value.format)) {
      SegmentProducts<Math>(scratch.spare, fetcher).add(values, route.value_stretch(), scratch.parked);
    } else if (pass.values) {
      with_reader<Math>(cache.value.format, [&](auto reader) {
        add_values(reader, values, route.value_stretch(), scratch.parked, fetcher);
      });
    }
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
