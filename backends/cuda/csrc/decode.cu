// Split-KV decode. A thread block takes one work item and KV head: up to 16 query rows over a range of keys.
//
// Each warp takes 16 keys at a time, from global memory straight into the operands of mma, in 16-byte loads. That
// works because a product does not care in which order its inner index runs, so long as both sides agree.
// QUERY and CACHE are `Format`s, and WIDTH is 64 or 128: the widest head that the build takes.

#include "common.cuh"

struct Item {
  int token, member, rows, head, partial, list, table, keys, longest, position, begin, end;
};

// What precedes the items of a work list.
struct Header {
  int items, tokens, unused[2];
};

struct Args {
  Tensor q, out, cache[2], scales[2];  // the key's, then the value's
  float* lse;
  const float *sinks, *slopes;
  const Header* work;
  const int* block_ids;
  float *partial_means, *partial_stats;
  int* flags;
  i64 tokens, num_blocks, block_size, key_dim, value_dim, heads, group, list_heads, causal, window;
  float scale, softcap;
};

constexpr bool kHalf = QUERY == kFloat16, kScaled = CACHE != QUERY;
constexpr int kRows = 16, kKeys = 16;
constexpr int kPerChunk = kScaled ? 16 : 8;  // elements in 16 bytes of the cache
// Four lanes read a key, and eight a value.
constexpr int kKeyChunks = WIDTH / (4 * kPerChunk), kValueChunks = (WIDTH + 8 * kPerChunk - 1) / (8 * kPerChunk);
constexpr int kKeySteps = WIDTH / 16, kValueSteps = kValueChunks * kPerChunk;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLargest = 3.40282347e38f;
// The range of a shifted query's exponent. Its small elements stay normal, and its products with stored numbers finite.
constexpr int kLeast = -40, kMost = 90;

// The online softmax of a lane's two rows, g and g + 8. `total` is the lane's share. Weights are halved `headroom`
// times, so that they add up to less than 1, and no sum of values overflows.
struct Softmax {
  float sums[kValueSteps][4], top[2], total[2], unit[2];
  int headroom;
};

// What each warp leaves for the block to join.
struct WarpStates {
  float means[kWarps][kRows][WIDTH + 1], top[kWarps][kRows], total[kWarps][kRows];
};

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// What to subtract from logits: a row that has seen nothing must not compute -inf + inf.
__device__ __forceinline__ float offset_of(float top) { return top == minus_infinity() ? 0.f : top; }

// The exponential of a difference of logits. A logit itself could overflow in base 2.
__device__ __forceinline__ float weight_of(float excess, float headroom = 0.f) {
  return exp2f(fmaf(excess, kLog2e, -headroom));
}

__device__ __forceinline__ float inverse_of(float total) { return total == 0.f ? 1.f : 1.f / total; }

__device__ __forceinline__ int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

__device__ __forceinline__ int exponent_of(float x) {
  return clamp(static_cast<int>(__float_as_uint(x) >> 23 & 0xff) - 127, -126, 126);
}

__device__ __forceinline__ float power_of_two(int exponent) { return __uint_as_float((exponent + 127) << 23); }

__device__ __forceinline__ u32 pack(float low, float high) {
  return kHalf ? pack_f16(low, high) : pack_bf16(low, high);
}

// The maximum over the four lanes that hold a row.
__device__ __forceinline__ float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// Elements 2i and 2i + 1 of a chunk of the cache, unscaled, in the query's format, which holds them exactly.
__device__ __forceinline__ u32 pair_of(const Chunk& chunk, int i) {
  if constexpr (!kScaled) {
    return chunk.word[i];
  } else if constexpr (CACHE == kInt8) {
    // Setting a float's low byte is much faster than a conversion.
    const u32 biased = chunk.word[i / 2] ^ 0x80808080u, byte = i % 2 * 2;
    const float low = __uint_as_float(__byte_perm(biased, 0x4b000000u, 0x7650 + byte));
    const float high = __uint_as_float(__byte_perm(biased, 0x4b000000u, 0x7651 + byte));
    return pack(low - 8388736.f, high - 8388736.f);
  } else {
    u32 halves = __byte_perm(chunk.word[i / 2], 0, i % 2 ? 0x3424 : 0x1404);  // e5m2 is a float16's upper byte
    if constexpr (CACHE == kE4M3) halves = e4m3_pair_to_f16(chunk.word[i / 2] >> (i % 2 * 16));
    return kHalf ? halves : pack_bf16(f16_to_float(halves), f16_to_float(halves >> 16));
  }
}

