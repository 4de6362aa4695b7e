// An instruction set's kernels for every format, computing in float32.
#pragma once

#include "attention.h"
#include "read_float.h"
#include "rows.h"

namespace hal {
namespace {

const Attention* float_attention(const Cache&, Format) { return &kAttention<FloatMath>; }

StoreRow store_row_for(Format stored) {
  return with_format(stored, [](auto format) { return &store_row<format>; });
}

LoadRow load_row_for(Format stored) {
  return with_format(stored, [](auto format) { return &load_row<format>; });
}

}  // namespace
}  // namespace hal
