// bf16 queries use BFDOT, and BFMMLA in the wide kernel. All else is the next path's.
#ifdef __aarch64__
#include "target.h"

#define HAL_LANES 4
#define HAL_NEON
#define HAL_NEON_DOT
HAL_BEGIN_TARGET(HAL_ARM_BF16)
#include "kernels/attention.h"
#include "kernels/wide_bfmmla.h"
HAL_END_TARGET

namespace hal {
namespace {

// `select` transposes staged keys, so it needs them as rows.
constexpr Attention kBf16 = [] {
  Attention attention = kAttention<BfmmlaMath>;
  attention.rank = rank<BfdotMath>;
  return attention;
}();

const Attention* bf16_attention(const Cache& cache, Format dtype) {
  // A rotated query needs more bits than bf16 has.
  const bool served = !cache.key.rotation && dtype == Format::bfloat16 && BfdotMath::reads(cache.key.format) &&
                      BfdotMath::reads(cache.value.format);
  return served ? &kBf16 : kNeonDot.attention(cache, dtype);
}

}  // namespace

const Isa kNeonBf16 = with_rows_of<kNeon>("neon_bf16", bf16_attention);

}  // namespace hal
#endif
