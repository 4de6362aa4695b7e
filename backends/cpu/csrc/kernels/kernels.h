// An instruction set's kernels for every format, computing in float32.
#pragma once

#include "attention.h"
#include "read_float.h"
#include "rows.h"

namespace hal {
namespace {

const Attention* float_attention(Format cache, Format) {
  return with_format(cache, [](auto format) { return &kAttention<FloatReader<format>>; });
}

StoreRow store_row_for(Format cache) {
  return with_format(cache, [](auto format) { return &store_row<format>; });
}

LoadRow load_row_for(Format cache) {
  return with_format(cache, [](auto format) { return &load_row<format>; });
}

}  // namespace
}  // namespace hal
