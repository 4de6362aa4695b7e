#include "sharing.h"

#include <iterator>

namespace hal {
namespace {

// This many queries hide the time of a read. More would push their own sums out of the first-level cache.
constexpr i64 kPartyQueries = 32;
// A unit joins a party only if that spares it at least one part in this many of its reads.
constexpr i64 kLeastShare = 16;

bool can_share(const Unit& unit) {
  return unit.narrow && !unit.sifted && unit.queries < kPartyQueries && unit.candidates.size() > kNarrowTile;
}

// How a unit is cut into heads and splits. Only units that are cut alike can share.
auto cut_of(const Unit& unit) { return std::tie(unit.first_head, unit.heads, unit.split_len, unit.candidates.begin); }

// The ids of the blocks that hold a unit's candidates.
struct Ids {
  const std::int32_t *begin, *end;

  Ids(const Batch& batch, const Unit& unit) {
    const BlockList table = batch.table(unit.seq, unit.first_head);
    begin = table.ids + (table.start + unit.candidates.begin / batch.block_size);
    end = table.ids + (table.start + cdiv(unit.candidates.end, batch.block_size));
  }
};

struct Member {
  const Unit* unit;
  Ids ids;
  i64 shared_end = 0;  // the end of the whole tiles that it shares with the member before it

  bool operator<(const Member& other) const {
    if (cut_of(*unit) != cut_of(*other.unit)) return cut_of(*unit) < cut_of(*other.unit);
    return std::lexicographical_compare(ids.begin, ids.end, other.ids.begin, other.ids.end);
  }
};

i64 end_of_shared_tiles(const Batch& batch, const Member& a, const Member& b) {
  if (cut_of(*a.unit) != cut_of(*b.unit)) return 0;
  const i64 equal_blocks = std::mismatch(a.ids.begin, a.ids.end, b.ids.begin, b.ids.end).first - a.ids.begin;
  const i64 end = (a.unit->candidates.begin / batch.block_size + equal_blocks) * batch.block_size;
  return std::min({end, a.unit->candidates.end, b.unit->candidates.end}) / kNarrowTile * kNarrowTile;
}

bool gains_by_joining(const Member& member) {
  const Span candidates = member.unit->candidates;
  const i64 shared = member.shared_end - candidates.begin;
  return shared >= kNarrowTile && shared * kLeastShare >= candidates.size();
}

// Adds the legs from key `from` on. First the members go together, and then each branch goes on by itself.
void add_legs(const Member* first, const Member* last, i64 first_query, i64 from, std::vector<Leg>& legs) {
  Leg leg{first->unit->seq, {first_query, first_query}, {from, first->unit->candidates.end}, first->unit->seen_by_all};
  for (const Member* member = first; member != last; ++member) {
    leg.queries.end += member->unit->queries;
    leg.seen_by_all = leg.seen_by_all.within(member->unit->seen_by_all);
    if (member != first) leg.candidates.end = std::min(leg.candidates.end, member->shared_end);
  }
  if (!leg.candidates.empty()) legs.push_back(leg);
  if (last - first == 1) return;
  const i64 fork = leg.candidates.end;
  while (first != last) {
    const Member* next = std::find_if(first + 1, last, [&](const Member& m) { return m.shared_end == fork; });
    add_legs(first, next, first_query, fork, legs);
    for (; first != next; ++first) first_query += first->unit->queries;
  }
}

void add_party(const Member* first, const Member* last, std::vector<Unit>& units, Party& party) {
  Unit whole = *first->unit;
  for (const Member* member = first; member != last; ++member) {
    const Unit& unit = *member->unit;
    for (i64 query = 0; query < unit.queries; ++query) party.seats.push_back(unit.seat(query));
    whole.candidates = whole.candidates.joined(unit.candidates);
    whole.splits = std::max(whole.splits, unit.splits);
  }
  add_legs(first, last, 0, whole.candidates.begin, party.legs);
  whole.party = &party, whole.queries = party.seats.size();
  const i64 most_heads = kUnitQueries / whole.queries;
  for (i64 head = 0; head < whole.heads; head += most_heads) {
    units.push_back(whole);
    units.back().first_head += head, units.back().heads = std::min(most_heads, whole.heads - head);
  }
}

}  // namespace

void share_prefixes(const Batch& batch, std::vector<Unit>& units, std::deque<Party>& parties) {
  // The kernel skips the tiles that a mask hides from a whole unit, so there neighbours would change the tiles.
  if (batch.seqs < 2 || batch.options.mask) return;
  std::vector<Member> members;
  for (const Unit& unit : units) {
    if (can_share(unit)) members.push_back({&unit, Ids(batch, unit)});
  }
  std::stable_sort(members.begin(), members.end());
  for (std::size_t i = 1; i < members.size(); ++i) {
    members[i].shared_end = end_of_shared_tiles(batch, members[i - 1], members[i]);
  }
  if (std::none_of(members.begin(), members.end(), gains_by_joining)) return;

  std::vector<Unit> result;
  std::remove_copy_if(units.begin(), units.end(), std::back_inserter(result), can_share);
  for (const Member *first = members.data(), *end = first + members.size(); first != end;) {
    const Member* last = first + 1;
    i64 queries = first->unit->queries;
    while (last != end && gains_by_joining(*last) && (queries += last->unit->queries) <= kPartyQueries) ++last;
    last - first == 1 ? result.push_back(*first->unit) : add_party(first, last, result, parties.emplace_back());
    first = last;
  }
  units = std::move(result);
}

}  // namespace hal
