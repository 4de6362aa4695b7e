// What the narrow kernel's two products take.
//
// They add up a query's sums in one order, whichever queries are beside it. Shared prefixes rely on that.
#pragma once

#include "dispatch.h"
#include "narrow_route.h"
#include "slices.h"

namespace hal {
namespace {

// A sweep, and the queries that meet its rows.
struct Product : Sweep {
  i64 queries;
  float* weights;  // [head][query][kNarrowTile]: the dot products, and later the weights' operands
  // With keys, the queries' operands [head][half slice][query][operands]. With values, the sums [head][query][column].
  float* vectors;
  i64 head_floats, row_floats;  // the first two strides of `vectors`

  // The most that either product reports to the fetcher. One query and half a slice of one row count as 1.
  i64 work() const { return heads * queries * 2 * slices_in(dim) * columns; }
};

}  // namespace
}  // namespace hal
