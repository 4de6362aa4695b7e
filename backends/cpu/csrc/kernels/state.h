// The running softmax of a unit's rows: how it starts, joins another and becomes the output.
#pragma once

#include "dispatch.h"
#include "logits.h"
#include "slices.h"

namespace hal {
namespace {

// For each row: the largest logit so far, the total of the weights relative to it, and the weighted sum of values.
struct Softmax {
  float *peaks, *totals, *sums;
  i64 stride;  // of sums

  static i64 padded(i64 rows) { return round_up(rows, 32); }
  static i64 floats(const Cache& cache, i64 rows) {
    return 2 * padded(rows) + round_up(rows * slices_in(cache.value_dim) * kSlice, 16);
  }

  Softmax(const Cache& cache, i64 rows, State state)
      : peaks(state),
        totals(peaks + padded(rows)),
        sums(totals + padded(rows)),
        stride(slices_in(cache.value_dim) * kSlice) {}

  void clear(i64 rows) const {
    std::fill(peaks, totals, kLowest);
    std::memset(totals, 0, (padded(rows) + rows * stride) * sizeof(float));
  }
};

// Where a row of one KV head lies in q, out and lse.
struct QueryRow {
  i64 query, token, head;

  QueryRow(const Batch& batch, i64 seq, i64 kv_head, i64 row)
      : query(row / batch.options.group),
        token(batch.q_starts[seq] + query),
        head(kv_head * batch.options.group + row % batch.options.group) {}

  i64 lse_index(const Batch& batch) const { return token * batch.options.kv_heads * batch.options.group + head; }
};

inline float layer_scale(const Cache& cache, const Paged& scales, i64 kv_head) {
  return cache.scales == Scales::layer ? load<float>(scales.data + kv_head * scales.head) : 1;
}

inline void fold(const Cache& cache, i64 rows, State into_state, State next_state) {
  const Softmax into(cache, rows, into_state), next(cache, rows, next_state);
  for (i64 first = 0; first < rows; first += kLanes) {
    const Vec old_peak = load(into.peaks + first), next_peak = load(next.peaks + first),
              peak = max(old_peak, next_peak);
    const Vec keep = exp<true>(old_peak - peak), take = exp<true>(next_peak - peak);
    store(into.peaks + first, peak);
    store(into.totals + first, fma(keep, load(into.totals + first), take * load(next.totals + first)));
    for (i64 row = first; row < std::min(rows, first + kLanes); ++row) {
      const Vec a = splat(keep[row - first]), b = splat(take[row - first]);
      for (i64 i = row * into.stride; i < (row + 1) * into.stride; i += kLanes) {
        store(into.sums + i, fma(a, load(into.sums + i), b * load(next.sums + i)));
      }
    }
  }
}

template <class Reader>
void finish(const Call& call, const Unit& unit, State state) {
  const Softmax softmax(call.cache, unit.rows * unit.heads, state);
  const int dim = call.cache.value_dim;
  for (i64 head = 0, index = 0; head < unit.heads; ++head) {
    const float value_unit = Reader::kUnit * layer_scale(call.cache, call.cache.v_scale, unit.first_head + head);
    for (i64 row = 0; row < unit.rows; ++row, ++index) {
      const QueryRow where(call.batch, unit.seq, unit.first_head + head, unit.first_row + row);
      float peak = softmax.peaks[index], total = softmax.totals[index], keep = 1;
      if (call.sinks) {
        const float sink = call.sinks[where.head], raised = std::max(peak, sink);
        keep = std::exp(peak - raised);
        total = total * keep + std::exp(sink - raised), peak = raised;
      }
      if (call.lse) call.lse[where.lse_index(call.batch)] = total == 0 ? -kInf : peak + std::log(total);
      const bool sees_nothing = softmax.totals[index] == 0;
      const float factor = keep * value_unit / total;
      const float* sums = softmax.sums + index * softmax.stride;
      char* out = call.out.at(where.token, where.head);
      for (int column = 0; column < dim; column += kSlice) {
        Vec v[2] = {load(sums + column) * factor, load(sums + column + kLanes) * factor};
        if (sees_nothing) v[0] = v[1] = Vec{};
        Reader::restore(v);
        encode_floats(call.dtype, out, column, dim, v[0]), encode_floats(call.dtype, out, column + kLanes, dim, v[1]);
      }
    }
  }
}

}  // namespace
}  // namespace hal
