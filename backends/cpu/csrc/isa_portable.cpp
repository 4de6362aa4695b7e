#define HAL_LANES 4
#include "kernels/kernels.h"

const hal::Isa hal::kPortable = {"portable", float_attention, store_row_for, load_row_for};