__device__ const Chunk kZeros = {};

// Chunk `index` of a row of `dim` elements. Zero past its end, or if there is no row. It always loads: ptxas sends
// conditional loads in several batches, each of which waits for the one before.
__device__ __forceinline__ Chunk chunk_of(const char* row, int index, int per_chunk, int dim) {
  const bool present = row != nullptr && index * per_chunk < dim;
  return load_chunk(present ? row + 16 * index : reinterpret_cast<const char*>(&kZeros));
}

__device__ __forceinline__ const char* row_from(const char* own, int lane) {
  return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<i64>(own), lane));
}

// Which of the 16 keys a lane's i-th logit, weight and value belong to.
__device__ __forceinline__ int key_of(int t, int i) { return 2 * t + i % 2 + i / 2 * 8; }

// Loads the queries in the order in which a lane meets the columns of its keys.
__device__ __forceinline__ void load_queries(const Args& args, const char* row, int t, int half,
                                             u32 (&q)[kKeySteps][4]) {
#pragma unroll
  for (int i = 0; i < kKeySteps / 2; ++i) {
    constexpr int kLoads = kPerChunk / 8;  // of queries, for one of keys
    const Chunk chunk = chunk_of(row, (t + i / kLoads * 4) * kLoads + i % kLoads, 8, args.key_dim);
#pragma unroll
    for (int word = 0; word < 4; ++word) q[2 * i + word / 2][half + word % 2 * 2] = chunk.word[word];
  }
}

// Multiplies a row's bfloat16 query by a power of two that brings its dot products near its logits, so that none
// overflows or vanishes on the way to a logit that would not. Returns the exponent.
__device__ __forceinline__ int shift_query(float scale, int half, u32 (&q)[kKeySteps][4]) {
  const auto element = [](u32 pair, int i) { return __uint_as_float(pair >> 16 * i << 16); };
  float size = 0.f;
#pragma unroll
  for (int i = 0; i < 2 * kKeySteps; ++i) {
    const u32 pair = q[i / 2][half + i % 2 * 2];
    size = fmaxf(size, fmaxf(fabsf(element(pair, 0)), fabsf(element(pair, 1))));
  }
  const int exponent = exponent_of(row_max(size));
  const int shift = clamp(exponent_of(scale), kLeast - exponent, kMost - exponent);
#pragma unroll
  for (int i = 0; i < 2 * kKeySteps; ++i) {
    u32& pair = q[i / 2][half + i % 2 * 2];
    pair = pack_bf16(element(pair, 0) * power_of_two(shift), element(pair, 1) * power_of_two(shift));
  }
  return shift;
}

// Folds one row's four logits into the state, and turns them into weights.
__device__ __forceinline__ void weigh(Softmax& state, int half, float (&x)[4], const float (&value_scale)[4]) {
  const float top = fmaxf(state.top[half], row_max(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]))));
  float keep = weight_of(state.top[half] - offset_of(top));
  state.top[half] = top;
  state.total[half] *= keep;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[i] = weight_of(x[i] - offset_of(top), state.headroom);
    state.total[half] += x[i];
    x[i] *= value_scale[i];
  }
  if constexpr (kScaled && kHalf) {
    // A weight times a scale can leave float16's range, so sums count in units of the largest so far.
    const float largest = row_max(fmaxf(fmaxf(fabsf(x[0]), fabsf(x[1])), fmaxf(fabsf(x[2]), fabsf(x[3]))));
    const float unit = fmaxf(fmaxf(state.unit[half] * keep, largest), 1e-30f), inverse = 1.f / unit;
    keep = unit == keep * state.unit[half] ? 1.f : keep * state.unit[half] * inverse;
    state.unit[half] = unit;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] *= inverse;
  }
  if (keep == 1.f) return;
