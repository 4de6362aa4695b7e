// Writes and reads rows by slot.
#include "operations.h"
#include "threads.h"

namespace hal {
namespace {

constexpr i64 kElementsPerThread = 1 << 16;

int useful_threads(const Cache& cache, i64 slots, int threads) {
  const i64 elements = slots * (cache.per_head ? 1 : cache.heads) * (cache.key_dim + cache.value_dim);
  return int(std::clamp<i64>(elements / kElementsPerThread, 1, threads));
}

// Calls row(token, head) for each head that the slot at `index` stands for.
template <class Row>
void for_heads(const Cache& cache, i64 index, const Row& row) {
  if (cache.per_head) return row(index / cache.heads, index % cache.heads);
  for (i64 head = 0; head < cache.heads; ++head) row(index, head);
}

float* scale_at(const Paged& scales, i64 block, i64 offset, i64 head) {
  return scales.data ? reinterpret_cast<float*>(scales.at(block, offset, head)) : nullptr;
}

}  // namespace

void write_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Format dtype, Rows key, Rows value,
                int threads) {
  const StoreRow store = isa.store_row(cache.format);
  const bool token_scale = cache.scales == Scales::token;
  on_threads(threads, useful_threads(cache, slots.size(), threads), false, [&](int thread, int team) {
    for (i64 index = 0; index < i64(slots.size()); ++index) {
      if (slots[index] < 0) continue;
      // Each slot has one owner, so two writes to it cannot interleave. Runs of 16 slots keep an owner's reads long.
      const std::uint64_t mixed = std::uint32_t((slots[index] >> 4) * 2654435769u);
      if (int(mixed * team >> 32) != thread) continue;
      const i64 block = slots[index] / cache.block_size, offset = slots[index] % cache.block_size;
      for_heads(cache, index, [&](i64 token, i64 head) {
        store(key.at(token, head), dtype, cache.key_dim, cache.key.at(block, offset, head),
              scale_at(cache.k_scale, block, offset, head), token_scale);
        if (!value.data) return;
        store(value.at(token, head), dtype, cache.value_dim, cache.value.at(block, offset, head),
              scale_at(cache.v_scale, block, offset, head), token_scale);
      });
    }
  });
}

void read_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Rows key, Rows value, int threads) {
  const LoadRow load = isa.load_row(cache.format);
  const i64 count = slots.size(), element = is_quantised(cache.format) ? 4 : bits_of(cache.format) / 8;
  on_threads(threads, useful_threads(cache, count, threads), false, [&](int thread, int team) {
    for (i64 index = count * thread / team; index < count * (thread + 1) / team; ++index) {
      const i64 slot = slots[index], block = slot / cache.block_size, offset = slot % cache.block_size;
      const auto copy = [&](const Paged& rows, const Paged& scales, int dim, i64 head, char* to) {
        if (slot < 0) return void(std::memset(to, 0, dim * element));
        load(rows.at(block, offset, head), dim, scale_at(scales, block, offset, head), to);
      };
      for_heads(cache, index, [&](i64 token, i64 head) {
        copy(cache.key, cache.k_scale, cache.key_dim, head, key.at(token, head));
        if (value.data) copy(cache.value, cache.v_scale, cache.value_dim, head, value.at(token, head));
      });
    }
  });
}

}  // namespace hal
