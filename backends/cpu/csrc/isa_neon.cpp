#ifdef __aarch64__
#include "target.h"

#define HAL_LANES 4
#define HAL_NEON
#include "kernels/kernels.h"

const hal::Isa hal::kNeon = {"neon", float_attention, store_row_for, load_row_for};
#endif
