// The wide kernel, key scores and `select` multiply bf16 queries in AMX's tiles. All else is the avx512_bf16 path's.
#ifdef __x86_64__
#include "target.h"
#include "tiles.h"

#define HAL_LANES 16
HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,avx512bf16")
#include "kernels/read_bf16.h"
#include "kernels/scores.h"
#include "kernels/select.h"
#include "kernels/tile_products.h"
#include "kernels/wide.h"

namespace hal {
namespace {

// Tiles have no product of 16-bit integers, so the keys of a rotated cache are bf16 too.
struct AmxMath : Bf16Math {
  template <class Body>
  static void with_key_reader(const Side& key, const Body& body) {
    with_reader<Bf16Math>(key.format, body);
  }

  // Two bf16 numbers add up to a 16-bit integer exactly.
  static void query(const Side& key, float* row) {
    if (!key.is_rotated_integers()) return Bf16Math::query(key, row);
    const auto leading = [](Vec v) HAL_LAMBDA { return (Vec)((Words)v & 0xFFFF0000); };
    for (int column = 0; column < key.dim; column += kSlice) {
      const Vec a = load(row + column), b = load(row + column + kLanes);
      store(row + column, (Vec)round_to_bf16(leading(a), leading(b)));
      store(row + column + kLanes, (Vec)round_to_bf16(a - leading(a), b - leading(b)));
    }
  }
};

template <>
struct WideProducts<AmxMath> : TileProducts<AmxMath> {};

const Attention& without_tiles(const Cache& cache) { return *kAvx512Bf16.attention(cache, Format::bfloat16); }

// The wide kernel takes over as soon as the queries fill a tile.
constexpr int kMostNarrow = kTileRows - 1;

i64 state_floats(const Cache& cache, i64 queries) { return Softmax::floats(cache, round_up(queries, kTileRows)); }

i64 scratch_floats(const Cache& cache, i64 queries) {
  return std::max(without_tiles(cache).scratch_floats(cache, queries), WideScratch<AmxMath>::floats(cache, queries));
}

i64 rank_floats(const Cache& cache, i64 queries) {
  return Indexer<AmxMath>::floats(cache, round_up(queries, kTileRows));
}

void prepare(const Call& call, const Unit& unit, float* scratch) {
  if (unit.narrow) return without_tiles(call.cache).prepare(call, unit, scratch);
  Wide<AmxMath>(call, unit, scratch).prepare();
}

void attend_split(const Call& call, const Unit& unit, i64 split, State state, float* scratch) {
  if (unit.narrow) return without_tiles(call.cache).attend(call, unit, split, state, scratch);
  const Softmax softmax(call.cache, unit.queries, state);
  softmax.clear(unit.queries);
  const ConfiguredTiles configured;
  Wide<AmxMath>(call, unit, scratch).attend(unit.split(split), softmax);
}

void score_in_tiles(const Call& call, const Scores& scores, i64 seq, i64 head, Span keys, float* scratch) {
  const ConfiguredTiles configured;
  score<AmxMath>(call, scores, seq, head, keys, scratch);
}

void rank_in_tiles(const Call& call, const float* weights, const Ranks& ranks, Span keys, float* scratch) {
  const ConfiguredTiles configured;
  rank<AmxMath>(call, weights, ranks, keys, scratch);
}

void finish(const Call& call, const Unit& unit, State state, float* scratch) {
  without_tiles(call.cache).finish(call, unit, state, scratch);
}

constexpr Attention kInTiles = {kPanel, state_floats,   scratch_floats, prepare,       attend_split, fold,
                                finish, score_in_tiles, rank_floats,    rank_in_tiles, kMostNarrow};

const Attention* amx_attention(const Cache& cache, Format dtype) {
  const Attention* const in_floats = kAvx512.attention(cache, dtype);
  return kAvx512Bf16.attention(cache, dtype) == in_floats ? in_floats : &kInTiles;
}

}  // namespace
}  // namespace hal
HAL_END_TARGET

const hal::Isa hal::kAmx = with_rows_of<kAvx512>("amx", amx_attention);
#endif
