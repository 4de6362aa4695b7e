// Adds up each key's squared attention probability, in a second pass that takes each row's LSE from the first.
#pragma once

#include "wide_panel.h"

namespace hal {
namespace {

template <class Reader, int N>
void score_panel(const Call& call, const Panel<Reader>& panel, const float* lse, WideTile<Reader>& tile, i64 key_begin,
                 i64 key_end, float* logits, float* scores, i64 stride) {
  key_begin = std::max(key_begin, call.batch.first_key(panel.positions[0]));
  key_end = std::min(key_end, call.batch.end_key(panel.positions[panel.rows - 1], key_end));
  for (i64 key = key_begin; key < key_end; key = tile.end) {
    tile.template stage<false>(key, key_end);
    TileFetcher fetcher(call.cache, tile.table, tile.head, tile.end, key_end, kWideTile / (2 * kPatchHeight), false);
    Vec peaks[N] = {};
    panel.logits(call, tile, 0, tile.end - key, logits, peaks, [&] { fetcher.fetch_some(); });
    for (i64 i = 0; i < tile.end - key; ++i) {
      Vec squares{};
      for (int n = 0; n < N; ++n) {
        // Rounding in this pass may put a logit just above the LSE.
        const Vec below = max(Vec{}, load(lse + n * kLanes) - load(logits + i * kPanel + n * kLanes));
        squares += exp<true>(below * -2);
      }
      scores[(key + i) * stride] += sum_of_lanes(squares);
    }
  }
}

template <class Reader>
void score(const Call& call, const Scores& scores, i64 seq, i64 head, i64 key_begin, i64 key_end, float* memory) {
  const Batch& batch = call.batch;
  const WideScratch<Reader> scratch(call.cache, memory);
  WideTile<Reader> tile(call, seq, head, scratch.tile);
  Panel<Reader>& panel = scratch.panel(0);
  const i64 all_rows = batch.q_len(seq) * batch.options.group;
  for (i64 row = 0; row < all_rows;) {
    i64 rows[kPanel], count = 0;
    float lse[kPanel];
    std::fill_n(lse, kPanel, kInf);  // spare lanes add nothing
    for (; row < all_rows && count < kPanel; ++row) {
      const QueryRow where(batch, seq, head, row);
      if (scores.chosen && !scores.chosen[where.token]) continue;
      lse[count] = std::max(call.lse[where.lse_index(batch)], kLowest);
      rows[count++] = row;
    }
    if (!count) return;
    panel.pack(call, seq, head, count, [&](i64 lane) { return rows[lane]; });
    const auto add = count > kLanes ? score_panel<Reader, 2> : score_panel<Reader, 1>;
    add(call, panel, lse, tile, key_begin, key_end, scratch.logits, scores.data + seq * scores.seq + head * scores.head,
        scores.key);
  }
}

}  // namespace
}  // namespace hal
