// The operations, on checked arguments. None touches Python.
#pragma once

#include "schedule.h"
#include "types.h"

namespace hal {

void attend(const Attention& kernel, const Call& call, const Schedule& schedule);

// Needs `call.lse` as `attend` left it.
void add_scores(const Attention& kernel, const Call& call, const Scores& scores, int threads);

// `slots` is [tokens], or [tokens, heads] for a per-head cache. `value.data` is null for MLA.
void write_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Format dtype, Rows key, Rows value,
                int threads);
void read_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Rows key, Rows value, int threads);

}  // namespace hal
