// Vectors of HAL_LANES floats: the compiler's generic operators, and the few that need an instruction by name.
// Kernel headers are compiled once for each instruction set, so all that they define has internal linkage.
#pragma once

#include "../types.h"

#define HAL_INLINE inline __attribute__((always_inline))
#define HAL_LAMBDA __attribute__((always_inline))
#define HAL_UNROLL _Pragma("GCC unroll 16")

namespace hal {
namespace {

constexpr int kLanes = HAL_LANES;
constexpr int kVectorBytes = 4 * kLanes;
#ifdef HAL_NEON
constexpr bool kIsNeon = true;
#else
constexpr bool kIsNeon = false;
#endif
// Vector registers. Without a fused multiply-add, one is taken by each product.
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : kLanes == 8 ? 16 : 15;
#endif

using Vec = float __attribute__((vector_size(kVectorBytes)));
using Ints = std::int32_t __attribute__((vector_size(kVectorBytes)));
using Words = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Longs = long long __attribute__((vector_size(kVectorBytes)));  // as the intrinsics take integers
using Shorts = std::int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = std::uint16_t __attribute__((vector_size(kVectorBytes)));
using HalfVec = std::uint16_t __attribute__((vector_size(kVectorBytes / 2)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
using BytePairs = std::int8_t __attribute__((vector_size(2 * kLanes)));

template <class V = Vec>
HAL_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// With memcpy, g++ takes a vector for an integer, and may move it through the stack when registers are scarce.
// It is a typedef, since clang ignores the alignment of a `using`.
typedef float UnalignedVec __attribute__((vector_size(kVectorBytes), aligned(4)));
HAL_INLINE Vec load_floats(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
HAL_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// Has a vector in a register at this point. Left alone, the compiler loads it again for each use, or reorders a patch's
// multiply-adds until its sums no longer fit.
template <class V>
HAL_INLINE V in_register(V v) {
#if defined(__x86_64__) && defined(__OPTIMIZE__)
  asm volatile("" : "+v"(v));
#elif defined(HAL_NEON)
  if constexpr (!std::is_class_v<V>) asm volatile("" : "+w"(v));
#endif
  return v;
}

// The same, in the register of that number. With only 16, g++ otherwise scatters operands until a sum has none.
HAL_INLINE Vec in_register(Vec v, [[maybe_unused]] int number) {
#if HAL_LANES == 8 && defined(__OPTIMIZE__)
#define HAL_PIN(n)                      \
  if (number == n) {                    \
    register Vec own asm("ymm" #n) = v; \
    asm volatile("" : "+x"(own));       \
    return own;                         \
  }
  HAL_PIN(0);
  HAL_PIN(1);
  HAL_PIN(2);
  HAL_PIN(3);
#undef HAL_PIN
#endif
  return in_register(v);
}

// Hides a number's history. The compiler would turn one index into a pointer for each row, and step them all.
template <class T>
HAL_INLINE T opaque(T number) {
  asm("" : "+r"(number));
  return number;
}

// Makes the compiler load again what it has loaded before, for which there may be no register.
HAL_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

HAL_INLINE Vec splat(float x) { return x - Vec{}; }
// A number as an operand for every lane. NEON multiplies by one lane, and a splat would take a multiply-add's turn.
#ifdef HAL_NEON
HAL_INLINE float for_all_lanes(float x) { return x; }
#else
HAL_INLINE Vec for_all_lanes(float x) { return splat(x); }
#endif
HAL_INLINE Ints splat_int(i64 x) { return Ints{} + std::int32_t(x); }

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, std::size_t... I>
HAL_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(I)...});
#endif
}
template <class Pick>
HAL_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

// Interleaves runs of Run lanes, from the low or the high half of each Span lanes of a and b.
template <int Run, int Span, int High>
struct Zip {
  static constexpr int lane(int i) {
    return i / Span * Span + High * Span / 2 + i % Span / (2 * Run) * Run + i % Run + i / Run % 2 * kLanes;
  }
};
// The even or the odd runs of Run lanes of a and b.
template <int Run, int Odd>
struct Unzip {
  static constexpr int lane(int i) { return (2 * (i / Run) + Odd) * Run + i % Run; }
};
template <int Distance>
struct Swap {
  static constexpr int lane(int i) { return i ^ Distance; }
};

#if HAL_LANES == 16

HAL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
HAL_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
HAL_INLINE Vec from_float16(HalfVec h) { return _mm512_cvtph_ps((__m256i)h); }
HAL_INLINE HalfVec to_float16(Vec v) { return (HalfVec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
HAL_INLINE Words load_bytes(const char* from, int bytes) {
  return (Words)_mm512_maskz_loadu_epi32((1u << bytes / 4) - 1, from);
}
template <int High>
HAL_INLINE HalfVec half_of(Halves h) {
  return (HalfVec)(High ? _mm512_extracti64x4_epi64((__m512i)h, 1) : _mm512_castsi512_si256((__m512i)h));
}

HAL_INLINE bool any_lane(Ints i) { return _mm512_test_epi32_mask((__m512i)i, (__m512i)i); }
HAL_INLINE Vec broadcast_half(const void* from) { return _mm512_maskz_broadcast_f32x8(0xFFFF, load<__m256>(from)); }
HAL_INLINE bool any_above(Vec v, float bound) { return _mm512_cmp_ps_mask(v, splat(bound), _CMP_GT_OQ); }
HAL_INLINE Ints widen(Bytes b) { return (Ints)_mm512_cvtepi8_epi32((__m128i)b); }
HAL_INLINE Halves widen(BytePairs b) { return (Halves)_mm512_cvtepi8_epi16((__m256i)b); }
HAL_INLINE Words widen(HalfVec h) { return (Words)_mm512_cvtepu16_epi32((__m256i)h); }
HAL_INLINE HalfVec low_halves(Words w) { return (HalfVec)_mm512_cvtepi32_epi16((__m512i)w); }
HAL_INLINE Bytes low_bytes(Words w) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)w); }

#elif HAL_LANES == 8

HAL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
HAL_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
HAL_INLINE Vec from_float16(HalfVec h) { return _mm256_cvtph_ps((__m128i)h); }
HAL_INLINE HalfVec to_float16(Vec v) { return (HalfVec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
HAL_INLINE Words load_bytes(const char* from, int bytes) {
  return (Words)_mm256_maskload_epi32(reinterpret_cast<const int*>(from),
                                      (__m256i)(Ints{0, 4, 8, 12, 16, 20, 24, 28} < bytes));
}
template <int High>
HAL_INLINE HalfVec half_of(Halves h) {
  return (HalfVec)(High ? _mm256_extracti128_si256((__m256i)h, 1) : _mm256_castsi256_si128((__m256i)h));
}

HAL_INLINE bool any_lane(Ints i) { return !_mm256_testz_si256((__m256i)i, (__m256i)i); }
HAL_INLINE bool any_above(Vec v, float bound) { return _mm256_movemask_ps((Vec)(v > bound)); }
HAL_INLINE Ints widen(Bytes b) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)b)); }
HAL_INLINE Halves widen(BytePairs b) { return (Halves)_mm256_cvtepi8_epi16((__m128i)b); }
HAL_INLINE Words widen(HalfVec h) { return (Words)_mm256_cvtepu16_epi32((__m128i)h); }
HAL_INLINE HalfVec low_halves(Words w) {
  const __m256i low = (__m256i)(w & 0xFFFF);
  return (HalfVec)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
HAL_INLINE Bytes low_bytes(Words w) {
  const __m128i halves = (__m128i)low_halves(w & 0xFF);
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
}

#elif defined(HAL_NEON)

HAL_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
// As on x86, it gives b if either is NaN. Neither FMAX nor FMAXNM does.
HAL_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
HAL_INLINE Vec from_float16(HalfVec h) { return vcvt_f32_f16((float16x4_t)h); }
HAL_INLINE HalfVec to_float16(Vec v) { return (HalfVec)vcvt_f16_f32(v); }
HAL_INLINE Words load_bytes(const char* from, int bytes) {
  const auto word = [&](int at) HAL_LAMBDA { return at < bytes ? load<std::uint32_t>(from + at) : 0; };
  return Words{word(0), word(4), word(8), word(12)};
}
template <int High>
HAL_INLINE HalfVec half_of(Halves h) {
  return High ? vget_high_u16(h) : vget_low_u16(h);
}

HAL_INLINE bool any_lane(Ints i) { return vmaxvq_u32((Words)i); }
HAL_INLINE bool any_above(Vec v, float bound) { return any_lane(v > bound); }
HAL_INLINE Halves widen(BytePairs b) { return (Halves)vmovl_s8(b); }
HAL_INLINE Ints widen(Bytes b) { return vmovl_s16(vget_low_s16(vmovl_s8((BytePairs)vdup_n_s32((std::int32_t)b)))); }
HAL_INLINE Words widen(HalfVec h) { return vmovl_u16(h); }
HAL_INLINE Vec add_pairs(Vec a, Vec b) { return vpaddq_f32(a, b); }
HAL_INLINE HalfVec low_halves(Words w) { return vmovn_u32(w); }
HAL_INLINE Bytes low_bytes(Words w) { return __builtin_convertvector(w, Bytes); }

#else

HAL_INLINE Vec fma(Vec a, Vec b, Vec c) {
#ifdef __FP_FAST_FMAF
  return Vec{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]), __builtin_fmaf(a[2], b[2], c[2]),
             __builtin_fmaf(a[3], b[3], c[3])};
