// What the bindings, the scheduler and the kernels of every instruction set share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

namespace hal {

using i64 = std::int64_t;

enum class Format { float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, int8, int4 };
enum class Scales { none, layer, token };

constexpr int kMaxDim = 576;
constexpr float kInf = std::numeric_limits<float>::infinity();

constexpr int bits_of(Format f) {
  return f == Format::float32 ? 32 : f <= Format::bfloat16 ? 16 : f == Format::int4 ? 4 : 8;
}
constexpr bool is_quantised(Format f) { return f > Format::bfloat16; }
constexpr int mantissa_bits_of(Format float8) { return float8 == Format::float8_e5m2 ? 2 : 3; }
constexpr int exponent_bias_of(Format float8) {
  return float8 == Format::float8_e5m2 ? 15 : float8 == Format::float8_e4m3fn ? 7 : 8;
}
constexpr i64 cdiv(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return cdiv(a, b) * b; }

// Column c of the list is ids[start + c]. The start is negative where leading blocks were left out.
struct BlockList {
  const std::int32_t* ids;
  i64 start;
};

// Walks a block list one key at a time. It reads an id only when asked for its block.
struct BlockCursor {
  const std::int32_t* id;
  i64 block_size, offset;

  BlockCursor(BlockList table, i64 block_size, i64 key)
      : id(table.ids + (table.start + key / block_size)), block_size(block_size), offset(key % block_size) {}

  void advance() {
    if (++offset == block_size) offset = 0, ++id;
  }
};

// A cache or scale tensor. Strides are in bytes; a "layer" scale has at most one, between heads.
struct Paged {
  char* data = nullptr;
  i64 block = 0, offset = 0, head = 0;

  char* at(i64 b, i64 o, i64 h) const { return data + b * block + o * offset + h * head; }
  char* at(const BlockCursor& key, i64 h) const { return at(*key.id, key.offset, h); }
  i64 offset_of(const BlockCursor& key) const { return *key.id * block + key.offset * offset; }
};

// For MLA, `value` and `v_scale` repeat `key` and `k_scale`.
struct Cache {
  Format format;
  Scales scales;
  bool per_head;
  i64 num_blocks, block_size, heads;
  int key_dim, value_dim;
  Paged key, value, k_scale, v_scale;
};

// A tensor [tokens, heads, dim] whose last axis is dense. Strides are in bytes.
struct Rows {
  char* data = nullptr;
  i64 token = 0, head = 0;

  char* at(i64 t, i64 h) const { return data + t * token + h * head; }
};

struct Options {
  i64 kv_heads, group;
  float scale;
  bool causal;
  i64 window;     // 0 is none
  float softcap;  // 0 is none
};

// One step. Each sequence has `lists` block lists: one, or one for each KV head.
struct Batch {
  Options options;
  i64 seqs, lists, block_size;
  std::vector<std::int32_t> block_ids, kv_lens;
  std::vector<i64> table_starts, q_starts;

  i64 list(i64 seq, i64 head) const { return seq * lists + (lists > 1 ? head : 0); }
  BlockList table(i64 seq, i64 head) const { return {block_ids.data(), table_starts[list(seq, head)]}; }
  i64 kv_len(i64 seq, i64 head) const { return kv_lens[list(seq, head)]; }
  i64 q_len(i64 seq) const { return q_starts[seq + 1] - q_starts[seq]; }

  // Where a sequence's query stands among its keys; negative if there are more queries than keys.
  i64 position(i64 seq, i64 head, i64 query) const { return kv_len(seq, head) - q_len(seq) + query; }
  i64 first_key(i64 position) const { return options.window ? std::max<i64>(position - options.window + 1, 0) : 0; }
  i64 end_key(i64 position, i64 length) const { return options.causal ? std::max<i64>(position + 1, 0) : length; }
};

struct Call {
  const Batch& batch;
  Cache cache;
  Format dtype;  // of q and out
  Rows q, out;
  float* lse;
  const float* sinks;
  const float* slopes;
};

struct Scores {
  float* data;
  i64 seq, head, key;  // strides in elements
  const std::uint8_t* chosen;
};

// Attention for some KV heads of one sequence. Row r is query r / group, in head r % group of the group.
// Its keys are cut into splits, whose results are folded together from left to right.
struct Unit {
  i64 seq, first_head, heads, first_row, rows;
  i64 key_begin, key_end, split_base, split_len, splits;
  bool narrow;

  i64 split_begin(i64 split) const { return std::max(key_begin, split_base + split * split_len); }
  i64 split_end(i64 split) const { return std::min(key_end, split_base + (split + 1) * split_len); }
};

// Rows in a unit, over all its heads.
constexpr int kUnitRows = 256;
// Splits start at multiples of this, and so do both kernels' tiles within them.
constexpr int kSplitAlign = 128;

// A unit's running softmax, `state_floats` long. It is opaque outside the kernels.
using State = float*;

// Attention for one cache format, query dtype and instruction set.
struct Attention {
  int panel_rows;
  i64 (*state_floats)(const Cache&, i64 rows);
  i64 (*scratch_floats)(const Cache&, i64 rows);
  void (*prepare)(const Call&, const Unit&, float* scratch);
  void (*attend)(const Call&, const Unit&, i64 split, State, float* scratch);
  void (*fold)(const Cache&, i64 rows, State into, State next);
  void (*finish)(const Call&, const Unit&, State);
  void (*score)(const Call&, const Scores&, i64 seq, i64 head, i64 key_begin, i64 key_end, float* scratch);
};

// One row into or out of the cache. `scale` is null if the format is not quantised.
using StoreRow = void (*)(const char* from, Format dtype, int dim, char* to, float* scale, bool token_scale);
using LoadRow = void (*)(const char* from, int dim, const float* scale, char* to);

struct Isa {
  const char* name;
  const Attention* (*attention)(Format cache, Format dtype);
  StoreRow (*store_row)(Format cache);
  LoadRow (*load_row)(Format cache);
};

extern const Isa kPortable, kAvx2, kAvx512, kAvx512Bf16;

// Those that this processor runs, fastest first.
std::vector<const Isa*> supported_isas();

}  // namespace hal
