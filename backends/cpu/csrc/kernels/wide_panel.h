// Up to kPanel rows of one KV head, one to a lane, and their logits against a staged tile.
#pragma once

#include "wide_tile.h"

namespace hal {
namespace {

// It lives in scratch memory, with its queries [operand lane][kPanel] behind it.
template <class Reader>
struct alignas(64) Panel {
  std::int32_t positions[kPanel];
  float slopes[kPanel];
  i64 rows;

  static int depth(const Cache& cache) { return slices_in(cache.key_dim) * Reader::kOperands * kLanes; }
  static i64 floats(const Cache& cache) { return sizeof(Panel) / sizeof(float) + depth(cache) * kPanel; }
  float* queries() { return reinterpret_cast<float*>(this + 1); }
  const float* queries() const { return reinterpret_cast<const float*>(this + 1); }

  // Takes the rows row_at(0) to row_at(count - 1), which ascend. Spare lanes repeat the last.
  template <class RowAt>
  void pack(const Call& call, i64 seq, i64 head, i64 count, const RowAt& row_at) {
    const int width = depth(call.cache);
    alignas(64) float lines[kLanes][kMaxDim];
    rows = count;
    for (i64 lane = 0; lane < count; ++lane) {
      const QueryRow where(call.batch, seq, head, row_at(lane));
      prefetch_row(call.q.at(where.token, where.head), call.cache.key_dim, call.dtype);
    }
    for (int first = 0; first < count; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const QueryRow where(call.batch, seq, head, row_at(std::min<i64>(first + lane, count - 1)));
        positions[first + lane] = std::int32_t(call.batch.position(seq, head, where.query));
        slopes[first + lane] = call.slopes ? call.slopes[where.head] : 0;
        Reader::query(call.dtype, call.q.at(where.token, where.head), call.cache.key_dim, lines[lane]);
      }
      for (int column = 0; column < width; column += kLanes) {
        Vec square[kLanes];
        HAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(lines[i] + column);
        transpose(square);
        HAL_UNROLL
        for (int i = 0; i < kLanes; ++i) store(queries() + (column + i) * kPanel + first, square[i]);
      }
    }
  }

  // The keys of the tile that any row sees, as offsets into it. The first is even.
  std::pair<i64, i64> visible(const Batch& batch, const WideTile<Reader>& tile) const {
    const i64 first = std::max(batch.first_key(positions[0]), tile.begin) - tile.begin;
    const i64 end = std::min(batch.end_key(positions[rows - 1], tile.end), tile.end) - tile.begin;
    return {first < end ? first / 2 * 2 : end, end};
  }

  // Fills logits[key - first][kPanel] for the tile's keys [first, end), and raises `peaks` to the largest.
  template <int N, class Between>
  HAL_INLINE void logits(const Call& call, const WideTile<Reader>& tile, i64 first, i64 end, float* logits,
                         Vec (&peaks)[N], const Between& between) const {
    constexpr int kHeight = 2 * kPatchHeight / N;
    const int slices = slices_in(call.cache.key_dim);
    // The last patch runs over into spare rows, whose results are not used.
    for (i64 key = first; key < end; key += kHeight) {
      multiply_keys<Reader, kHeight, N>(tile.keys + key * Reader::kOperands * kLanes, queries(), slices,
                                        logits + (key - first) * kPanel);
      between();
    }
    const LogitRule rule(call);
    const float factor =
        call.batch.options.scale * Reader::kUnit * layer_scale(call.cache, call.cache.k_scale, tile.head);
    const bool has_scales = tile.has_scales();
    const auto scale = [&](auto plain) HAL_LAMBDA {
      for (i64 key = first; key < end; ++key) {
        HAL_UNROLL
        for (int n = 0; n < N; ++n) {
          float* const at = logits + (key - first) * kPanel + n * kLanes;
          Vec x = load(at) * factor;
          if (has_scales) x *= tile.k_scales[key];
          if constexpr (!plain) {
            const Ints distance = load<Ints>(positions + n * kLanes) - std::int32_t(tile.begin + key);
            x = rule.apply(x, distance, load(slopes + n * kLanes));
          }
          store(at, x);
          peaks[n] = max(x, peaks[n]);
        }
      }
    };
    const bool idle = rule.is_idle(positions[0] - (tile.begin + end - 1), positions[rows - 1] - (tile.begin + first));
    idle ? scale(std::true_type()) : scale(std::false_type());
  }
};

// The wide kernel's share of a thread's scratch memory.
template <class Reader>
struct WideScratch {
  static constexpr i64 kLogitFloats = (kWideTile + 2 * kPatchHeight) * kPanel;
  float *logits, *tile, *panels;
  i64 panel_floats;

  static i64 floats(const Cache& cache, i64 rows) {
    return kLogitFloats + WideTile<Reader>::floats(cache) + cdiv(rows, kPanel) * Panel<Reader>::floats(cache);
  }

  WideScratch(const Cache& cache, float* memory)
      : logits(memory),
        tile(logits + kLogitFloats),
        panels(tile + WideTile<Reader>::floats(cache)),
        panel_floats(Panel<Reader>::floats(cache)) {}

  Panel<Reader>& panel(i64 index) const { return *reinterpret_cast<Panel<Reader>*>(panels + index * panel_floats); }
};

}  // namespace
}  // namespace hal
