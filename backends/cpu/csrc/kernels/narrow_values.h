// The narrow kernel's weighted sums of values.
#pragma once

#include "narrow_product.h"

namespace hal {
namespace {

// A band of a step's values stays in L1 while it meets every query. It has so many elements, over all its rows.
constexpr int kBandElements = 4096;

// A tile's values are summed from zero in one chain, which is then added to the running sums. They are read `step`
// columns at a time, and the chain is parked in between, so the bits do not depend on that number.
struct Chain {
  i64 step, end;                                   // the second is the tile's number of columns
  i64 to_parked;                                   // the floats from a running sum to where its chain is parked
  Turns turns{std::min<i64>(step, kStretch) / 2};  // of the inner loop
};

template <int R, int N, class Body>
HAL_INLINE void for_each_sum(Vec (&sums)[R][N], float* rows, i64 stride, int vectors, const Body& body) {
  HAL_UNROLL
  for (int r = 0; r < R; ++r, rows += stride) {
    HAL_UNROLL
    for (int n = 0; n < N; ++n) {
      if (n < vectors) body(sums[r][n], rows + n * kLanes);
    }
  }
}

// Adds N vectors of one head's weighted values to the sums of R queries. They start at vector Half of `slice`, which
// lacks a column's offset. If the row has fewer `vectors` left, the patch repeats its first slice and drops those sums.
template <class Reader, int R, int N, int Half = 0, class Slice>
HAL_INLINE void add_patch(const Product& values, Span columns, Slice slice, const float* weights, float* running,
                          const Chain& chain, Fetcher& fetcher, int vectors = N) {
  // A turn takes whole pairs of columns.
  constexpr int kOperands = Reader::kOperands, kTurnOperands = kIsNeon ? 2 : kOperands;
  constexpr bool kFetches = fetches_within(N * slice_bytes(Reader::kFormat));
  float* const parked = running + chain.to_parked;
  Vec sums[R][N] = {};
  if (columns.begin)
    for_each_sum(sums, parked, values.stride, vectors, [](Vec& sum, float* at) HAL_LAMBDA { sum = load_floats(at); });
  // NEON adds a column's offset to each slice's address as it loads.
  const char* starts[N / 2];
  if constexpr (kIsNeon) {
    HAL_UNROLL
    for (int n = 0; n < N; n += 2)
      starts[n / 2] = opaque(slice.template later<Reader::kFormat>(n < vectors ? n / 2 : 0).data);
  }
  weights += columns.begin / 2 * kOperands;
  const i64 piece = std::min<i64>(chain.step, kStretch);
  const i64 *offsets = values.offsets + columns.begin, *const last = values.offsets + columns.end;
  do {
    FetchWindow window = fetcher.advance(piece * R * vectors * kLanes * values.work, kFetches ? chain.turns : Turns());
    const i64* const end = offsets + piece;
    do {
      if (kFetches) window.fetch();
      HAL_UNROLL
      for (int operand = 0; operand < kTurnOperands; ++operand) {
        forget_loads();
        const auto weight = [&](int r) HAL_LAMBDA { return for_all_lanes(weights[r * kNarrowTile + operand]); };
        const auto value = [&](int n) HAL_LAMBDA {
          // The compiler drops the work for the other operands, or shares it with them.
          Slice own = slice.template later<Reader::kFormat>((Half + n) / 2);
          if constexpr (kIsNeon) own.data = starts[n / 2];
          const i64* const pair = kTurnOperands == kOperands ? offsets : offsets + 2 * operand;
          Vec all[kOperands][2];
          Reader::values(own.moved(pair[0]), own.moved(pair[1]), all);
          return all[kTurnOperands == kOperands ? operand : 0][(Half + n) % 2];
        };
        add_outer_product<Reader, 0, N>(sums, weight, value);
      }
      offsets += kTurnOperands / kOperands * 2, weights += kTurnOperands;
    } while (offsets != end);
  } while (offsets != last);
  if (columns.end == chain.end) {
    for_each_sum(sums, running, values.stride, vectors,
                 [](Vec sum, float* at) HAL_LAMBDA { store(at, load_floats(at) + sum); });
  } else {
    for_each_sum(sums, parked, values.stride, vectors, [](Vec sum, float* at) HAL_LAMBDA { store(at, sum); });
  }
}

// Adds some elements of the weighted values to the sums of R queries, from `query` on.
template <class Reader, int R>
__attribute__((noinline)) void add_rows(const Product& values, i64 query, Span elements, const Chain& chain,
                                        Fetcher& fetcher) {
  constexpr Format F = Reader::kFormat;
  constexpr int N = patch_width<Reader>(R), kSlices = N == 3 ? 3 : N / 2;
  for_each_step(values, chain.step, [&](i64 head, Span columns) HAL_LAMBDA {
    const char* const rows = values.rows + head * values.head_bytes;
    const float* const weights = values.weights + (head * values.queries + query) * kNarrowTile;
    float* const sums = values.vectors + head * values.head_floats + query * values.stride;
    i64 index = elements.begin / kSlice;
    if constexpr (kIsNeon) {  // its slices are all whole, and a patch of one would leave the pipes idle
      for (i64 left; (left = elements.end / kSlice - index) > 0; index += kSlices) {
        add_patch<Reader, R, N>(values, columns, first_slice<F>(rows, values.width).template later<F>(index), weights,
                                sums + index * kSlice, chain, fetcher, 2 * int(std::min<i64>(left, kSlices)));
      }
    } else {
      for (; N > 2 && (index + kSlices) * kSlice <= elements.end; index += kSlices) {
        const WholeSlice slice = first_slice<F>(rows, values.width).template later<F>(index);
        float* const own = sums + index * kSlice;
        add_patch<Reader, R, N>(values, columns, slice, weights, own, chain, fetcher);
        if constexpr (N == 3)
          add_patch<Reader, R, N, 1>(values, columns, slice.later<F>(1), weights, own + N * kLanes, chain, fetcher);
      }
      const auto add_slice = [&](i64 own, auto slice_of) HAL_LAMBDA {
        add_patch<Reader, R, 2>(values, columns, slice_of(rows), weights, sums + own * kSlice, chain, fetcher);
      };
      for_slices<F>(int(elements.end), values.width, add_slice, index);
    }
  });
}

template <class Reader>
void add_values(const Product& values, const Chain& chain, Fetcher& fetcher) {
  constexpr int kRows = kPatchRows<Reader>;
  if (values.queries <= kRows && !decodes_once<Reader>(values)) {
    return with_constant<kRows>(
        int(values.queries), [&](auto count) { add_rows<Reader, count>(values, 0, {0, values.dim}, chain, fetcher); });
  }
  const EvenGroups<kRows> groups(values.queries);
  const int band_size = kBandElements / int(chain.step);
  for_each_step(values, chain.step, [&](i64 head, Span columns) {
    const Product part = values.part(head, columns);
    for (int first = 0; first < values.dim; first += band_size) {
      const Span band{first, std::min(first + band_size, values.dim)};
      if (!decodes_once<Reader>(values)) {
        groups.for_each([&](auto count, i64 query) { add_rows<Reader, count>(part, query, band, chain, fetcher); });
      } else if constexpr (kCanDecodeOnce<Reader>) {
        alignas(64) float memory[kBandElements / 2 * Reader::kOperands];
        i64 offsets[kNarrowTile];
        Product plain = decoded<Reader, true>(part, band, memory, offsets);
        plain.vectors += first;
        add_values<typename Reader::DecodedValues>(plain, chain, fetcher);
      }
    }
  });
}

}  // namespace
}  // namespace hal
