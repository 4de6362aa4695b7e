// Which keys a unit reads. Causality, windows, chunks and key ranges leave each query one run of keys, and nothing
// outside those runs is read. Tiles that a mask hides are skipped, and with top_k a tile holds only the chosen rows.
#pragma once

#include "mask.h"

namespace hal {
namespace {

// Turns one block list's candidates into keys. Unless they are sifted, a candidate is the position of its key.
class Keys {
 public:
  const BlockList table;
  const MaskReader mask;

  Keys(const Call& call, i64 seq, i64 kv_head) : table(call.batch.table(seq, kv_head)), mask(call, seq, kv_head) {}

  Keys(const Call& call, const Unit& unit, i64 seq) : Keys(call, seq, unit.first_head) {
    if (!unit.sifted) return;
    const Query query(call.batch.options, unit.first_head, unit.first_query);
    sift(call, query.token, unit.first_head, unit.seen_by_all);
    // Each head may have its own line of the mask.
    if (unit.queries * unit.heads == 1) mask_line = mask.line(query);
  }

  // From now on the candidates are the token's, and only those within `keys` pass.
  void sift(const Call& call, i64 token, i64 kv_head, Span keys) {
    sifted = true, passing = keys;
    const Options& options = call.batch.options;
    const i64 list = call.indices_by_head ? token * options.kv_heads + kv_head : token;
    if (call.indices) indices = call.indices + list * options.top_k;
  }

  bool is_sifted() const { return sifted; }

  // A sifted candidate's position, or -1 if it does not pass. The caller's indices need not be in range.
  HAL_INLINE i64 position(i64 candidate) const {
    const i64 key = indices ? __atomic_load_n(indices + candidate, __ATOMIC_RELAXED) : candidate;
    return passing.holds(key) && !(mask_line && mask.bias(mask_line, key) == -kInf) ? key : -1;
  }

  // Writes the positions of the sifted candidates that pass, and returns their number.
  int list(Span candidates, std::int32_t* positions) const {
    int count = 0;
    for (i64 candidate = candidates.begin; candidate < candidates.end; ++candidate) {
      if (const i64 key = position(candidate); key >= 0) positions[count++] = std::int32_t(key);
    }
    return count;
  }

 private:
  bool sifted = false;
  Span passing;
  const std::int32_t* indices = nullptr;
  const char* mask_line = nullptr;
};

// The candidates up to the next multiple of `tile`.
inline Span leading_tile(Span candidates, i64 tile) {
  return {candidates.begin, std::min(candidates.end, (candidates.begin / tile + 1) * tile)};
}

}  // namespace
}  // namespace hal
