// Cuts a batch into tasks for threads.
//
// A sequence's splits depend on that sequence alone, and are always folded in order. So its output has the
// same bits whether one thread folds them as it goes, or several threads compute them and the last one folds.
#pragma once

#include <deque>

#include "types.h"

namespace hal {

struct Task {
  i64 unit, split_begin, split_end;
};

struct Schedule {
  int threads, panel_queries, narrow_queries;  // what it was made for
  bool indices_by_head;
  int useful_threads = 1;
  i64 most_queries = 0;  // of any unit, over its heads
  std::vector<Unit> units;
  std::deque<Party> parties;  // which units point to
  std::vector<Task> tasks;    // longest first

  Schedule(const Batch& batch, i64 row_elements, int threads, const Attention& kernel, bool indices_by_head);
  Schedule(const Schedule&) = delete;
};

}  // namespace hal
