// The operations, on checked arguments. None touches Python.
#pragma once

#include "schedule.h"
#include "types.h"

namespace hal {

void attend(const Attention& kernel, const Call& call, const Schedule& schedule);

// Needs `call.lse` as `attend` left it.
void add_scores(const Attention& kernel, const Call& call, const Scores& scores, int threads);

// Fills out [tokens, top_k] with each token's best keys in rising order, and then -1. weights: [tokens, heads].
void select_keys(const Attention& kernel, const Call& call, const float* weights, std::int32_t* out, int threads);

// `slots` is [tokens], or [tokens, heads] for a per-head cache. `value.data` is null for MLA.
void write_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Format dtype, Rows key, Rows value,
                int threads);
void read_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Rows key, Rows value, int threads);

}  // namespace hal
