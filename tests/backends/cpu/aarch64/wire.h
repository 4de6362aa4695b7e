// What client.cpp sends to server.cpp. One function lists a thing's parts for both, as both lay out structs alike.
//
// A wire has `value(x)`, `list(vector)` and `buffer(pointer, bytes, written)`. Structs are taken apart by structured
// bindings, so that a new field fails to compile until it is passed too.
#pragma once

#include <sys/socket.h>

#include <stdexcept>

#include "operations.h"

namespace hal {

enum class Operation { isas, attend, scores, select, write, read };

// A run of the client's memory that one or more tensors take up.
struct Region {
  std::uintptr_t begin, end;
  bool written;
};

struct Hangup {};

inline void send_all(int socket, const void* data, std::size_t bytes) {
  for (ssize_t done; bytes; data = static_cast<const char*>(data) + done, bytes -= done) {
    if ((done = send(socket, data, bytes, MSG_NOSIGNAL)) <= 0) throw Hangup{};
  }
}

inline void receive_all(int socket, void* data, std::size_t bytes) {
  for (ssize_t done; bytes; data = static_cast<char*>(data) + done, bytes -= done) {
    if ((done = recv(socket, data, bytes, 0)) <= 0) throw Hangup{};
  }
}

// The bytes from a tensor's first row to the end of its last. Each axis is a size and a stride.
inline i64 extent(std::initializer_list<std::pair<i64, i64>> axes, i64 row_bytes) {
  for (const auto& [size, stride] : axes) {
    if (!size) return 0;
    row_bytes += (size - 1) * stride;
  }
  return row_bytes;
}

template <class Wire>
void pass(Wire& wire, Rows& rows, i64 tokens, i64 heads, i64 row_bytes, bool written) {
  wire.value(rows);
  wire.buffer(rows.data, extent({{tokens, rows.token}, {heads, rows.head}}, row_bytes), written);
}

template <class Wire>
void pass(Wire& wire, Cache& cache, bool written) {
  wire.value(cache);
  const auto paged = [&](Paged& tensor, i64 row_bytes) {
    const i64 bytes = extent(
        {{cache.num_blocks, tensor.block}, {cache.block_size, tensor.offset}, {cache.heads, tensor.head}}, row_bytes);
    wire.buffer(tensor.data, bytes, written);
  };
  for (Side* side : {&cache.key, &cache.value}) paged(side->rows, side->row_bytes), paged(side->scales, sizeof(float));
}

template <class Wire>
void pass(Wire& wire, Batch& batch) {
  auto& [options, seqs, lists, block_size, block_ids, kv_lens, table_starts, q_starts, key_ranges] = batch;
  wire.value(options), wire.value(seqs), wire.value(lists), wire.value(block_size);
  wire.list(block_ids), wire.list(kv_lens), wire.list(table_starts), wire.list(q_starts), wire.list(key_ranges);
}

template <class Wire, class T>
void pass_array(Wire& wire, T*& data, i64 count) {
  wire.value(data);
  wire.buffer(data, count * sizeof(T), !std::is_const_v<T>);
}

// The arguments of any operation. Those that it lacks are null.
struct Request {
  Operation operation;
  int isa, threads;  // the first is an index into `supported_isas`
  Batch batch{};
  Call call{batch};
  Scores scores{};
  const float* weights = nullptr;
  std::int32_t* selected = nullptr;
  std::vector<i64> slots;
  Rows key, value;  // in `call.dtype`, to or from `call.cache`

  template <class Wire>
  void pass_over(Wire& wire) {
    wire.value(operation), wire.value(isa), wire.value(threads);
    if (operation == Operation::isas) return;
    wire.value(call.dtype);
    pass(wire, call.cache, operation == Operation::write);
    if (operation == Operation::write || operation == Operation::read) return pass_rows(wire);
    pass_attention(wire);
  }

 private:
  i64 bytes_of(const Side& side) const { return side.dim * bits_of(call.dtype) / 8; }

  template <class Wire>
  void pass_rows(Wire& wire) {
    const Cache& cache = call.cache;
    wire.list(slots);
    const i64 tokens = slots.size() / (cache.per_head ? cache.heads : 1);
    pass(wire, key, tokens, cache.heads, bytes_of(cache.key), operation == Operation::read);
    pass(wire, value, tokens, cache.heads, bytes_of(cache.value), operation == Operation::read);
  }

  template <class Wire>
  void pass_attention(Wire& wire) {
    pass(wire, batch);
    auto& [own_batch, cache, dtype, q, out, lse, sinks, slopes, mask, indices, indices_by_head, lse_errors] = call;
    const Options& options = batch.options;
    const i64 tokens = batch.q_starts.back(), heads = options.kv_heads * options.group;
    pass(wire, q, tokens, heads, bytes_of(cache.key), false);
    pass(wire, out, tokens, heads, bytes_of(cache.value), true);
    pass_array(wire, lse, tokens * heads), pass_array(wire, lse_errors, tokens * heads);
    pass_array(wire, sinks, heads), pass_array(wire, slopes, heads);
    wire.value(mask), wire.value(indices_by_head);
    pass(wire, mask.lines, tokens, heads, mask.width * (mask.is_bool ? 1 : sizeof(float)), false);
    pass_array(wire, indices, tokens * (indices_by_head ? options.kv_heads : 1) * options.top_k);
    pass_array(wire, weights, tokens * heads), pass_array(wire, selected, tokens * options.top_k);

    wire.value(scores);
    const i64 longest = batch.seqs ? *std::max_element(batch.kv_lens.begin(), batch.kv_lens.end()) : 0;
    pass_array(wire, scores.data,
               extent({{batch.seqs, scores.seq}, {options.kv_heads, scores.head}, {longest, scores.key}}, 1));
    pass_array(wire, scores.chosen, tokens);
  }
};

}  // namespace hal
