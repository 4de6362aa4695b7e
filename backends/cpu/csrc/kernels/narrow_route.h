// The order in which the narrow kernel goes through a tile, which follows from the cache's layout. It changes no bit.
#pragma once

#include "narrow_product.h"

namespace hal {
namespace {

struct Route {
  bool values_apart;    // else they come with their keys, packed or as MLA's
  i64 row_bytes;        // of a key, and of a packed value with it
  bool heads_together;  // a token's rows follow each other, so one product takes all the heads of a round
  i64 round_heads;
  i64 value_step;       // the columns whose values are read at a time
  i64 lead;             // the bytes of each stream by which fetching runs ahead
  i64 softmax_columns;  // a head's softmax fetches as much as the products of so many columns do

  // `multiply_adds` is what the queries of a head spend on a slice of a value.
  Route(const Cache& cache, i64 heads, i64 multiply_adds) {
    const bool packed = is_packed(cache);
    values_apart = cache.has_own_values() && !packed;
    row_bytes = cache.key.row_bytes + (packed ? cache.value.row_bytes : 0);
    heads_together = heads > 1 && heads_lie_together(cache.key.rows, row_bytes);
    const i64 most_heads = packed && !heads_together ? 1 : std::clamp<i64>(kRoundBytes / row_bytes, 1, kRoundHeads);
    round_heads = cdiv(heads, cdiv(heads, most_heads));

    const i64 column_bytes = (heads_together ? round_heads : 1) * row_bytes;
    // Short steps keep to address order. But each parks the sums, which only pays where memory is the limit.
    const bool waits_for_memory = multiply_adds * kLineBytes <= kLineMultiplyAdds * slice_bytes(cache.value.format);
    const i64 bytes = waits_for_memory ? kLeastLead : 4 * kLeastLead;
    value_step = kNarrowTile;
    while (cache.has_own_values() && value_step > kStreams && value_step * column_bytes > bytes * 4 / 3)
      value_step /= 2;
    // Packed keys range over a whole tile's memory in half its time. MLA's segments do so at once.
    const i64 ahead = packed ? kNarrowTile / 2 * column_bytes + kLeastLead : value_step * column_bytes;
    lead = std::max(ahead, kLeastLead) / kStreams;
    // The lead grows by what the softmax fetches, so in a long round it fetches nothing.
    softmax_columns = round_heads <= 4 ? 6 : 0;
  }

 private:
  // A round takes up to so many bytes of each token's keys.
  static constexpr i64 kRoundBytes = 2048;
  // What a core can do while a line arrives.
  static constexpr i64 kLineMultiplyAdds = 8;
  // About what memory delivers while one request waits.
  static constexpr i64 kLeastLead = 8 << 10;

  static bool is_packed(const Cache& cache) {
    const Paged &key = cache.key.rows, &value = cache.value.rows;
    return value.data == key.data + cache.key.row_bytes &&
           std::tie(key.block, key.offset, key.head) == std::tie(value.block, value.offset, value.head);
  }
};

}  // namespace
}  // namespace hal