#pragma unroll
  for (int step = 0; step < kValueSteps; ++step) {
    state.sums[step][2 * half] *= keep;
    state.sums[step][2 * half + 1] *= keep;
  }
}

// One warp's share of the item's keys.
__device__ __forceinline__ void sweep(const Args& args, const Item& item, int kv_head, Softmax& state) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, group = args.group, window = args.window;
  const u32 block_size = args.block_size, end = item.end;
  u32 q[kKeySteps][4];
  int position[2];
  float slope[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = g + 8 * half, step = (item.member + row) / group,
              head = kv_head * group + (item.member + row) % group;
    load_queries(args, row < item.rows ? args.q.at(item.token + step, head) : nullptr, t, half, q);
    position[half] = item.position + step;
    slope[half] = args.slopes ? args.slopes[head] : 0.f;
  }
  // A dot product times its key's scale and `factor` is a logit. float16 has no room for a shift, so there the keys'
  // scales take it.
  const int key_shift = kHalf && kScaled ? clamp(exponent_of(args.scale), -126, 0) : 0;
  float factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float rest = args.scale * power_of_two(kHalf ? -key_shift : -shift_query(args.scale, half, q));
    factor[half] = fminf(fmaxf(rest, -kLargest), kLargest);
  }

  // Lanes 0 to 15 each find one key, and lanes 16 to 31 its value. Block ids are read a turn ahead.
  const int* table = args.block_ids + item.table;
  const int side = lane / kKeys;
  u32 own = item.begin + threadIdx.x / 32 * kKeys + lane % kKeys;
  int block = own < end ? table[own / block_size] : 0;
  for (u32 start = own - lane % kKeys; start < end; start += kWarps * kKeys) {
    const char* own_row = nullptr;
    float own_scale = 0.f;
    if (own < end) {
      if (block < 0 || block >= args.num_blocks) {
        args.flags[kBadBlock] = 1;
      } else {
        own_row = args.cache[side].at(block, own % block_size, kv_head);
        if (kScaled)
          own_scale = *reinterpret_cast<const float*>(args.scales[side].at(block, own % block_size, kv_head));
      }
    }
    own += kWarps * kKeys;
    block = own < end ? table[own / block_size] : 0;

    Chunk keys[2][kKeyChunks], values[4][kValueChunks];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const char* row = row_from(own_row, g + 8 * i);
#pragma unroll
      for (int c = 0; c < kKeyChunks; ++c) keys[i][c] = chunk_of(row, t + 4 * c, kPerChunk, args.key_dim);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* row = row_from(own_row, kKeys + key_of(t, i));
#pragma unroll
      for (int c = 0; c < kValueChunks; ++c) values[i][c] = chunk_of(row, g + 8 * c, kPerChunk, args.value_dim);
    }

    float dots[2][4] = {};
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const int c = step / (kPerChunk / 4), pair = step % (kPerChunk / 4) * 2;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        mma<kHalf>(dots[i], q[step], pair_of(keys[i][c], pair), pair_of(keys[i][c], pair + 1));
    }

    float key_scale[4], value_scale[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      key_scale[i] = kScaled ? power_of_two(key_shift) * __shfl_sync(kAllLanes, own_scale, key_of(t, i)) : 1.f;
      value_scale[i] = kScaled ? __shfl_sync(kAllLanes, own_scale, kKeys + key_of(t, i)) : 1.f;
    }
    u32 weights[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= item.rows) continue;
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 index = start + key_of(t, i);
        const int distance = position[half] - index;
        float logit = dots[i / 2][2 * half + i % 2] * key_scale[i] * factor[half];
        if (args.softcap > 0.f) logit = args.softcap * tanhf(logit / args.softcap);
        logit -= slope[half] * fabsf(static_cast<float>(distance));
        const bool seen = index < end && (distance >= 0 || !args.causal) && (distance < window || !window);
        x[i] = seen ? logit : minus_infinity();
      }
      weigh(state, half, x, value_scale);
      weights[half] = pack(x[0], x[1]);
      weights[half + 2] = pack(x[2], x[3]);
    }

