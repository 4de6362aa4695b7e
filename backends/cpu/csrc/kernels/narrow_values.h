// The narrow kernel's weighted sums of values, which it reads straight from the cache.
#pragma once

#include "narrow_product.h"

namespace hal {
namespace {

// A patch of sums fills the registers: up to so many queries, by so many slices of a value.
constexpr int kValuePatchQueries = 4;
constexpr int slices_in_patch(int queries) { return kLanes == 16 || queries < 3 ? 2 : 1; }
// Long values are taken in bands of this many elements, so that a band stays in L1 for all the queries.
constexpr int kBand = 128;

// Where a patch's sums come from and go to. A tile's values are summed from zero in one chain, and then added to the
// running sums. A stretch that stops short parks the chain, so the bits do not depend on how long stretches are.
struct Chain {
  float *running, *parked;  // both [query][stride]
  i64 stride;
  bool starts, ends;

  Chain moved(i64 floats) const { return {running + floats, parked + floats, stride, starts, ends}; }
};

template <int R, int N, class Body>
HAL_INLINE void for_each_sum(Vec (&sums)[R][N], float* rows, i64 stride, const Body& body) {
  HAL_UNROLL
  for (int r = 0; r < R; ++r, rows += stride) {
    HAL_UNROLL
    for (int i = 0; i < N; ++i) body(sums[r][i], rows + i * kLanes);
  }
}

// Adds C slices of some columns' values to the sums of R queries. `first` is the first slice, less a column's offset.
template <class Reader, int R, int C, class Slice>
HAL_INLINE void add_patch(const float* weights, Slice first, const i64* offsets, i64 columns, Fetcher& fetcher,
                          const Chain& chain) {
  Vec held[R][2 * C] = {};
  if (!chain.starts)
    for_each_sum(held, chain.parked, chain.stride, [](Vec& sum, float* at) HAL_LAMBDA { sum = load(at); });
  Fetcher::Pace pace(fetcher, R * 2 * C * kStreams);
  for (const i64* const end = offsets + columns; offsets != end;) {
    pace.tick();
    HAL_UNROLL
    for (int column = 0; column < kStreams; column += 2, offsets += 2, weights += Reader::kOperands) {
      HAL_UNROLL
      for (int operand = 0; operand < Reader::kOperands; ++operand) {
        // The compiler drops the work of the other operand, which keeps its registers free.
        Vec operands[C][Reader::kOperands][2];
        HAL_UNROLL
        for (int c = 0; c < C; ++c) {
          const Slice slice = first.template later<Reader::kFormat>(c);
          Reader::values(slice.moved(offsets[0]), slice.moved(offsets[1]), operands[c]);
        }
        HAL_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec weight = splat(weights[r * kNarrowTile + operand]);
          HAL_UNROLL
          for (int i = 0; i < 2 * C; ++i) {
            held[r][i] = Reader::multiply_add(weight, operands[i / 2][operand][i % 2], held[r][i]);
          }
        }
      }
    }
  }
  if (chain.ends) {
    for_each_sum(held, chain.running, chain.stride, [](Vec sum, float* at) HAL_LAMBDA { store(at, load(at) + sum); });
  } else {
    for_each_sum(held, chain.parked, chain.stride, [](Vec sum, float* at) HAL_LAMBDA { store(at, sum); });
  }
}

// Adds one band of the weighted values of some columns to the sums of R queries of one head.
template <class Reader, int R>
__attribute__((noinline)) void add_stretch(const Product& values, i64 head, i64 query, Span columns, int band,
                                           const Chain& all_queries, Fetcher& fetcher) {
  constexpr Format F = Reader::kFormat;
  constexpr int C = slices_in_patch(R);
  const char* const rows = values.rows + head * values.head_bytes;
  const i64* const offsets = values.offsets + columns.begin;
  const float* const weights =
      values.weights + (head * values.queries + query) * kNarrowTile + columns.begin / 2 * Reader::kOperands;
  const Chain chain = all_queries.moved(head * values.head_floats + query * values.row_floats);
  const int band_end = std::min(band + kBand, values.dim);
  i64 slice = band / kSlice;
  for (; C > 1 && (slice + C) * kSlice <= band_end; slice += C) {
    const WholeSlice first = first_slice<F>(rows, values.width).template later<F>(slice);
    add_patch<Reader, R, C>(weights, first, offsets, columns.size(), fetcher, chain.moved(slice * kSlice));
  }
  const auto add_one = [&](i64 index, auto slice_of) HAL_LAMBDA {
    add_patch<Reader, R, 1>(weights, slice_of(rows), offsets, columns.size(), fetcher, chain.moved(index * kSlice));
  };
  for_slices<F>(band_end, values.width, add_one, slice);
}

// Each stretch of so many columns meets every head and query before the next one does. `parked` is working memory,
// shaped like the sums.
template <class Reader>
void add_values(Reader, const Product& values, int stretch, float* parked, Fetcher& fetcher) {
  const EvenGroups<kValuePatchQueries> groups(values.queries);
  for (i64 column = 0; column < values.columns; column += stretch) {
    const Span columns{column, std::min(column + stretch, values.columns)};
    const Chain chain{values.vectors, parked, values.row_floats, column == 0, columns.end == values.columns};
    for (i64 head = 0; head < values.heads; ++head) {
      for (int band = 0; band < values.dim; band += kBand) {
        groups.for_each([&](auto count, i64 query) {
          add_stretch<Reader, count>(values, head, query, columns, band, chain, fetcher);
        });
      }
    }
  }
}

}  // namespace
}  // namespace hal
