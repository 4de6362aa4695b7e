// Stores new rows in the cache, quantising them if it asks for that.
//
// A warp takes one (token, head): half of it the key, and half the value. A lane takes eight elements at a time.
// Its speed is limited by memory, so formats are chosen at run time and one build serves them all.

#include "common.cuh"

struct Args {
  Tensor source[2], cache[2], scales[2];  // the key's, then the value's
  const char* slots;
  int* flags;
  i64 slot_bytes, scanned, rows, input;
  i64 dim[2];  // the value's is 0 for MLA
  i64 num_slots, heads, list_heads, block_size, format, token_scales;
  float largest, unused;
};

__device__ __forceinline__ i64 slot_at(const Args& args, i64 entry) {
  if (args.slot_bytes == 8) return reinterpret_cast<const i64*>(args.slots)[entry];
  return reinterpret_cast<const int*>(args.slots)[entry];
}

// Whether a later row has the same slot. Were both to write, the slot could end up with parts of each.
__device__ __forceinline__ bool superseded(const Args& args, i64 entry, i64 slot, int lane) {
  bool found = false;
#pragma unroll 4
  for (i64 later = entry + 1 + lane; later < args.scanned; later += 32) found |= slot_at(args, later) == slot;
  return __any_sync(kAllLanes, found);
}

__device__ __forceinline__ void load_eight(const char* row, int first, int input, float (&numbers)[8]) {
  if (input == kFloat32) {
    const Chunk low = load_chunk(row + 4ll * first), high = load_chunk(row + 4ll * first + 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      numbers[i] = __uint_as_float(low.word[i]);
      numbers[i + 4] = __uint_as_float(high.word[i]);
    }
    return;
  }
  const Chunk chunk = load_chunk(row + 2ll * first);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 bits = chunk.word[i / 2] >> (i % 2 * 16) & 0xffff;
    numbers[i] = input == kFloat16 ? f16_to_float(bits) : __uint_as_float(bits << 16);
  }
}

// The byte of the nearest stored number, saturating. A float32 addition does the rounding, as in the Triton kernel.
__device__ __forceinline__ u32 encode(float scaled, int format, float largest) {
  const bool negative = __float_as_uint(scaled) >> 31, nan = scaled != scaled;
  const float size = nan ? 0.f : fminf(fabsf(scaled), largest);
  if (format == kInt8 || format == kInt4) {
    const u32 steps = __float_as_uint(size + 8388608.f);
    return (negative ? 0 - steps : steps) & 0xff;
  }
  const u32 mantissa = format == kE5M2 ? 2 : 3, least_normal = format == kE5M2 ? 113 : 121;
  const u32 exponent = max(__float_as_uint(size) >> 23, least_normal);
  const u32 anchor = (exponent + 23 - mantissa) << 23;  // a float whose last place is the format's step
  const u32 steps = __float_as_uint(size + __uint_as_float(anchor)) - anchor;
  return (nan ? 0x7f : steps + ((exponent - least_normal) << mantissa)) | (negative ? 0x80 : 0);
}

// The largest magnitude in this half-warp's row. It compares bits to keep a NaN, which fmaxf would drop.
__device__ __forceinline__ float largest_magnitude(const char* row, int dim, int part, int input) {
  u32 top = 0;
  for (int first = 8 * part; first < dim; first += 128) {
    float numbers[8];
    load_eight(row, first, input, numbers);
#pragma unroll
    for (int i = 0; i < 8; ++i) top = max(top, __float_as_uint(numbers[i]) & 0x7fffffffu);
  }
#pragma unroll
  for (int distance = 8; distance > 0; distance /= 2) top = max(top, __shfl_xor_sync(kAllLanes, top, distance));
  return __uint_as_float(top);
}

extern "C" __global__ void __launch_bounds__(kThreads, 8) hal_write(const __grid_constant__ Args args) {
  const int lane = threadIdx.x % 32, side = lane / 16, part = lane % 16;
  const i64 row = static_cast<i64>(blockIdx.x) * kWarps + threadIdx.x / 32;
  if (row >= args.rows) return;
  const i64 entry = row / args.list_heads, slot = slot_at(args, entry);
  if (slot < -1 || slot >= args.num_slots) {
    args.flags[kBadSlot] = 1;
    return;
  }
  if (slot == -1 || superseded(args, entry, slot, lane)) return;

  const i64 head = row % args.heads, block = slot / args.block_size, offset = slot % args.block_size;
  const int dim = args.dim[side], input = args.input, format = args.format;
  const char* source = args.source[side].at(row / args.heads, head);
  char* target = args.cache[side].at(block, offset, head);
  if (format == input) {
    const i64 bytes = static_cast<i64>(dim) * (input == kFloat32 ? 4 : 2);
    for (i64 first = 16 * part; first < bytes; first += 256) {
      *reinterpret_cast<Chunk*>(target + first) = load_chunk(source + first);
    }
    return;
  }

  float* stored_scale = reinterpret_cast<float*>(args.scales[side].at(block, offset, head));
  float scale;
  if (args.token_scales) {
    scale = __fdiv_rn(largest_magnitude(source, dim, part, input), args.largest);
    if (part == 0 && dim > 0) *stored_scale = scale;
    if (scale == 0.f) scale = 1.f;
  } else {
    scale = *stored_scale;
  }
  for (int first = 8 * part; first < dim; first += 128) {
    float numbers[8];
    load_eight(source, first, input, numbers);
    unsigned long long bytes = 0;
    u32 nibbles = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 code = encode(__fdiv_rn(numbers[i], scale), format, args.largest);
      bytes |= static_cast<unsigned long long>(code) << (8 * i);
      nibbles |= (code & 0xf) << (4 * i);
    }
    if (format == kInt4) {
      *reinterpret_cast<u32*>(target + first / 2) = nibbles;
    } else {
      *reinterpret_cast<unsigned long long*>(target + first) = bytes;
    }
  }
}
