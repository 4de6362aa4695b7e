// Layers and plans as Python holds them. Tensors arrive as addresses and element strides, and their shapes and dtypes
// are checked in Python. Slots are checked here, and top_k's indices where the kernels read them.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "operations.h"
#include "rotation.h"
#include "tensors.h"

namespace hal {
namespace {

using Address = std::uintptr_t;
using Strides = std::array<i64, 3>;
using OptionalAddress = std::optional<Address>;
using LayerAddresses = std::array<OptionalAddress, 4>;  // key, value, k_scale, v_scale

const Torch* torch;

struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

char* memory_at(Address address) {
  if (!address) throw Refusal("A tensor has no memory: its storage was freed, or it is fake. Pass a real tensor.");
  return reinterpret_cast<char*>(address);
}

template <class T>
T* optional_at(OptionalAddress address) {
  return address ? reinterpret_cast<T*>(memory_at(*address)) : nullptr;
}

Rows rows_at(Address address, const Strides& strides, Format dtype) {
  const i64 size = bits_of(dtype) / 8;
  return {memory_at(address), strides[0] * size, strides[1] * size};
}

// The key, the value, k_scale and v_scale, if the layer has them.
using LayerTensors = std::array<std::optional<Tensor>, 4>;

// Nothing, unless each is None or a plain tensor.
std::optional<LayerTensors> tensors_of(nb::handle layer) {
  const auto name = [](const char* text) { return PyUnicode_InternFromString(text); };
  static const nb::handle names[] = {name("key"), name("value"), name("k_scale"), name("v_scale")};
  LayerTensors tensors;
  for (int i = 0; i < 4; ++i) {
    const nb::object given = layer.attr(names[i]);
    if (!given.is_none() && !(tensors[i] = torch->look_at(given))) return {};
  }
  return tensors;
}

// A layer's geometry. Its addresses come with each call.
struct Layer {
  const Isa* isa;
  nb::object spec_geometry;           // `CacheSpec.geometry`
  std::optional<LayerTensors> forms;  // those of a layer that Python has checked
  Cache geometry{};
  std::shared_ptr<const Rotation> key_rotation, value_rotation;

  // The strides are those of the key, the value, k_scale and v_scale.
  Layer(const Isa* isa, const std::array<Format, 2>& formats, Scales scales, bool per_head, bool mla, bool rotate,
        const std::array<i64, 5>& sizes, const std::array<Strides, 4>& byte_strides)
      : isa(isa) {
    // In C++17, a lambda cannot capture a structured binding.
    const i64 num_blocks = sizes[0], block_size = sizes[1], heads = sizes[2], key_dim = sizes[3], value_dim = sizes[4];
    if (std::max(key_dim, value_dim) > kMaxDim || key_dim % 8 || value_dim % 8) {
      throw Refusal("The cpu kernels take head sizes in multiples of 8 up to 576. Use another backend.");
    }
    const i64 value_width = mla ? key_dim : value_dim;
    const auto fits = [&](Format format, i64 width) {
      if (has_segments(format)) return mla && heads == 1 && key_dim == 576 && value_dim == 512;
      return !is_fp4(format) || width % group_of(format) == 0;
    };
    if (!fits(formats[0], key_dim) || !fits(formats[1], value_width)) {
      throw Refusal("The head size does not fit the cache's format. Use another format.");
    }
    if (rotate) {
      key_rotation = std::make_shared<Rotation>(mla ? value_dim : key_dim, mla ? key_dim - value_dim : 0);
      value_rotation = std::make_shared<Rotation>(value_dim, 0);
    }
    const auto paged = [&](int i) {
      return Paged{nullptr, byte_strides[i][0], byte_strides[i][1], byte_strides[i][2]};
    };
    const auto scale_kind = [&](int i) { return takes_scales(formats[i]) ? scales : Scales::none; };
    const Side key{formats[0], scale_kind(0), int(key_dim), int(key_dim), paged(0), paged(2), key_rotation.get()};
    const Side value{formats[1], scale_kind(1), int(value_dim),      int(value_width),
                     paged(1),   paged(3),      value_rotation.get()};
    geometry = {per_head, num_blocks, block_size, heads, key, value};
  }

  void stand_for(nb::handle layer) { spec_geometry = layer.attr("spec").attr("geometry"), forms = tensors_of(layer); }

  Cache at(const LayerAddresses& addresses) const {
    Cache cache = geometry;
    const auto& [key, value, k_scale, v_scale] = addresses;
    cache.key.rows.data = optional_at<char>(key), cache.key.scales.data = optional_at<char>(k_scale);
    cache.value.rows.data = optional_at<char>(value), cache.value.scales.data = optional_at<char>(v_scale);
    if (!value) cache.value.rows = cache.key.rows, cache.value.scales = cache.key.scales;
    return cache;
  }

