// bf16 queries use the bf16 dot product. All else is the plain AVX-512 path's.
#ifdef __x86_64__
#include "target.h"

#define HAL_LANES 16
#define HAL_VNNI
HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,avx512bf16")
#include "kernels/attention.h"
#include "kernels/read_bf16.h"
HAL_END_TARGET

namespace hal {
namespace {

const Attention* bf16_attention(const Cache& cache, Format dtype) {
  // A rotated query needs more bits than bf16 has, and only integer keys have a product that gives them.
  const bool exact = !cache.key.rotation || cache.key.is_rotated_integers();
  const bool served =
      exact && dtype == Format::bfloat16 && Bf16Math::reads(cache.key.format) && Bf16Math::reads(cache.value.format);
  return served ? &kAttention<Bf16Math> : kAvx512.attention(cache, dtype);
}

}  // namespace

const Isa kAvx512Bf16 = with_rows_of<kAvx512>("avx512_bf16", bf16_attention);

}  // namespace hal
#endif
