// What the kernels use of CUDA, and the functions of ptx.cuh, in plain C++.
#pragma once

#include <math.h>
#include <string.h>

#define HAL_HOST_SHIM
#include "host_fibers.h"
#include "ptx.cuh"

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx host::thread
#define blockIdx host::block
#define __syncthreads() host::wait_at(host::kAtBlockBarrier)
#define __shfl_sync(mask, value, lane) host::exchange(value, __LINE__)[(lane) % 32]
#define __shfl_xor_sync(mask, value, distance) __shfl_sync(mask, value, threadIdx.x ^ (distance))
#define __any_sync(mask, value) (memchr(host::exchange<bool>(value, __LINE__), true, 32) != nullptr)

inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float number) { return __builtin_bit_cast(u32, number); }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline Chunk load_chunk(const char* address) {
  if (reinterpret_cast<size_t>(address) % 16 == 0) return *reinterpret_cast<const Chunk*>(address);
  host::fault = "a 16-byte load is misaligned";
  return {};
}

inline float f16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 pack_f16(float low, float high) {
  const auto round = [](float x) -> u32 { return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x)); };
  return round(low) | round(high) << 16;
}

inline u32 pack_bf16(float low, float high) {
  const auto round = [](float x) -> u32 {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline u32 e4m3_pair_to_f16(unsigned short bytes) {
  const auto decode = [](u32 byte) {
    return (byte & 0x7f) == 0x7f ? NAN : 256 * f16_to_float((byte & 0x80) << 8 | (byte & 0x7f) << 7);
  };
  return pack_f16(decode(bytes & 0xff), decode(bytes >> 8));
}

template <bool kFloat16>
void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Fragments {
    float a[8], b[4];
  } own;
  const auto element = [](u32 pair, int i) {
    return kFloat16 ? f16_to_float(pair >> 16 * i) : __uint_as_float(pair >> 16 * i << 16);
  };
  for (int i = 0; i < 8; ++i) own.a[i] = element(a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) own.b[i] = element(i < 2 ? b0 : b1, i % 2);
  const Fragments* lanes = host::exchange(own, __LINE__);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, column = 2 * t + i % 2;
    for (int k = 0; k < 16; ++k) {
      const int holder = k % 8 / 2;
      c[i] += lanes[4 * g + holder].a[k / 8 * 4 + half * 2 + k % 2] * lanes[4 * column + holder].b[k / 8 * 2 + k % 2];
    }
  }
}
