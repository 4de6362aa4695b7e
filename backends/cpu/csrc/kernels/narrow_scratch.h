// The narrow kernel's share of a thread's scratch memory.
#pragma once

#include "narrow_integers.h"

namespace hal {
namespace {

template <class Math>
struct NarrowScratch {
  static constexpr i64 kPartFloats = Math::kQueryFloats;

  float* weights;                // [head][query][kNarrowTile], for one round
  float* totals;                 // [head][query][kLanes]: the lanes are added up once, when a split ends
  float* parked;                 // sums of values, between two steps of a tile
  LogitScale* scales;            // [head][query]
  float* operands;               // the queries', [head][part][query][kPartFloats]
  i64 part_floats, head_floats;  // the strides of `operands`
  float* spare;                  // shaped like `weights`, for a product that takes several steps
  IntegerQueries integers;

  static i64 value_floats(const Cache& cache) { return slices_in(cache.value.dim) * kSlice; }
  static i64 parts(const Cache& cache) { return Math::kParts * slices_in(cache.key.dim); }
  // An odd number of vectors, so that a query's parts fall in different cache sets.
  static i64 floats_of_part(i64 queries) { return (cdiv(queries * kPartFloats, kLanes) | 1) * kLanes; }
  // No head takes more than two vectors a query for a part. A product may read a vector past the last one.
  static i64 floats(const Cache& cache, i64 queries) {
    return queries * (2 * kNarrowTile + 2 * kLanes + value_floats(cache) + parts(cache) * 2 * kLanes) + kLanes +
           IntegerQueries::floats(cache, queries);
  }

  NarrowScratch(const Call& call, const Unit& unit, float* memory)
      : weights(memory),
        totals(weights + unit.heads * unit.queries * kNarrowTile),
        parked(totals + unit.heads * unit.queries * kLanes),
        scales(reinterpret_cast<LogitScale*>(parked + unit.heads * unit.queries * value_floats(call.cache))),
        operands(reinterpret_cast<float*>(scales + round_up(unit.heads * unit.queries, kLanes / 2))),
        part_floats(floats_of_part(unit.queries)),
        head_floats(parts(call.cache) * part_floats),
        spare(operands + unit.heads * head_floats),
        integers(call, unit, spare + unit.heads * unit.queries * kNarrowTile) {}

  float* operands_of(i64 head, i64 query) const { return operands + head * head_floats + query * kPartFloats; }

  void pack_queries(const Call& call, const Unit& unit) const {
    alignas(64) float row[kMaxDim];
    const i64 count = parts(call.cache);
    for (i64 head = 0; head < unit.heads; ++head) {
      const QueryReader<Math> reader(call, unit.first_head + head);
      for (i64 query = 0; query < unit.queries; ++query) {
        const Query where(call.batch.options, unit.first_head + head, unit.seat(query).number);
        LogitScale& scale = scales[head * unit.queries + query];
        if (IntegerQueries::serve(call)) {
          scale = reader.read(where, row);
          integers.pack(head, query, row, scale);
          Math::query(call.cache.key, row);
        } else {
          scale = reader.read_operands(where, row);
        }
        float* const own = operands_of(head, query);
        for (i64 part = 0; part < count; ++part) {
          std::memcpy(own + part * part_floats, row + part * kPartFloats, kPartFloats * sizeof(float));
        }
      }
    }
  }
};

}  // namespace
}  // namespace hal
