// What the bindings, the scheduler and the kernels of every instruction set share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "formats.h"

namespace hal {

using i64 = std::int64_t;

// Fixed scales are one for a layer, or one for each of its KV heads.
enum class Scales { none, fixed, token };

constexpr int kMaxDim = 576;
constexpr float kInf = std::numeric_limits<float>::infinity();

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

// A cache or scale tensor. Strides are in bytes; a fixed scale has at most one, between heads.
struct Paged {
  char* data = nullptr;
  i64 block = 0, offset = 0, head = 0;

  char* at(i64 b, i64 o, i64 h) const { return data + b * block + o * offset + h * head; }
  char* at(const BlockCursor& key, i64 h) const { return at(*key.id, key.offset, h); }
  i64 offset_of(const BlockCursor& key) const { return *key.id * block + key.offset * offset; }
};

class Rotation;

// A cache's keys, or its values. Only a format that takes scales has any.
struct Side {
  Format format;
  Scales scale_kind;
  int dim, width;  // its columns, and those of a stored row, which for MLA's values has more
  Paged rows, scales;
  const Rotation* rotation;  // null unless rows are stored rotated
  i64 row_bytes = row_bytes_of(format, width);

  bool has_token_scales() const { return scale_kind == Scales::token; }
  bool is_rotated_integers() const { return rotation && is_integer(format); }
  float fixed_scale(i64 head) const {
    return scale_kind == Scales::fixed ? *reinterpret_cast<const float*>(scales.data + head * scales.head) : 1;
  }
};

// For MLA, the values are the leading columns of the keys' rows.
struct Cache {
  bool per_head;
  i64 num_blocks, block_size, heads;
  Side key, value;

  bool has_own_values() const { return value.rows.data != key.rows.data; }
  // Whether rows are stored bit for bit as they are given.
  bool is_verbatim() const { return !is_quantised(key.format) && key.format == value.format && !key.rotation; }
};

// A tensor [tokens, heads, dim] whose last axis is dense. Strides are in bytes.
struct Rows {
  char* data = nullptr;
  i64 token = 0, head = 0;

  char* at(i64 t, i64 h) const { return data + t * token + h * head; }
};

// The numbers from `begin` up to `end`. It is empty if they are equal or crossed.
struct Span {
  i64 begin = 0, end = 0;

