// Checks the kernels without Python, so that a cross-compiled build can run under an emulator.
#include <cstdio>
#include <random>

#include "operations.h"
#include "rotation.h"

using namespace hal;

constexpr int kDim = 72, kKeys = 300, kBlock = 4, kGroup = 3;

// The largest error of causal attention with float32 queries, against double precision on the rows as read back.
double largest_error(const Isa& isa, Format format, const Rotation* rotation, int queries) {
  std::mt19937 random(queries);
  const auto normal = [&](int count) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = std::normal_distribution<float>()(random);
    return numbers;
  };
  const auto bytes = [](auto& vector) { return reinterpret_cast<char*>(vector.data()); };
  auto given = normal(kKeys * kDim), rows = given, q = normal(queries * kGroup * kDim), out = q;
  std::vector<float> memory(kKeys * kDim), scales(kKeys);
  const i64 row_bytes = kDim * bits_of(format) / 8;
  const Paged paged{bytes(memory), kBlock * row_bytes, row_bytes, 0};
  const Paged scaled = is_quantised(format) ? Paged{bytes(scales), kBlock * 4, 4, 0} : Paged{};
  const Scales kind = is_quantised(format) ? Scales::token : Scales::none;
  const Side side{format, kind, kDim, paged, scaled, rotation};
  const Cache cache{false, kKeys / kBlock, kBlock, 1, side, side};

  Batch batch{{1, kGroup, 0.125f, 0, true, 0, 0, 0}, 1, 1, kBlock, {}, {kKeys}, {0}, {0, queries}, {}};
  std::vector<i64> slots;
  for (int block = kKeys / kBlock; block--;) batch.block_ids.push_back(block);
  for (int key = 0; key < kKeys; ++key) slots.push_back(batch.block_ids[key / kBlock] * kBlock + key % kBlock);
  write_rows(isa, cache, slots, Format::float32, {bytes(given), kDim * 4, 0}, {}, 2);
  read_rows(isa, cache, slots, {bytes(rows), kDim * 4, 0}, {}, 2);
  const Attention& kernel = *isa.attention(cache, Format::float32);
  const Rows q_rows{bytes(q), kGroup * kDim * 4, kDim * 4}, out_rows{bytes(out), q_rows.token, q_rows.head};
  attend(kernel, {batch, cache, Format::float32, q_rows, out_rows}, Schedule(batch, 2 * kDim, 2, kernel.panel_queries));

  double largest = 0;
  const auto note = [&](double error) { largest = std::isnan(error) ? kInf : std::max(largest, error); };
  for (int i = 0; i < kKeys * kDim; ++i) note(std::abs(rows[i] - given[i]) > 0.6);
  for (int row = 0; row < queries * kGroup; ++row) {
    double total = 0, sums[kDim] = {};
    for (int key = 0; key <= kKeys - queries + row / kGroup; ++key) {
      double dot = 0;
      for (int i = 0; i < kDim; ++i) dot += double(q[row * kDim + i]) * rows[key * kDim + i];
      total += std::exp(dot * 0.125);
      for (int i = 0; i < kDim; ++i) sums[i] += std::exp(dot * 0.125) * rows[key * kDim + i];
    }
    for (int i = 0; i < kDim; ++i) note(std::abs(out[row * kDim + i] - sums[i] / total));
  }
  return largest;
}

int main() {
  const Rotation rotation(kDim, 0);
  for (const Isa* isa : supported_isas()) {
    for (Format format : {Format::float32, Format::float8_e4m3fn, Format::float8_e5m2, Format::int8, Format::int4}) {
      for (int queries : {1, 50}) {
        std::printf("%s %g\n", isa->name,
                    largest_error(*isa, format, format == Format::int8 ? &rotation : nullptr, queries));
      }
    }
  }
}
