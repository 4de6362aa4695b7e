// A software model of AMX, from Intel's manual (volume 2, and the exception classes AMX-E1 to E6), and of Linux's
// grant. It stands in for backends/cpu/csrc/tiles.h, and needs AVX2. Where a processor would fault, it says why and
// aborts.
//
// The variable HAL_TILE_MODEL may name what the machine lacks: amx-tile, amx-bf16, xcr0 or permission.
#pragma once

#include <immintrin.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace hal::tiles {

constexpr int kTiles = 8, kMostRows = 16, kMostBytes = 64;  // palette 1

// Tests read these through ctypes.
struct Counts {
  std::atomic<long> requests, grants, configured_threads, products;
};
extern "C" {
__attribute__((visibility("default"), used)) inline Counts hal_tile_counts;
}

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "tile model: %s\n", otherwise);
  std::abort();
}

inline bool lacks(const char* what) {
  const char* const lacking = std::getenv("HAL_TILE_MODEL");
  return lacking && !std::strcmp(lacking, what);
}

inline unsigned cpuid_7_edx() { return !lacks("amx-bf16") << 22 | !lacks("amx-tile") << 24; }
inline unsigned xcr0() { return lacks("xcr0") ? 0xE7 : 0x600E7; }

inline long arch_prctl(long request, long feature) {
  ++hal_tile_counts.requests;
  if (request != 0x1023 || feature != 18 || lacks("permission")) return -1;
  ++hal_tile_counts.grants;
  return 0;
}

struct Tile {
  int rows, bytes;
  alignas(64) unsigned char data[kMostRows][kMostBytes];
};

struct Registers {
  bool configured;
  int start_row;
  Tile tiles[kTiles];
};
inline thread_local Registers registers;

// A processor allows it, but the tiles would be in another library's way, and in every switch of context.
inline void require_released(bool released) { require(released, "tiles were left configured"); }
inline const int kChecksAtExit = std::atexit([] { require_released(!hal_tile_counts.configured_threads); });

inline void tilerelease() {
  hal_tile_counts.configured_threads -= registers.configured;
  std::memset(&registers, 0, sizeof registers);
}

template <class Config>
void ldtilecfg(const Config& config) {
  unsigned char bytes[64];
  std::memcpy(bytes, &config, sizeof bytes);
  require(bytes[0] <= 1, "no such palette");
  if (bytes[0] == 0) return tilerelease();
  require_released(!registers.configured);
  for (int byte = 2; byte < 16; ++byte) require(!bytes[byte], "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int row_bytes = bytes[16 + 2 * tile] | bytes[17 + 2 * tile] << 8, rows = bytes[48 + tile];
    require(tile < kTiles ? rows <= kMostRows && row_bytes <= kMostBytes : !rows, "a shape is outside the palette");
    require(!rows == !row_bytes, "a shape has only rows or only columns");
    if (tile < kTiles) registers.tiles[tile] = {rows, row_bytes, {}};
  }
  registers.configured = true, registers.start_row = bytes[1];
  ++hal_tile_counts.configured_threads;
}

inline Tile& usable(int number) {
  require(hal_tile_counts.grants, "the process has no permission");
  require(registers.configured, "tiles are not configured");
  require(number < kTiles && registers.tiles[number].rows, "a tile has no shape");
  return registers.tiles[number];
}

// Calls move(row, offset, bytes) for each row from the start row on.
template <class Move>
void move_rows(Tile& tile, std::int64_t stride, const Move& move) {
  require(tile.bytes % 4 == 0, "a row is not of whole words");
  require(registers.start_row < tile.rows, "the start row is outside the tile");
  for (int row = registers.start_row; row < tile.rows; ++row) move(tile.data[row], row * stride, tile.bytes);
  registers.start_row = 0;
}

template <int Number>
void tilezero() {
  std::memset(usable(Number).data, 0, sizeof Tile::data);
  registers.start_row = 0;
}

template <int Number>
void tileloadd(const void* from, std::int64_t stride) {
  Tile& tile = usable(Number);
  for (int row = registers.start_row; row < kMostRows; ++row) std::memset(tile.data[row], 0, kMostBytes);
  move_rows(tile, stride, [&](void* row, std::int64_t at, int bytes) {
    std::memcpy(row, static_cast<const char*>(from) + at, bytes);
  });
}

template <int Number>
void tileloaddt1(const void* from, std::int64_t stride) {
  tileloadd<Number>(from, stride);
}

template <int Number>
void tilestored(void* to, std::int64_t stride) {
  move_rows(usable(Number), stride,
            [&](const void* row, std::int64_t at, int bytes) { std::memcpy(static_cast<char*>(to) + at, row, bytes); });
}

// The first and the second numbers of the pairs have a chain of fused multiply-adds each. Their sum joins the old one.
__attribute__((noinline, target("avx2,fma"), no_sanitize("address", "undefined"))) inline void add_products(
    Tile& sums, const Tile& left, const Tile& right) {
  using Words = std::uint32_t __attribute__((vector_size(32), may_alias));
  using Word = std::uint32_t __attribute__((may_alias));
  for (int m = 0; m < sums.rows; ++m) {
    for (int byte = 0; byte < kMostBytes; byte += sizeof(Words)) {
      __m256 even{}, odd{};
      for (int k = 0; k < right.rows; ++k) {
        const Words a = Words{} + reinterpret_cast<const Word*>(left.data[m])[k];
        const Words b = *reinterpret_cast<const Words*>(right.data[k] + byte);
        even = _mm256_fmadd_ps((__m256)(a << 16), (__m256)(b << 16), even);
        odd = _mm256_fmadd_ps((__m256)(a & 0xFFFF0000), (__m256)(b & 0xFFFF0000), odd);
      }
      *reinterpret_cast<__m256*>(sums.data[m] + byte) += even + odd;
    }
    if (sums.bytes < kMostBytes) std::memset(sums.data[m] + sums.bytes, 0, kMostBytes - sums.bytes);
  }
}

template <int Sums, int Left, int Right>
void tdpbf16ps() {
  require(Sums != Left && Sums != Right && Left != Right, "a product names a tile twice");
  Tile &sums = usable(Sums), &left = usable(Left), &right = usable(Right);
  require(sums.bytes % 4 == 0 && sums.rows == left.rows && sums.bytes == right.bytes && left.bytes == 4 * right.rows,
          "the shapes of a product do not match");
  // Whatever the thread's mode, it rounds to even, and takes and gives tiny numbers as zeros.
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  add_products(sums, left, right);
  _mm_setcsr(mode);
  for (int row = sums.rows; row < kMostRows; ++row) std::memset(sums.data[row], 0, kMostBytes);
  registers.start_row = 0;
  hal_tile_counts.products.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace hal::tiles
