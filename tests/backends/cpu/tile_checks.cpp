// Checks the model of AMX, and the tile products on it, with no more than AVX2. Its argument names the check.
#include <random>
#include <string>

#include "target.h"

#define HAL_LANES 16  // the products use only the compiler's generic vectors
#include "kernels/tile_products.h"

using namespace hal;
using namespace hal::tiles;

struct PairsOfBf16 {
  static constexpr int kOperands = 1;
};
using Products = TileProducts<PairsOfBf16>;

std::vector<float> whole_numbers(int pairs) {
  static std::mt19937 random;
  const auto bits = [] {
    const float number = int(random() % 9) - 4;
    return load<std::uint32_t>(&number);
  };
  std::vector<float> result(pairs);
  for (float& pair : result) {
    const std::uint32_t both = bits() | bits() >> 16;
    pair = load<float>(&both);
  }
  return result;
}

float dot(float a, float b) {
  const auto half = [](float pair, int shift) {
    const std::uint32_t bits = load<std::uint32_t>(&pair) << shift & 0xFFFF0000;
    return load<float>(&bits);
  };
  return half(a, 0) * half(b, 0) + half(a, 16) * half(b, 16);
}

// Each buffer ends with the last whole tile.
template <int N>
void check_products() {
  constexpr int kSlices = 3, kStaged = kStagedSlice<PairsOfBf16>, kPairs = 21, kRows = N * kTileRows;
  constexpr int kDepth = kSlices * kLanes, kColumns = kSlices * kSlice;
  const ConfiguredTiles configured;
  const auto keys = whole_numbers(2 * kStaged + 2 * kTileFloats), queries = whole_numbers(kDepth * kPanel);
  std::vector<float> dots(32 * kPanel);
  Products::dot_keys<N>(Side{Format::bfloat16}, keys.data(), queries.data(), kSlices, dots.data());
  for (int key = 0; key < 32; ++key) {
    for (int query = 0; query < kRows; ++query) {
      float right = 0;
      for (int i = 0; i < kDepth; ++i) {
        right += dot(keys[i / kLanes * kStaged + key * kLanes + i % kLanes], queries[i * kPanel + query]);
      }
      require(dots[key * kPanel + query] == right, "a wrong dot product");
    }
  }

  const auto values = whole_numbers(2 * kStaged + 4 * kTileFloats), weights = whole_numbers(kPairs * kPanel);
  std::vector<float> sums(kRows * kColumns, 8), keep(kRows, 1);
  keep[2] = keep[kRows - 1] = 0.25;
  Products::add_values<N>(weights.data(), values.data(), kPairs, kSlices, kRows, keep.data(), sums.data(), kColumns,
                          [] {});
  for (int query = 0; query < kRows; ++query) {
    for (int column = 0; column < kColumns; ++column) {
      float right = 8 * keep[query];
      for (int pair = 0; pair < kPairs; ++pair) {
        right +=
            dot(weights[pair * kPanel + query], values[column / kSlice * kStaged + pair * kSlice + column % kSlice]);
      }
      require(sums[query * kColumns + column] == right, "a wrong sum of values");
    }
  }
}

// The product of a row of two pairs with a column of two pairs, added to `sum`.
float product(std::vector<std::uint16_t> left, std::vector<std::uint16_t> right, float sum) {
  TileConfig config;
  config.rows[0] = config.rows[1] = 1, config.rows[2] = 2;
  config.row_bytes[0] = config.row_bytes[2] = 4, config.row_bytes[1] = 8;
  ldtilecfg(config);
  tileloadd<0>(&sum, 4), tileloadd<1>(left.data(), 8), tileloadd<2>(right.data(), 4);
  tdpbf16ps<0, 1, 2>();
  tilestored<0>(&sum, 4);
  tilerelease();
  return sum;
}

void check_arithmetic() {
  constexpr std::uint16_t kOne = 0x3F80, kHuge = 0x4E80, kMinus = 0x8000, kLeastNormal = 0x0080, kHalf = 0x3F00;
  require(product({kHuge, kOne, kHuge | kMinus, kOne}, {kOne, kOne, kOne, kOne}, 1) == 3, "a wrong order of sums");
  require(product({kLeastNormal / 2, 0, 0, 0}, {kHuge, 0, 0, 0}, 0) == 0, "a tiny factor counted");
  require(product({kLeastNormal, 0, 0, 0}, {kHalf, 0, 0, 0}, 0) == 0, "a tiny product was kept");

  TileConfig config;
  config.start_row = 15;
  ldtilecfg(config);
  std::vector<float> ones(kTileFloats, 1), stored = ones;
  tileloadd<0>(ones.data(), 64), tilestored<0>(stored.data(), 64);
  require(std::accumulate(stored.begin(), stored.end(), 0.f) == kLanes, "the start row was not heeded, once");
  tilerelease();
}

int main(int, char** arguments) {
  const std::string check = arguments[1];
  if (check != "permission") arch_prctl(0x1023, 18);
  if (check == "products") return check_products<1>(), check_products<2>(), 0;
  if (check == "arithmetic") return check_arithmetic(), 0;
  TileConfig config;
  if (check == "palette") config.palette = 2;
  if (check == "reserved") config.reserved[5] = 1;
  if (check == "rows") config.rows[1] = 17;
  if (check == "shape") config.row_bytes[1] = 32;
  if (check == "unused") config.rows[2] = config.row_bytes[2] = 0;
  if (check != "configuration") ldtilecfg(config);
  const std::vector<char> rows(kTileRows * 64 - (check == "overrun"));
  tileloadd<1>(rows.data(), 64);
  check == "twice" ? tdpbf16ps<0, 1, 1>() : tdpbf16ps<0, 1, 2>();
  if (check != "release") tilerelease();
}
