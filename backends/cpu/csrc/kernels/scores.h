// Adds up each key's squared attention probability, in a second pass that takes each query's LSE from the first.
#pragma once

#include "wide_panel.h"

namespace hal {
namespace {

// Adds the share of the scratch's first panel to scores[position * stride].
template <class Math, int N>
void score_panel(const Call& call, const WideScratch<Math>& scratch, const float* lse, const float* errors,
                 const Keys& source, i64 head, Span rest, float* scores, i64 stride) {
  const Panel<Math>& panel = scratch.panel(0);
  WideTile<Math> tile(call.cache, source, head, scratch.tile);
  while (!rest.empty()) {
    tile.stage(leading_tile(rest, kWideTile), false);
    rest.begin = tile.candidates.end;
    TileFetcher fetcher(call.cache, source, head, leading_tile(rest, kWideTile),
                        kWideTile / WideProducts<Math>::template kPatchKeys<1>, false);
    Vec peaks[N] = {};
    panel.logits(call, tile, {0, tile.count}, scratch.logits, scratch.biases, peaks, [&] { fetcher.fetch_some(); });
    for (i64 key = 0; key < tile.count; ++key) {
      Vec squares{};
      for (int n = 0; n < N; ++n) {
        // Rounding in this pass may put a logit just above the LSE.
        const Vec gap = load(lse + n * kLanes) - load(scratch.logits + key * kPanel + n * kLanes);
        const Vec below = max(Vec{}, gap + load(errors + n * kLanes));
        squares += exp<true>(below * -2);
      }
      scores[tile.positions[key] * stride] += sum_of_lanes(squares);
    }
  }
}

template <class Math>
void score(const Call& call, const Scores& scores, i64 seq, i64 head, Span keys, float* memory) {
  const Options& options = call.batch.options;
  const WideScratch<Math> scratch(call.cache, memory);
  Panel<Math>& panel = scratch.panel(0);
  const Span tokens = call.batch.tokens(seq);
  for (i64 number = tokens.begin * options.group; number < tokens.end * options.group;) {
    // With top_k each token has its own keys, so it needs its own panels.
    const i64 token = number / options.group, end = (options.top_k ? token + 1 : tokens.end) * options.group;
    i64 numbers[kPanel], count = 0;
    float lse[kPanel], errors[kPanel] = {};
    std::fill_n(lse, kPanel, kInf);  // spare lanes add nothing
    for (; number < end && count < kPanel; ++number) {
      const Query query(options, head, number);
      if (scores.chosen && !scores.chosen[query.token]) continue;
      lse[count] = std::max(call.lse[query.lse_index(options)], kLowest);
      if (call.lse_errors) errors[count] = call.lse_errors[query.lse_index(options)];
      numbers[count++] = number;
    }
    if (!count) continue;
    panel.pack(call, seq, head, count, [&](i64 lane) { return numbers[lane]; });
    const Span seen = panel.seen_by_any.within(keys);
    Keys source(call, seq, head);
    if (options.top_k) source.sift(call, token, head, seen);
    const auto add = count > kLanes ? score_panel<Math, 2> : score_panel<Math, 1>;
    add(call, scratch, lse, errors, source, head, options.top_k ? Span{0, options.top_k} : seen,
        scores.data + seq * scores.seq + head * scores.head, scores.key);
  }
}

}  // namespace
}  // namespace hal
