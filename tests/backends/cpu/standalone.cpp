// Checks the kernels without Python, so that a cross-compiled build can run under an emulator.
#include <cstdio>
#include <random>

#include "operations.h"
#include "rotation.h"

using namespace hal;

constexpr int kKeys = 300, kBlock = 4, kGroup = 3, kTopK = 20;

// The largest error of causal attention and of `select` with float32 queries, against double precision on the rows as
// read back.
double largest_error(const Isa& isa, Format format, int dim, int queries) {
  const int value_dim = has_segments(format) ? 512 : dim;
  const Rotation turn(dim, 0), *rotation = format == Format::int8 ? &turn : nullptr;
  std::mt19937 random(queries);
  const auto normal = [&](int count) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = std::normal_distribution<float>()(random);
    return numbers;
  };
  const auto bytes = [](auto& vector) { return reinterpret_cast<char*>(vector.data()); };
  auto given = normal(kKeys * dim), rows = given, q = normal(queries * kGroup * dim), out = q;
  const i64 row_bytes = row_bytes_of(format, dim);
  std::vector<char> memory(kKeys * row_bytes);
  std::vector<float> scales(kKeys);
  const Paged paged{bytes(memory), kBlock * row_bytes, row_bytes, 0};
  const Paged scaled = takes_scales(format) ? Paged{bytes(scales), kBlock * 4, 4, 0} : Paged{};
  const Scales kind = takes_scales(format) ? Scales::token : Scales::none;
  const Side key{format, kind, dim, dim, paged, scaled, rotation},
      value{format, kind, value_dim, dim, paged, scaled, rotation};
  const Cache cache{false, kKeys / kBlock, kBlock, 1, key, value};

  Batch batch{{1, kGroup, 0.125f, 0, true, 0, 0, 0}, 1, 1, kBlock, {}, {kKeys}, {0}, {0, queries}, {}};
  std::vector<i64> slots;
  for (int block = kKeys / kBlock; block--;) batch.block_ids.push_back(block);
  for (int key = 0; key < kKeys; ++key) slots.push_back(batch.block_ids[key / kBlock] * kBlock + key % kBlock);
  write_rows(isa, cache, slots, Format::float32, {bytes(given), dim * 4, 0}, {}, 2);
  read_rows(isa, cache, slots, {bytes(rows), dim * 4, 0}, {}, 2);
  const Attention& kernel = *isa.attention(cache, Format::float32);
  const Rows q_rows{bytes(q), kGroup * dim * 4, dim * 4}, out_rows{bytes(out), q_rows.token, q_rows.head};
  attend(kernel, {batch, cache, Format::float32, q_rows, out_rows}, Schedule(batch, 2 * dim, 2, kernel, false));
  const auto weights = normal(queries * kGroup);
  std::vector<std::int32_t> chosen(queries * kTopK);
  batch.options.top_k = kTopK;
  select_keys(kernel, {batch, cache, Format::float32, q_rows, {}}, weights.data(), chosen.data(), 2);
  std::vector<std::vector<double>> scores(queries, std::vector<double>(kKeys));

  double largest = 0;
  const auto note = [&](double error) { largest = std::isnan(error) ? kInf : std::max(largest, error); };
  for (int i = 0; i < kKeys * dim; ++i) note(std::abs(rows[i] - given[i]) > (is_fp4(format) ? 1 : 0.6));
  for (int row = 0; row < queries * kGroup; ++row) {
    double total = 0, sums[kMaxDim] = {};
    for (int key = 0; key <= kKeys - queries + row / kGroup; ++key) {
      double dot = 0;
      for (int i = 0; i < dim; ++i) dot += double(q[row * dim + i]) * rows[key * dim + i];
      scores[row / kGroup][key] += weights[row] * std::max(dot, 0.) * 0.125;
      total += std::exp(dot * 0.125);
      for (int i = 0; i < dim; ++i) sums[i] += std::exp(dot * 0.125) * rows[key * dim + i];
    }
    for (int i = 0; i < value_dim; ++i) note(std::abs(out[row * dim + i] - sums[i] / total));
  }
  for (int token = 0; token < queries; ++token) {
    std::vector<double> best(scores[token].begin(), scores[token].end() - (queries - 1 - token)), got;
    for (int i = 0; i < kTopK; ++i) got.push_back(scores[token].at(chosen[token * kTopK + i]));
    std::sort(best.rbegin(), best.rend()), std::sort(got.rbegin(), got.rend());
    for (int i = 0; i < kTopK; ++i) note(std::abs(got[i] - best[i]));
  }
  return largest;
}

int main() {
  const std::pair<Format, int> caches[] = {
      {Format::float32, 72}, {Format::float8_e4m3fn, 72}, {Format::float8_e5m2, 72}, {Format::int8, 72},
      {Format::int4, 72},    {Format::nvfp4, 80},         {Format::mxfp4, 96},       {Format::fp8_ds_mla, 576}};
  for (const Isa* isa : supported_isas()) {
    for (const auto& [format, dim] : caches) {
      for (int queries : {1, 50}) std::printf("%s %g\n", isa->name, largest_error(*isa, format, dim, queries));
    }
  }
}
