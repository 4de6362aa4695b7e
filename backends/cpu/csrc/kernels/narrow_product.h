// What the narrow kernel's two products share.
//
// They add up a query's sums in one order, whichever queries are beside it. Shared prefixes rely on that.
#pragma once

#include "dispatch.h"
#include "narrow_fetch.h"
#include "slices.h"

namespace hal {
namespace {

// The most heads of a round, and so of a product.
constexpr int kRoundHeads = 16;

// Some of a tile's keys or values, and the queries that meet them. It has several heads only if they lie together.
struct Product {
  const char* rows;  // a row is at rows + head * head_bytes + offsets[column]
  const i64* offsets;
  i64 head_bytes, heads;
  Span columns;
  int dim, width;
  i64 queries;
  float* weights;  // [head][query][kNarrowTile]: the dot products, and later the weights' operands
  // With keys, the queries' operands [head][part][query][operand]. With values, the sums [head][query][element].
  float* vectors;
  i64 head_floats, stride;  // the first two strides of `vectors`
  i64 work;  // what the fetcher is told for each query, row and element: the bits that it has in the cache

  HAL_INLINE Product part(i64 head, Span some) const {
    Product own = *this;
    own.rows += head * head_bytes, own.weights += head * queries * kNarrowTile, own.vectors += head * head_floats;
    own.heads = 1, own.columns = some;
    return own;
  }
};

// Calls body(head, columns) for `step` columns at a time, in address order.
template <class Body>
HAL_INLINE void for_each_step(const Product& product, i64 step, const Body& body) {
  for (i64 column = product.columns.begin; column < product.columns.end; column += step) {
    const Span columns{column, std::min(column + step, product.columns.end)};
    for (i64 head = 0; head < product.heads; ++head) body(head, columns);
  }
}

// A patch is the sums that the registers hold: a row for each vector of queries or weights, by some vectors of keys or
// values. A multiply-add takes up to 6 cycles and two can start in each, so a patch should have 10 or 12 sums.
template <class Reader>
constexpr int kSumRegisters = sizeof(typename Reader::Sum) / sizeof(Vec);
template <class Reader>
constexpr int kPatchRows = Reader::kSpareRegisters ? 4 : 6 / kSumRegisters<Reader>;

template <class Reader>
constexpr int patch_width(int rows) {
  if (kIsNeon) return rows * kSumRegisters<Reader> <= 3 ? 8 : 4;  // four can start in each cycle
  const auto fits = [&](int n) { return rows * n + std::min(rows, n) + 1 + Reader::kSpareRegisters <= kRegisters; };
  return fits(4) ? 4 : fits(3) && !Reader::kSpareRegisters ? 3 : 2;
}

// sums[r][First + n] += left(r) times right(n). The shorter side stays in registers while the other passes by.
template <class Reader, int First, int N, int R, int Width, class Left, class Right>
HAL_INLINE void add_outer_product(typename Reader::Sum (&sums)[R][Width], const Left& left, const Right& right) {
  constexpr bool kHoldsLeft = R < N;
  constexpr bool kTight = kRegisters == 16 && R * N > 8;
  const auto place = [](auto v, [[maybe_unused]] int number) HAL_LAMBDA {
    if constexpr (kTight) return in_register(v, number);
    return in_register(v);
  };
  std::conditional_t<kHoldsLeft, decltype(left(0)), Vec> held[kHoldsLeft ? R : N];
  HAL_UNROLL
  for (int i = 0; i < (kHoldsLeft ? R : N); ++i) {
    if constexpr (kHoldsLeft) held[i] = place(left(i), i + 1);
    if constexpr (!kHoldsLeft) held[i] = place(right(i), i + 1);
  }
  HAL_UNROLL
  for (int j = 0; j < (kHoldsLeft ? N : R); ++j) {
    if (kTight) forget_loads();
    std::conditional_t<kHoldsLeft, Vec, decltype(left(0))> passing;
    if constexpr (kHoldsLeft) passing = place(right(j), 0);
    if constexpr (!kHoldsLeft) passing = place(left(j), 0);
    HAL_UNROLL
    for (int i = 0; i < (kHoldsLeft ? R : N); ++i) {
      auto& sum = kHoldsLeft ? sums[i][First + j] : sums[j][First + i];
      if constexpr (kHoldsLeft) sum = Reader::multiply_add(held[i], passing, sum);
      if constexpr (!kHoldsLeft) sum = Reader::multiply_add(passing, held[i], sum);
    }
  }
}

// For many queries, rows that are costly to decode are decoded once, into memory.
template <class Reader>
constexpr bool kCanDecodeOnce = Reader::kSpareRegisters && std::is_same_v<typename Reader::Sum, Vec>;

template <class Reader>
HAL_INLINE bool decodes_once(const Product& product) {
  if constexpr (kCanDecodeOnce<Reader>)
    return Reader::kDecodeOnceFrom == 1 || product.queries >= Reader::kDecodeOnceFrom;
  return false;
}

// Decodes some elements of a product's rows, of one head, into `memory`. Returns the same product over that memory.
template <class Reader, bool Values>
__attribute__((noinline)) Product decoded(Product stored, Span elements, float* memory, i64 (&offsets)[kNarrowTile]) {
  constexpr int kOperands = Reader::kOperands;
  const i64 slices = slices_in(int(elements.size())), row_floats = slices * kOperands * kLanes;
  for (i64 column = stored.columns.begin; column < stored.columns.end; column += 2) {
    const char* const even = stored.rows + stored.offsets[column];
    const char* const odd = stored.rows + stored.offsets[column + 1];
    float* to = memory + (column - stored.columns.begin) * row_floats;
    offsets[column] = (to - memory) * sizeof(float), offsets[column + 1] = offsets[column] + row_floats * sizeof(float);
    const auto decode_slice = [&](i64, auto slice_of) HAL_LAMBDA {
      Vec operands[2 * kOperands];
      decode_pair<Reader, Values>(slice_of(even), slice_of(odd), operands);
      HAL_UNROLL
      for (int i = 0; i < kOperands; ++i, to += kLanes)
        store(to, operands[i]), store(to + row_floats, operands[kOperands + i]);
    };
    for_slices<Reader::kFormat>(int(elements.end), stored.width, decode_slice, elements.begin / kSlice);
  }
  stored.rows = reinterpret_cast<const char*>(memory), stored.offsets = offsets;
  stored.dim = stored.width = int(slices * kSlice);
  return stored;
}

}  // namespace
}  // namespace hal
