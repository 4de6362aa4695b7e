// bf16 queries use the bf16 dot product. All else is the plain AVX-512 path's.
#ifdef __x86_64__
#include "target.h"

#define HAL_LANES 16
HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")
#include "kernels/attention.h"
#include "kernels/read_bf16.h"
HAL_END_TARGET

namespace hal {
namespace {

const Attention* bf16_attention(Format cache, Format dtype) {
  if (dtype != Format::bfloat16) return kAvx512.attention(cache, dtype);
  return with_format<Format::bfloat16>(cache, [](auto format) { return &kAttention<Bf16Reader<format>>; });
}
StoreRow store_row(Format cache) { return kAvx512.store_row(cache); }
LoadRow load_row(Format cache) { return kAvx512.load_row(cache); }

}  // namespace

const Isa kAvx512Bf16 = {"avx512_bf16", bf16_attention, store_row, load_row};

}  // namespace hal
#endif