#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      const int c = step / kPerChunk, pair = step % kPerChunk / 2, halves = step % 2 ? 0x7632 : 0x5410;
      mma<kHalf>(state.sums[step], weights,
                 __byte_perm(pair_of(values[0][c], pair), pair_of(values[1][c], pair), halves),
                 __byte_perm(pair_of(values[2][c], pair), pair_of(values[3][c], pair), halves));
    }
  }
}

__device__ __forceinline__ void publish(const Softmax& state, int rows, WarpStates& shared) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = g + 8 * half;
    float total = state.total[half] + __shfl_xor_sync(kAllLanes, state.total[half], 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (row >= rows) continue;
    if (t == 0) {
      shared.top[warp][row] = state.top[half];
      shared.total[warp][row] = total * power_of_two(state.headroom);
    }
    const float inverse = inverse_of(total);
#pragma unroll
    for (int i = 0; i < 2 * kValueSteps; ++i) {
      const int step = i / 2, column = (2 * t + i % 2 + step / kPerChunk * 8) * kPerChunk + step % kPerChunk;
      if (column < WIDTH)
        shared.means[warp][row][column] = state.sums[step][2 * half + i % 2] * inverse * state.unit[half];
    }
  }
}

// Joins the warps' states for one row, into the output or into the partial state that the merge kernel reads.
__device__ __forceinline__ void join(const Args& args, const Item& item, int list_head, int row,
                                     const WarpStates& shared) {
  const int lane = threadIdx.x % 32, group = args.group;
  const i64 token = item.token + (item.member + row) / group;
  const int head = (item.head + list_head) * group + (item.member + row) % group;
  const i64 partial = static_cast<i64>(item.partial + row) * args.list_heads + list_head;
  const float given = item.partial < 0 && args.sinks ? args.sinks[head] : minus_infinity();
  const float sink = given > kLargest ? kLargest : given;  // an infinite one takes all the weight
  float top = sink, share[kWarps];
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) top = fmaxf(top, shared.top[warp][row]);
  float total = weight_of(sink - offset_of(top));
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    share[warp] = weight_of(shared.top[warp][row] - offset_of(top)) * shared.total[warp][row];
    total += share[warp];
  }
  const float inverse = inverse_of(total);
  for (int column = lane; column < args.value_dim; column += 32) {
    float mean = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) mean += share[warp] * inverse * shared.means[warp][row][column];
    if (item.partial < 0) {
      reinterpret_cast<unsigned short*>(args.out.at(token, head))[column] = pack(mean, 0.f);
    } else {
      args.partial_means[partial * args.value_dim + column] = mean;
    }
  }
  if (lane != 0) return;
  if (item.partial >= 0) {
    args.partial_stats[2 * partial] = top;
    args.partial_stats[2 * partial + 1] = total;
  } else if (args.lse) {
    const float lse = top + log2f(total) / kLog2e;
    args.lse[token * args.heads + head] = lse < given ? given : lse;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) hal_decode(const __grid_constant__ Args args) {
  __shared__ WarpStates shared;
  const u32 list_heads = args.list_heads, list_head = blockIdx.x % list_heads;
  const int number = blockIdx.x / list_heads;
  const Header header = *args.work;
  const Item item = reinterpret_cast<const Item*>(args.work + 1)[number];
  if (header.tokens > args.tokens) {
    args.flags[kBadReplay] = 1;  // a replayed graph whose plan has outgrown the captured q
    return;
  }
  if (number >= header.items) return;
  const int headroom = kHalf ? 0 : exponent_of(fmaxf(item.end - item.begin, 1.f)) + 1;
  Softmax state = {{}, {minus_infinity(), minus_infinity()}, {}, {1.f, 1.f}, headroom};
  sweep(args, item, item.head + list_head, state);
  publish(state, item.rows, shared);
  __syncthreads();
  for (int row = threadIdx.x / 32; row < item.rows; row += kWarps) join(args, item, list_head, row, shared);
}