#else
  return a * b + c;
#endif
}
HAL_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
HAL_INLINE Vec from_float16(HalfVec h) {
  const Words bits = __builtin_convertvector(h, Words), shifted = (bits & 0x7FFF) << 13;
  const Words tiny = (Words)((Vec)(shifted + (113 << 23)) - 0x1p-14f), normal = shifted + (112 << 23);
  const Words magnitude = shifted < (1 << 23) ? tiny : shifted >= (31 << 23) ? shifted | 0x7F800000 : normal;
  return (Vec)(magnitude | (bits & 0x8000) << 16);
}
HAL_INLINE HalfVec to_float16(Vec v) {
  const Words bits = (Words)v & 0x7FFFFFFF;
  const Words tiny = (Words)((Vec)bits + 0.5f) - 0x3F000000;
  const Words normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words huge = bits > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words magnitude = bits < (113 << 23) ? tiny : bits >= (143 << 23) ? huge : normal;
  return __builtin_convertvector(magnitude | ((Words)v >> 16 & 0x8000), HalfVec);
}
HAL_INLINE Words load_bytes(const char* from, int bytes) {
  Words words{};
  std::memcpy(&words, from, bytes);
  return words;
}
template <int High>
HAL_INLINE HalfVec half_of(Halves h) {
  return HalfVec{h[4 * High], h[4 * High + 1], h[4 * High + 2], h[4 * High + 3]};
}