  bool empty() const { return begin >= end; }
  i64 size() const { return std::max<i64>(end - begin, 0); }
  bool holds(i64 number) const { return begin <= number && number < end; }
  bool holds(Span other) const { return begin <= other.begin && other.end <= end; }
  Span moved(i64 by) const { return {begin + by, end + by}; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // The least span that holds both.
  Span joined(Span other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

// A rule that is 0 is switched off.
struct Options {
  i64 kv_heads, group;
  float scale, softcap;
  bool causal;
  i64 window, chunk, top_k;
  bool mask = false;
};

// One step. Each sequence has `lists` block lists: one, or one for each KV head. Tokens count through the whole batch.
struct Batch {
  Options options;
  i64 seqs, lists, block_size;
  std::vector<std::int32_t> block_ids, kv_lens;
  std::vector<i64> table_starts, q_starts;
  std::vector<std::int32_t> key_ranges;  // [tokens, 2], or empty

  i64 list(i64 seq, i64 head) const { return seq * lists + (lists > 1 ? head : 0); }
  BlockList table(i64 seq, i64 head) const { return {block_ids.data(), table_starts[list(seq, head)]}; }
  i64 kv_len(i64 seq, i64 head) const { return kv_lens[list(seq, head)]; }
  Span tokens(i64 seq) const { return {q_starts[seq], q_starts[seq + 1]}; }

  // Where a token stands among its sequence's keys; negative if there are more tokens than keys.
  i64 position(i64 seq, i64 head, i64 token) const { return kv_len(seq, head) - (q_starts[seq + 1] - token); }

  // The keys that the rules of position let a token see: causal, window, chunk and key range. Empty is {0, 0}.
  Span visible(i64 seq, i64 head, i64 token) const {
    const i64 at = position(seq, head, token);
    Span keys{0, options.causal ? at + 1 : kv_len(seq, head)};
    if (options.window) keys.begin = std::max(keys.begin, at - options.window + 1);
    if (options.chunk) keys.begin = std::max(keys.begin, at - at % options.chunk);
    if (!key_ranges.empty()) keys = keys.within({key_ranges[2 * token], key_ranges[2 * token + 1]});
    return keys.empty() ? Span{} : keys;
  }
};

// One head of one token. The queries of a KV head are numbered through the batch, a token's group at a time.
struct Query {
  i64 token, head;

  Query(const Options& options, i64 kv_head, i64 number)
      : token(number / options.group), head(kv_head * options.group + number % options.group) {}

  i64 lse_index(const Options& options) const { return token * options.kv_heads * options.group + head; }
};

// [tokens, heads, width]. Its last column is its sequence's last key. `lines.data` is null if there is no mask.
struct Mask {
  Rows lines;
  i64 width = 0;
  bool is_bool = false;  // else float32
};

struct Call {
  const Batch& batch;
  Cache cache;
  Format dtype;  // of q and out
  Rows q, out;
  float* lse = nullptr;
  const float* sinks = nullptr;
  const float* slopes = nullptr;
  Mask mask = {};
  const std::int32_t* indices = nullptr;  // [tokens, top_k], or [tokens, kv_heads, top_k]
  bool indices_by_head = false;
  float* lse_errors = nullptr;  // what rounding took from each LSE, which after a huge mask may be log(keys)
};

struct Scores {
  float* data;
  i64 seq, head, key;  // strides in elements
  const std::uint8_t* chosen;
};

// Some of a unit's queries, and the candidates that they go through together in the blocks of one sequence.
struct Leg {
  i64 seq;
  Span queries;  // counted from the unit's first
  Span candidates;
  Span seen_by_all;  // the keys that no rule of position hides from any of these queries
};

// The queries of several sequences that share their leading blocks.
struct Party {
  struct Seat {
    i64 seq, number;
  };
  std::vector<Seat> seats;  // one for each query
  std::vector<Leg> legs;    // each query meets its keys in their order
};

// Attention for some queries of some KV heads, of one sequence or of a party.
//
// It goes through candidates: the positions of keys, or with top_k the columns of its one token's indices.
// They are cut into splits, whose results are folded together from left to right.
struct Unit {
  i64 seq, first_head, heads, first_query, queries;
  Span candidates;
  Span seen_by_all;  // the keys that no rule of position hides from any of its queries
  i64 split_base, split_len, splits;
  bool narrow;
  bool sifted;         // it has one token, and reads a candidate only if that token sees it
  bool huge_values;    // it is sifted, and scales its weights down so that its sums of values stay finite
  const Party* party;  // if not null, it takes the place of `seq`, `first_query` and `seen_by_all`

  Span split(i64 index) const { return Span{0, split_len}.moved(split_base + index * split_len).within(candidates); }
  Party::Seat seat(i64 query) const { return party ? party->seats[query] : Party::Seat{seq, first_query + query}; }
  i64 legs() const { return party ? i64(party->legs.size()) : 1; }
  Leg leg(i64 index) const { return party ? party->legs[index] : Leg{seq, {0, queries}, candidates, seen_by_all}; }
};

// Queries in a unit, over all its heads.
constexpr int kUnitQueries = 256;
// Splits start at multiples of this, and so do both kernels' tiles within them.
constexpr int kSplitAlign = 128;
// Keys in a tile of the narrow kernel.
constexpr int kNarrowTile = 64;
// The most queries for a KV head that it takes.
constexpr int kNarrowQueries = 64;

// What `select` compares, for some tokens and keys of a sequence: a higher score has a higher rank.
struct Ranks {
  i64 seq;
  Span tokens, keys;
  std::uint32_t* data = nullptr;

  // It leaves room for whole vectors, and keeps the tokens' lines in different cache sets.
  i64 stride() const { return round_up(keys.size(), kSplitAlign) + 16; }
  std::uint32_t* at(i64 token, i64 key) const { return data + (token - tokens.begin) * stride() + (key - keys.begin); }
};
// Below that of any score. It marks a key that the mask hides.
constexpr std::uint32_t kHiddenRank = 0;

// A unit's running softmax, `state_floats` long. It is opaque outside the kernels.
using State = float*;

// Attention in one kind of arithmetic, on one instruction set.
struct Attention {
  int panel_queries;
  i64 (*state_floats)(const Cache&, i64 queries);
  i64 (*scratch_floats)(const Cache&, i64 queries);
  void (*prepare)(const Call&, const Unit&, float* scratch);
  void (*attend)(const Call&, const Unit&, i64 split, State, float* scratch);
  void (*fold)(const Cache&, i64 queries, State into, State next);
  void (*finish)(const Call&, const Unit&, State, float* scratch);
  void (*score)(const Call&, const Scores&, i64 seq, i64 head, Span keys, float* scratch);
  i64 (*rank_floats)(const Cache&, i64 queries);
  // `keys` start a multiple of kSplitAlign into those of the ranks. weights: [tokens, heads].
  void (*rank)(const Call&, const float* weights, const Ranks&, Span keys, float* scratch);
  int narrow_queries = kNarrowQueries;  // more than these for a KV head go to the wide kernel
};

// One row into or out of a cache that is not verbatim. `scale` is null if the side has none. Rows come out as float32.
using StoreRow = void (*)(const Side&, const char* from, Format dtype, char* to, float* scale);
using LoadRow = void (*)(const Side&, const char* from, const float* scale, char* to);

struct Isa {
  const char* name;
  const Attention* (*attention)(const Cache&, Format dtype);
  StoreRow (*store_row)(Format stored);
  LoadRow (*load_row)(Format stored);
};

extern const Isa kPortable, kAvx2, kAvx512, kAvx512Bf16, kNeon, kNeonDot, kNeonBf16, kAmx;

// Those that this processor runs, fastest first. It asks Linux for AMX's tiles, unless another path is `wanted`: then
// `amx` is listed on the processor's word.
std::vector<const Isa*> supported_isas(std::string_view wanted = {});

}  // namespace hal
