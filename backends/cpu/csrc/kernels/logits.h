// From dot products to logits, and from logits to weights.
#pragma once

#include "simd.h"

namespace hal {
namespace {

// A running maximum starts here and not at -inf, so that a masked logit minus it is never NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// e^x for x up to about 80. The relative error is 1e-7 if Precise, and 4e-6 if not.
template <bool Precise>
HAL_INLINE Vec exp(Vec x) {
  Vec power = x * 1.44269504f;
#if HAL_LANES == 16
  const Vec f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  power = max(splat(-127), power);
  const Ints exponent = __builtin_convertvector(power + 127, Ints);
  const Vec f = power - to_float((Ints)((Words)exponent - 127));  // a NaN's exponent may wrap
#endif
  Vec p;
  if constexpr (Precise) {
    p = fma(fma(splat(0.000216129243f), f, splat(0.0012467844f)), f, splat(0.00967545181f));
    p = fma(fma(fma(p, f, splat(0.0554852805f)), f, splat(0.240229306f)), f, splat(0.693147044f));
  } else {
    p = fma(fma(fma(splat(0.0134266926f), f, splat(0.0522424607f)), f, splat(0.241280211f)), f, splat(0.693044844f));
  }
  p = fma(p, f, splat(1));
#if HAL_LANES == 16
  return _mm512_scalef_ps(p, power);
#else
  return p * (Vec)((Words)exponent << 23);
#endif
}

// Only a float32 output shows the difference.
inline bool needs_precise_exp(const Call& call) { return call.dtype == Format::float32; }

HAL_INLINE Vec tanh(Vec x) {
  // Near 0 the quotient cancels, so the series takes over.
  const Vec x2 = x * x, e = exp<true>(abs(x) * -2);
  Vec series = fma(fma(splat(62.f / 2835), x2, splat(-17.f / 315)), x2, splat(2.f / 15));
  series = fma(fma(series, x2, splat(-1.f / 3)), x2 * x, x);
  const Vec quotient = (Vec)((Words)((1 - e) / (1 + e)) | ((Words)x & 0x80000000));
  return x2 < 0.0625f ? series : quotient;
}

// For each lane's query: its position, the span of keys that `Batch::visible` gives it, and its ALiBi slope.
struct Viewpoint {
  Ints position, begin, end;
  Vec slope;
};

// The one hook between scaled dot products and the softmax: softcap, ALiBi and every rule that hides a key.
struct LogitRule {
  float softcap;
  bool alibi;

  explicit LogitRule(const Call& call) : softcap(call.batch.options.softcap), alibi(call.slopes) {}

  // Whether `apply` changes nothing for a key that is visible and has no bias.
  bool is_idle() const { return !softcap && !alibi; }

  // `bias` is a vector of the mask's, or null. A hidden logit is replaced, since it may be NaN.
  HAL_INLINE Vec apply(Vec logits, Ints keys, const Viewpoint& from, const float* bias) const {
    if (softcap) logits = softcap * tanh(logits / softcap);
    if (alibi) logits = fma(-from.slope, abs(to_float((Ints)((Words)from.position - (Words)keys))), logits);
    if (bias) logits = load(bias) == -kInf ? splat(-kInf) : logits + load(bias);
    logits = keys < from.begin ? splat(-kInf) : logits;
    return keys < from.end ? logits : splat(-kInf);
  }
};

}  // namespace
}  // namespace hal