  // A checked copy, which another thread cannot change once the GIL is released.
  std::vector<i64> slots_at(Address address, bool is_int64, i64 count) const {
    const char* data = memory_at(address);
    const i64 limit = geometry.num_blocks * geometry.block_size;
    std::vector<i64> slots(count);
    for (i64 i = 0; i < count; ++i) {
      slots[i] = is_int64 ? reinterpret_cast<const i64*>(data)[i] : reinterpret_cast<const std::int32_t*>(data)[i];
      if (slots[i] < -1 || slots[i] >= limit) {
        throw Refusal("slot_mapping holds slot " + std::to_string(slots[i]) + ", but the layer has " +
                      std::to_string(limit) + " slots. Slots must be from 0 to " + std::to_string(limit - 1) +
                      ", or -1 for padding.");
      }
    }
    return slots;
  }

  void copy_rows(bool inward, const LayerAddresses& addresses, Address slots, bool is_int64, i64 count, Format dtype,
                 Address key, const Strides& key_strides, OptionalAddress value, const Strides& value_strides,
                 int threads) const {
    const Cache cache = at(addresses);
    const Rows keys = rows_at(key, key_strides, dtype), values = value ? rows_at(*value, value_strides, dtype) : Rows{};
    const std::vector<i64> checked = slots_at(slots, is_int64, count);
    const nb::gil_scoped_release unlocked;
    if (inward) return write_rows(*isa, cache, checked, dtype, keys, values, threads);
    read_rows(*isa, cache, checked, keys, values, threads);
  }
};

template <class T>
std::vector<T> copy_of(Address address, i64 count) {
  if (!count) return {};
  const T* data = reinterpret_cast<const T*>(memory_at(address));
  return {data, data + count};
}

// A step's tables and lengths, and its schedule for the last thread count that it ran with.
struct Plan {
  Batch batch;
  i64 blocks_needed;
  std::shared_ptr<const Schedule> schedule;

  Plan(const Options& options, i64 block_size, i64 blocks_needed, const std::array<i64, 3>& sizes, Address block_ids,
       Address table_starts, Address kv_lens, Address q_lens, OptionalAddress key_ranges)
      : blocks_needed(blocks_needed) {
    const auto [seqs, lists, ids] = sizes;
    batch.options = options, batch.seqs = seqs, batch.lists = lists, batch.block_size = block_size;
    batch.block_ids = copy_of<std::int32_t>(block_ids, ids);
    batch.table_starts = copy_of<i64>(table_starts, seqs * lists);
    batch.kv_lens = copy_of<std::int32_t>(kv_lens, seqs * lists);
    batch.q_starts = {0};
    for (const i64 q_len : copy_of<std::int32_t>(q_lens, seqs)) batch.q_starts.push_back(batch.q_starts.back() + q_len);
    if (key_ranges) batch.key_ranges = copy_of<std::int32_t>(*key_ranges, 2 * batch.q_starts.back());
  }

  Cache cache_at(const Layer& layer, const LayerAddresses& addresses) const {
    if (blocks_needed > layer.geometry.num_blocks) throw Refusal("A block id is outside the layer. Correct it.");
    return layer.at(addresses);
  }

  void select(const Layer& layer, const LayerAddresses& addresses, Format dtype, Address q, const Strides& q_strides,
              Address weights, const std::optional<Mask>& mask, Address out, int threads) const {
    Call call{batch, cache_at(layer, addresses), dtype, rows_at(q, q_strides, dtype), {}};
    call.mask = mask.value_or(Mask{});
    const nb::gil_scoped_release unlocked;
    select_keys(*layer.isa->attention(call.cache, dtype), call, optional_at<float>(weights),
                optional_at<std::int32_t>(out), threads);
  }

  void run(const Layer& layer, const LayerAddresses& addresses, Format dtype, Address q, const Strides& q_strides,
           Address out, const Strides& out_strides, OptionalAddress lse, OptionalAddress sinks, OptionalAddress slopes,
           const std::optional<Mask>& mask, OptionalAddress indices, bool indices_by_head,
           const std::optional<Scores>& scores, int threads) {
    std::vector<float> lse_errors(scores && mask ? batch.q_starts.back() * batch.options.kv_heads * batch.options.group
                                                 : 0);
    const Call call{batch,
                    cache_at(layer, addresses),
                    dtype,
                    rows_at(q, q_strides, dtype),
                    rows_at(out, out_strides, dtype),
                    optional_at<float>(lse),
                    optional_at<float>(sinks),
                    optional_at<float>(slopes),
                    mask.value_or(Mask{}),
                    optional_at<std::int32_t>(indices),
                    indices_by_head,
                    lse_errors.empty() ? nullptr : lse_errors.data()};
    const Attention& kernel = *layer.isa->attention(call.cache, dtype);
    const std::shared_ptr<const Schedule> held = schedule_for(kernel, call, threads);
    const nb::gil_scoped_release unlocked;
    attend(kernel, call, *held);
    if (scores) add_scores(kernel, call, *scores, threads);
  }

  std::shared_ptr<const Schedule> schedule_for(const Attention& kernel, const Call& call, int threads) {
    if (!schedule || schedule->threads != threads || schedule->panel_queries != kernel.panel_queries ||
        schedule->narrow_queries != kernel.narrow_queries || schedule->indices_by_head != call.indices_by_head) {
      schedule = std::make_shared<Schedule>(batch, call.cache.key.dim + call.cache.value.dim, threads, kernel,
                                            call.indices_by_head);
    }
    return schedule;
  }
};

}  // namespace
}  // namespace hal
