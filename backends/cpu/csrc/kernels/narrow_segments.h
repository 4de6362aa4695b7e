// The narrow kernel's products with rows that have segments, which are MLA's and so of one head. Each
// segment is a product of its own. Its scale goes onto the dot products or the weights, so no stored number is rounded
// again.
#pragma once

#include "narrow_keys.h"
#include "narrow_values.h"

namespace hal {
namespace {

template <class Math>
class SegmentProducts {
 public:
  // `spare` is working memory, shaped like a product's weights.
  SegmentProducts(float* spare, Fetcher& fetcher) : spare(spare), fetcher(fetcher) {}

  __attribute__((noinline)) void dot(const Product& keys) const {
    Product rotary = part_of(keys, kRotarySegment, kRotarySegment.column / kPart * keys.stride);
    rotary.weights = keys.weights;
    dot_keys<typename Math::template Reader<kRotarySegment.format>>(rotary, fetcher);
    for (const Segment& segment : kLatentSegments) {
      dot_keys<Latent>(part_of(keys, segment, segment.column / kPart * keys.stride), fetcher);
      Vec scales[kVectors];
      gather(keys, segment, scales);
      for (i64 at = 0; at < keys.queries * kNarrowTile;) {
        HAL_UNROLL
        for (int i = 0; i < kVectors; ++i, at += kLanes) {
          store(keys.weights + at, fma(load(spare + at) * unit, scales[i], load(keys.weights + at)));
        }
      }
    }
  }

  __attribute__((noinline)) void add(const Product& values, const Chain& chain) const {
    for (const Segment& segment : kLatentSegments) {
      Vec scales[kVectors];
      gather(values, segment, scales);
      for (int i = 0; i < kVectors; i += 2) {
        Vec factors[2] = {scales[i] * unit, scales[i + 1] * unit};
        if (Math::kOperands == 1) unzip(factors);
        for (i64 query = 0; query < values.queries; ++query) {
          const i64 at = query * kNarrowTile + i / 2 * Math::kOperands * kLanes;
          Math::scale_weights(values.weights + at, kLanes, factors, spare + at);
        }
      }
      add_values<Latent>(part_of(values, segment, segment.column), chain, fetcher);
    }
  }

 private:
  static constexpr int kVectors = kNarrowTile / kLanes, kPart = kSlice / Math::kParts;
  using Latent = typename Math::template Reader<kLatentFormat>;

  float* const spare;
  Fetcher& fetcher;
  const float unit = Math::unit(kLatentFormat);

  Product part_of(Product whole, const Segment& segment, i64 floats_before) const {
    whole.rows += segment.byte, whole.vectors += floats_before, whole.weights = spare;
    whole.dim = whole.width = segment.dim;
    return whole;
  }

  static HAL_INLINE void gather(const Product& whole, const Segment& segment, Vec (&scales)[kVectors]) {
    gather_floats(whole.rows + segment.scale_byte, whole.offsets, whole.columns.end, reinterpret_cast<float*>(scales));
  }
};

}  // namespace
}  // namespace hal
