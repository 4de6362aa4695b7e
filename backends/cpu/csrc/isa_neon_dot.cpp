// The narrow kernel multiplies bf16 queries by integer keys with SDOT. All else is the plain NEON path's.
#ifdef __aarch64__
#include "target.h"

#define HAL_LANES 4
#define HAL_NEON
#define HAL_NEON_DOT
HAL_BEGIN_TARGET(HAL_ARM_DOT)
#include "kernels/attention.h"
#include "kernels/read_float.h"
HAL_END_TARGET

namespace hal {
namespace {

const Attention* dot_attention(const Cache& cache, Format dtype) {
  const bool served = is_integer(cache.key.format) && dtype == Format::bfloat16;
  return served ? &kAttention<FloatMath> : kNeon.attention(cache, dtype);
}

}  // namespace

const Isa kNeonDot = with_rows_of<kNeon>("neon_dot", dot_attention);

}  // namespace hal
#endif