HAL_INLINE bool any_lane(Ints i) { return i[0] | i[1] | i[2] | i[3]; }
HAL_INLINE bool any_above(Vec v, float bound) { return any_lane(v > bound); }
HAL_INLINE Ints widen(Bytes b) { return __builtin_convertvector(b, Ints); }
HAL_INLINE Halves widen(BytePairs b) { return (Halves) __builtin_convertvector(b, Shorts); }
HAL_INLINE Words widen(HalfVec h) { return __builtin_convertvector(h, Words); }
HAL_INLINE HalfVec low_halves(Words w) { return __builtin_convertvector(w, HalfVec); }
HAL_INLINE Bytes low_bytes(Words w) { return __builtin_convertvector(w, Bytes); }

#endif

// Adding this rounds a small number to the nearest integer, which the sum's low bits then hold.
constexpr float kRounder = 0x1.8p23f;

HAL_INLINE Vec to_float(Ints i) { return __builtin_convertvector(i, Vec); }
HAL_INLINE Vec abs(Vec v) { return (Vec)((Words)v & 0x7FFFFFFF); }

HAL_INLINE HalfVec to_bfloat16(Vec v) {
  const Words bits = (Words)v, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return low_halves(v == v ? rounded : Words{} + 0x7FC0);
}

template <int Distance = kLanes / 2>
HAL_INLINE float max_of_lanes(Vec v) {
  v = max(v, shuffle<Swap<Distance>>(v, v));
  if constexpr (Distance > 1) return max_of_lanes<Distance / 2>(v);
  return v[0];
}

template <int Distance = kLanes / 2>
HAL_INLINE float sum_of_lanes(Vec v) {
  v += shuffle<Swap<Distance>>(v, v);
  if constexpr (Distance > 1) return sum_of_lanes<Distance / 2>(v);
  return v[0];
}

template <int Run, int Span, class V>
HAL_INLINE V zip_add(V a, V b) {
  return (V)shuffle<Zip<Run, Span, 0>>((Vec)a, (Vec)b) + (V)shuffle<Zip<Run, Span, 1>>((Vec)a, (Vec)b);
}

// Adds up each vector's runs of four lanes. Lanes 4 * i to 4 * i + 3 of the result are those of quads[i].
HAL_INLINE Vec sum_quads(const Vec* quads) {
#if HAL_LANES == 16
  return zip_add<8, 16>(zip_add<4, 16>(quads[0], quads[1]), zip_add<4, 16>(quads[2], quads[3]));
#elif HAL_LANES == 8
  return zip_add<4, 8>(quads[0], quads[1]);
#else
  return quads[0];
#endif
}

// Adds each two neighbouring runs of four lanes, in a and then in b.
HAL_INLINE Vec add_neighbouring_runs(Vec a, Vec b) { return shuffle<Unzip<4, 0>>(a, b) + shuffle<Unzip<4, 1>>(a, b); }

HAL_INLINE void transpose(Vec (&m)[kLanes]) {
  HAL_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    HAL_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<Zip<1, kLanes, 0>>(m[i], m[i + kLanes / 2]);
      next[2 * i + 1] = shuffle<Zip<1, kLanes, 1>>(m[i], m[i + kLanes / 2]);
    }
    HAL_UNROLL
    for (int i = 0; i < kLanes; ++i) m[i] = next[i];
  }
}

}  // namespace
}  // namespace hal
