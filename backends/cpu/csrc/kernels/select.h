// An indexer's scores. Keys lie across the lanes, so the sum over heads needs no sum within a vector, and every key
// goes through the same operations in the same order wherever it lies.
#pragma once

#include "query.h"
#include "wide_tile.h"

namespace hal {
namespace {

// Keys are fetched this far ahead of those that are being multiplied.
constexpr i64 kSelectLead = 64;

// Unsigned numbers in the order of the scores plus their biases, or kHiddenRank.
HAL_INLINE Words to_ranks(Vec scores, Vec biases) {
  const Vec sums = scores + biases;
  const Ints bits = (Ints)(sums == 0 ? Vec{} : max(sums, splat(-kInf)));  // which turns a NaN into -inf
  return biases == -kInf ? Words{} + kHiddenRank : (Words)(bits ^ (bits >> 31 | INT32_MIN));
}

template <class Math>
class Indexer {
  using Products = WideProducts<Math>;

 public:
  static i64 floats(const Cache& cache, i64 queries) {
    if (kIsNeon) queries = round_up(queries, kHeight);  // it multiplies whole patches
    return WideTile<Math>::floats(cache) + kMaxDim * kPanel + queries * kMaxDim + round_up(2 * queries, 16);
  }

  Indexer(const Call& call, const float* weights, const Ranks& ranks, float* memory)
      : call(call),
        ranks(ranks),
        heads(call.batch.options.group),
        count(ranks.tokens.size() * heads),
        weights(weights + ranks.tokens.begin * heads),
        source(call, ranks.seq, 0),
        tile(call.cache, source, 0, memory),
        panel(memory + WideTile<Math>::floats(call.cache)),
        queries(panel + kMaxDim * kPanel),
        scales(reinterpret_cast<LogitScale*>(queries + count * kMaxDim)) {
    // The plan's scale comes last, so that it cannot part sums that are equal.
    const QueryReader<Math> reader(call, 0, 1);
    for (i64 i = 0; i < count; ++i) {
      scales[i] = reader.read_operands(Query(call.batch.options, 0, ranks.tokens.begin * heads + i), query(i));
    }
  }

  void rank(Span keys) {
    for (i64 first = keys.begin; first < keys.end; first += kPanel) {
      const Span next{first, first + kPanel};
      tile.stage(next.within(keys), false);
      transpose_keys();
      rank_panel(TileFetcher(call.cache, source, 0, next.moved(kSelectLead).within(keys), cdiv(count, kHeight), false));
    }
  }

 private:
  static constexpr int kDepth = Math::kOperands * kLanes;  // of a slice
  static constexpr int kHeight = Products::kPatchQueries;

  const Call& call;
  const Ranks& ranks;
  const i64 heads, count;  // the second is of queries
  const float* const weights;
  const Keys source;
  WideTile<Math> tile;
  float *const panel, *const queries;
  LogitScale* const scales;

  float* query(i64 index) const { return queries + index * kMaxDim; }

  // Lanes past the last key take whatever was staged before. Their ranks are not used.
  void transpose_keys() const {
    for (int column = 0; column < slices_in(call.cache.key.dim) * kDepth; column += kLanes) {
      const float* const staged = tile.keys + column / kDepth * kStagedSlice<Math> + column % kDepth;
      for (int first = 0; first < kPanel; first += kLanes) {
        Vec square[kLanes];
        HAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(staged + (first + i) * kDepth);
        store_transposed(square, panel + column * kPanel + first);
      }
    }
  }

  void rank_panel(TileFetcher fetcher) const {
    const Side& key = call.cache.key;
    const bool has_scales = key.has_token_scales();
    alignas(64) float dots[kHeight * kPanel];
    Vec sums[2] = {};
    i64 token = ranks.tokens.begin, heads_left = heads;
    for (i64 first = 0; first < count; first += kHeight) {
      const int height = int(std::min<i64>(kHeight, count - first));
      has_segments(key.format) ? multiply_segments(first, height, dots) : multiply(first, height, 0, key.dim, dots);
      fetcher.fetch_some();
      for (int row = 0; row < height; ++row) {
        const LogitScale scale = scales[first + row];
        HAL_UNROLL
        for (int n = 0; n < 2; ++n) {
          Vec x = load(dots + row * kPanel + n * kLanes) * scale.early;
          if (has_scales) x = x * load(tile.k_scales + n * kLanes) * scale.late;
          sums[n] = fma(splat(weights[first + row]), max(Vec{}, x), sums[n]);  // which keeps a NaN
        }
        if (--heads_left) continue;
        write_ranks(token, 0, sums[0]), write_ranks(token, kLanes, sums[1]);
        ++token, heads_left = heads, sums[0] = sums[1] = Vec{};
      }
    }
  }

  HAL_INLINE void write_ranks(i64 token, int lane, Vec sums) const {
    const Options& options = call.batch.options;
    const i64 key = tile.candidates.begin + lane;
    const Vec biases = options.mask ? source.mask.biases(call.mask.lines.at(token, 0), key) : Vec{};
    store(reinterpret_cast<float*>(ranks.at(token, key)), (Vec)to_ranks(sums * options.scale, biases));
  }

  // The products of `height` queries with the panel, over `dim` columns from `column` on.
  HAL_INLINE void multiply(i64 first, int height, int column, int dim, float* dots) const {
    const int skipped = column / kSlice * kDepth;
    Products::dot_queries(call.cache.key, query(first) + skipped, height, panel + skipped * kPanel, slices_in(dim),
                          dots);
  }

  __attribute__((noinline)) void multiply_segments(i64 first, int height, float* dots) const {
    alignas(64) float part[kHeight * kPanel];
    multiply(first, height, kRotarySegment.column, kRotarySegment.dim, dots);
    for (const Segment& segment : kLatentSegments) {
      multiply(first, height, segment.column, segment.dim, part);
      const float* const own = tile.segment_scales[segment.column / kSegmentDim];
      for (int at = 0; at < height * kPanel; at += kLanes) {
        store(dots + at, fma(load(part + at) * Math::unit(kLatentFormat), load(own + at % kPanel), load(dots + at)));
      }
    }
  }
};

template <class Math>
void rank(const Call& call, const float* weights, const Ranks& ranks, Span keys, float* scratch) {
  Indexer<Math>(call, weights, ranks, scratch).rank(keys);
}

}  // namespace
}  // namespace hal
