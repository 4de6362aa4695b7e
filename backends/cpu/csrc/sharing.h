// Finds the sequences that begin with the same blocks, so that those blocks are read once for all their queries.
//
// The narrow kernel's arithmetic for a query does not depend on the queries beside it. A party also keeps its members'
// tiles and splits, so each member's output has the bits that it would have alone.
#pragma once

#include <deque>

#include "types.h"

namespace hal {

// Replaces units that share a prefix by units of parties, which it adds to `parties`.
void share_prefixes(const Batch& batch, std::vector<Unit>& units, std::deque<Party>& parties);

}  // namespace hal
