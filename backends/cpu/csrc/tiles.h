// AMX's instructions, and the means to learn whether they may run. Tests put a software model in their place.
//
// The intrinsics of g++ 11 and 12 do not say which memory they read, so it would drop the stores that fill a tile.
#pragma once

#ifdef HAL_TILE_MODEL
#include HAL_TILE_MODEL
#else
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#define HAL_INSTRUCTION inline __attribute__((always_inline)) void

namespace hal::tiles {

inline unsigned cpuid_7_edx() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ? edx : 0;
}

inline unsigned xcr0() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

inline long arch_prctl([[maybe_unused]] long request, [[maybe_unused]] long feature) {
#ifdef __linux__
  return syscall(SYS_arch_prctl, request, feature);
#else
  return -1;
#endif
}

template <class Config>
HAL_INSTRUCTION ldtilecfg(const Config& config) {
  asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
}
HAL_INSTRUCTION tilerelease() { asm volatile("tilerelease" : : : "memory"); }

template <int Tile>
HAL_INSTRUCTION tilezero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}
// Strides are in bytes.
template <int Tile>
HAL_INSTRUCTION tileloadd(const void* from, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}
// The same, for rows that need not stay in the first-level cache.
template <int Tile>
HAL_INSTRUCTION tileloaddt1(const void* from, std::int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
HAL_INSTRUCTION tilestored(void* to, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}
// Sums[m][n] += Left[m][k] times Right[k][n], where each factor is a pair of bf16 numbers.
template <int Sums, int Left, int Right>
HAL_INSTRUCTION tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace hal::tiles
#endif
