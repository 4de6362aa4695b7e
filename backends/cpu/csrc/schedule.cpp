#include "schedule.h"

namespace hal {
namespace {

// A sequence is cut into about this many pieces if it is long enough, so that it alone can fill a large machine.
constexpr i64 kPiecesPerSequence = 256;
constexpr i64 kShortestSplit = 256;
// In multiply-adds: below this, waking a thread or sharing out a unit costs more than it saves.
constexpr double kSmallestTask = 1 << 19;
// Streaming a key from memory takes about as long as multiplying it by this many rows.
constexpr i64 kRowsPerRead = 6;

void add_units(const Batch& batch, i64 seq, int panel_rows, std::vector<Unit>& units) {
  const Options& options = batch.options;
  const i64 rows = batch.q_len(seq) * options.group;
  if (!rows) return;
  // The wide kernel has the faster products, but it takes many rows to repay its copy of the keys.
  const bool narrow = rows <= (batch.kv_len(seq, 0) < kSplitAlign ? 32 : 64);
  const i64 most_rows = std::clamp<i64>(rows * options.kv_heads / 16, kUnitRows / 2, kUnitRows);
  const i64 unit_rows = narrow ? rows : round_up(cdiv(rows, cdiv(rows, most_rows)), panel_rows);
  // The narrow kernel walks several heads of a block together, in address order.
  const i64 unit_heads = narrow && batch.lists == 1 ? kUnitRows / rows : 1;
  const i64 most_splits = std::max<i64>(kPiecesPerSequence / (cdiv(rows, unit_rows) * options.kv_heads), 1);
  for (i64 head = 0; head < options.kv_heads; head += unit_heads) {
    for (i64 row = 0; row < rows; row += unit_rows) {
      Unit unit{};
      unit.seq = seq, unit.narrow = narrow;
      unit.first_head = head, unit.heads = std::min(unit_heads, options.kv_heads - head);
      unit.first_row = row, unit.rows = std::min(unit_rows, rows - row);
      const i64 last_query = (row + unit.rows - 1) / options.group;
      unit.key_begin = batch.first_key(batch.position(seq, head, row / options.group));
      unit.key_end = batch.end_key(batch.position(seq, head, last_query), batch.kv_len(seq, head));
      unit.split_base = unit.key_begin / kSplitAlign * kSplitAlign;
      const i64 span = unit.key_end - unit.split_base;
      // A unit of many heads can also be shared out by head.
      const i64 shortest = kShortestSplit * (!narrow ? 4 : unit.heads >= 8 ? 2 : 1);
      unit.split_len = std::max(round_up(cdiv(span, most_splits), kSplitAlign), shortest);
      unit.splits = std::max<i64>(cdiv(span, unit.split_len), 1);
      units.push_back(unit);
    }
  }
}

}  // namespace

Schedule::Schedule(const Batch& batch, i64 row_elements, int threads, int panel_rows)
    : threads(threads), panel_rows(panel_rows) {
  std::vector<Unit> whole;
  for (i64 seq = 0; seq < batch.seqs; ++seq) add_units(batch, seq, panel_rows, whole);
  const auto cost = [&](const Unit& unit) {
    return double(unit.key_end - unit.key_begin + 8) * unit.heads * (unit.rows + kRowsPerRead) * row_elements;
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
      most_rows = std::max(most_rows, unit.rows * unit.heads);
    }
  }
  useful_threads = int(std::clamp<i64>(tasks.size(), 1, useful_threads));
}

}  // namespace hal
