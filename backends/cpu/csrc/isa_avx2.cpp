#ifdef __x86_64__
#include "target.h"

#define HAL_LANES 8
HAL_BEGIN_TARGET("avx2,fma,f16c")
#include "kernels/kernels.h"
HAL_END_TARGET

const hal::Isa hal::kAvx2 = {"avx2", float_attention, store_row_for, load_row_for};
#endif
