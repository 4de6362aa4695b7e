#ifdef __x86_64__
#include "target.h"

#define HAL_LANES 16
HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "kernels/kernels.h"
HAL_END_TARGET

const hal::Isa hal::kAvx512 = {"avx512", float_attention, store_row_for, load_row_for};
#endif
