#include "schedule.h"

#include "sharing.h"

namespace hal {
namespace {

// A sequence is cut into about this many pieces if it is long enough, so that it alone can fill a large machine.
constexpr i64 kPiecesPerSequence = 256;
constexpr i64 kShortestSplit = 256;
// In multiply-adds: below this, waking a thread or sharing out a unit costs more than it saves.
constexpr double kSmallestTask = 1 << 19;
// Streaming a key from memory takes about as long as multiplying it by this many queries.
constexpr i64 kQueriesPerRead = 6;

// The leading tokens that can share their reads of the keys. A gap between their keys ends the run, as top_k does.
Span leading_run(const Batch& batch, i64 seq, Span tokens) {
  if (batch.options.top_k) return {tokens.begin, tokens.begin + 1};
  if (batch.key_ranges.empty()) return tokens;
  Span seen;
  for (i64 token = tokens.begin; token < tokens.end; ++token) {
    const Span keys = batch.visible(seq, 0, token), both = seen.joined(keys);
    if (both.size() >= seen.size() + keys.size() + kSplitAlign) return {tokens.begin, token};
    seen = both;
  }
  return tokens;
}

void find_candidates(const Batch& batch, Unit& unit) {
  const Options& options = batch.options;
  const i64 first_token = unit.first_query / options.group;
  const i64 end_token = cdiv(unit.first_query + unit.queries, options.group);
  unit.candidates = unit.seen_by_all = batch.visible(unit.seq, unit.first_head, first_token);
  for (i64 token = first_token + 1; token < end_token; ++token) {
    const Span keys = batch.visible(unit.seq, unit.first_head, token);
    unit.candidates = unit.candidates.joined(keys), unit.seen_by_all = unit.seen_by_all.within(keys);
  }
  unit.sifted = options.top_k;
  if (options.top_k) unit.candidates = {0, options.top_k};
}

void cut_into_splits(i64 most_splits, bool few_queries, Unit& unit) {
  unit.split_base = unit.candidates.begin / kSplitAlign * kSplitAlign;
  const i64 length = unit.candidates.end - unit.split_base;
  if (unit.narrow) {
    // A unit of many heads can also be shared out by head. Doubling gives similar sequences equal splits, which they
    // need to share a prefix.
    unit.split_len = kShortestSplit * (unit.heads >= 8 ? 2 : 1);
    while (unit.split_len * most_splits < length) unit.split_len *= 2;
  } else {
    unit.split_len = std::max(round_up(cdiv(length, most_splits), kSplitAlign), (few_queries ? 1 : 4) * kShortestSplit);
  }
  unit.splits = std::max<i64>(cdiv(length, unit.split_len), 1);
}

void add_units(const Batch& batch, i64 seq, Span run, const Attention& kernel, bool heads_apart,
               std::vector<Unit>& units) {
  const Options& options = batch.options;
  const i64 queries = run.size() * options.group, all_queries = batch.tokens(seq).size() * options.group;
  // The wide kernel has the faster products, but it takes many queries to repay its copy of the keys.
  const bool narrow =
      queries <= std::min(kernel.narrow_queries, batch.kv_len(seq, 0) < kSplitAlign ? 32 : kNarrowQueries);
  const i64 most_queries = std::clamp<i64>(all_queries * options.kv_heads / 16, kUnitQueries / 2, kUnitQueries);
  const i64 unit_queries =
      narrow ? queries : round_up(cdiv(queries, cdiv(queries, most_queries)), kernel.panel_queries);
  // The narrow kernel walks several heads of a block together, in address order.
  const i64 unit_heads = narrow && !heads_apart ? kUnitQueries / queries : 1;
  const i64 most_splits = std::max<i64>(kPiecesPerSequence / (cdiv(all_queries, unit_queries) * options.kv_heads), 1);
  for (i64 head = 0; head < options.kv_heads; head += unit_heads) {
    for (i64 query = 0; query < queries; query += unit_queries) {
      Unit unit{};
      unit.seq = seq, unit.narrow = narrow;
      unit.first_head = head, unit.heads = std::min(unit_heads, options.kv_heads - head);
      unit.first_query = run.begin * options.group + query, unit.queries = std::min(unit_queries, queries - query);
      find_candidates(batch, unit);
      cut_into_splits(most_splits, queries <= kNarrowQueries, unit);
      units.push_back(unit);
    }
  }
}

}  // namespace

Schedule::Schedule(const Batch& batch, i64 row_elements, int threads, const Attention& kernel, bool indices_by_head)
    : threads(threads),
      panel_queries(kernel.panel_queries),
      narrow_queries(kernel.narrow_queries),
      indices_by_head(indices_by_head) {
  std::vector<Unit> whole;
  for (i64 seq = 0; seq < batch.seqs; ++seq) {
    for (Span rest = batch.tokens(seq); !rest.empty();) {
      const Span run = leading_run(batch, seq, rest);
      add_units(batch, seq, run, kernel, batch.lists > 1 || indices_by_head, whole);
      rest.begin = run.end;
    }
  }
  share_prefixes(batch, whole, parties);
  const auto cost = [&](const Unit& unit) {
    double products = 0;
    for (i64 index = 0; index < unit.legs(); ++index) {
      const Leg leg = unit.leg(index);
      products += double(leg.candidates.size() + 8) * (leg.queries.size() + kQueriesPerRead);
    }
    return products * unit.heads * row_elements;
  };
  std::stable_sort(whole.begin(), whole.end(), [&](const Unit& a, const Unit& b) { return cost(a) > cost(b); });
  double left = 0;
  for (const Unit& unit : whole) left += cost(unit);
  useful_threads = int(std::clamp<double>(left / kSmallestTask, 1, threads));

  // Tasks shrink as the work runs out, so that threads finish together. Few units are ever shared out, which
  // bounds the partial results that are held.
  const auto grain = [&] {
    return useful_threads > 1 ? std::max(left / (3 * useful_threads), kSmallestTask) : 2 * left;
  };
  for (const Unit& all_heads : whole) {
    const i64 parts = i64(std::clamp<double>(cost(all_heads) / all_heads.splits / grain(), 1, all_heads.heads));
    for (i64 part = 0; part < parts; ++part) {
      Unit unit = all_heads;
      unit.first_head += part * all_heads.heads / parts;
      unit.heads = (part + 1) * all_heads.heads / parts - part * all_heads.heads / parts;
      const double split_cost = cost(unit) / unit.splits;
      for (i64 split = 0; split < unit.splits;) {
        const i64 count = i64(std::clamp<double>(std::ceil(grain() / split_cost), 1, unit.splits - split));
        tasks.push_back({i64(units.size()), split, split + count});
        split += count;
        left -= count * split_cost;
      }
      units.push_back(unit);
      most_queries = std::max(most_queries, unit.queries * unit.heads);
    }
  }
  useful_threads = int(std::clamp<i64>(tasks.size(), 1, useful_threads));
}

}  // namespace hal
