// What both kernels share with the host (_launches.py and layouts.py).
#pragma once

#include "ptx.cuh"

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;
constexpr u32 kAllLanes = 0xffffffffu;

enum Format { kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kInt8, kInt4 };
enum Flag { kBadSlot, kBadBlock, kBadReplay };

// Strides are in bytes: by (block, slot, head) for a cache or its scales, by (token, head) for anything else.
struct Tensor {
  char* data;
  i64 stride[3];

  __device__ __forceinline__ char* at(i64 first, i64 second, i64 third = 0) const {
    return data + first * stride[0] + second * stride[1] + third * stride[2];
  }
};
