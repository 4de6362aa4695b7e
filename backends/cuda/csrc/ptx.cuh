// All of the inline PTX. host_shim.h has a stand-in for each function.
#pragma once

typedef unsigned int u32;
typedef long long i64;

struct alignas(16) Chunk {
  u32 word[4];
};

#ifndef HAL_HOST_SHIM

// For memory that no thread of the kernel writes.
__device__ __forceinline__ Chunk load_chunk(const char* address) {
  Chunk c;
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "l"(address));
  return c;
}

__device__ __forceinline__ u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float f16_to_float(unsigned short bits) {
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
  return number;
}

// Needs sm_89 or newer.
__device__ __forceinline__ u32 e4m3_pair_to_f16(unsigned short bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// c[16 x 8] += a[16 x 16] b[16 x 8], across a warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a: columns 2t, 2t + 1 of rows g and g + 8, then columns 2t + 8, 2t + 9 of the same;
//   b: rows 2t, 2t + 1 of column g, then rows 2t + 8, 2t + 9;
//   c: columns 2t, 2t + 1 of row g, then of row g + 8.
template <bool kFloat16>
__device__ __forceinline__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define HAL_MMA(type)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kFloat16) {
    HAL_MMA("f16");
  } else {
    HAL_MMA("bf16");
  }
#undef HAL_MMA
}

#endif
