// `hal.Shortcut`: a layer's write and attention in one call. It serves only what it has verified in full, and otherwise
// changes nothing and gives None. So Python's checks stay the only ones that refuse, and say why.
//
// A model's weights flush the processor's caches between layers, so each Python function there costs several times what
// it does in a loop. test_shortcut.py compares this with the ordinary way, so add any new check to both.
#pragma once

#include "plan.h"

namespace hal {
namespace {

struct Shortcut {
  std::shared_ptr<Plan> plan;
  const Isa* isa;
  nb::handle layer_class;
  nb::dict layers;  // by form, a `Layer` for each kind of layer that the backend serves
  nb::object spec_geometry;
  i64 key_dim, value_dim;
  std::vector<Format> query_dtypes;

  nb::object run(nb::handle q, nb::handle layer, nb::handle out, nb::handle write) const {
    static const nb::handle form = PyUnicode_InternFromString("form");
    if (!layer.type().is(layer_class)) return nb::none();
    const nb::object known = layers.get(nb::object(layer.attr(form)), nb::none());
    if (known.is_none()) return nb::none();
    const Layer& kind = *nb::inst_ptr<Layer>(known);
    if (kind.geometry.block_size != plan->batch.block_size) return nb::none();  // `advanced` may have grown it
    const std::optional<LayerTensors> tensors = tensors_of(layer);
    if (!tensors || !kind.forms || !kind.spec_geometry.equal(spec_geometry)) return nb::none();
    for (int i = 0; i < 4; ++i) {
      const std::optional<Tensor>&found = (*tensors)[i], &wanted = (*kind.forms)[i];
      if (found ? !wanted || !found->has_form_of(*wanted) : wanted.has_value()) return nb::none();
    }
    return serve(kind, *tensors, q, out, write);
  }

  // key, value: [seqs, kv_heads, length, dim], as one block for each sequence.
  nb::object run_uncached(nb::handle q, nb::handle key, nb::handle value) const {
    const Batch& batch = plan->batch;
    const i64 heads = batch.options.kv_heads;
    const Format dtype = query_dtypes[0];  // the only one, as such keys are not quantised
    const LayerTensors tensors{torch->look_at(key), torch->look_at(value)};
    std::array<Strides, 4> strides{};
    for (int i = 0; i < 2; ++i) {
      const std::optional<Tensor>& side = tensors[i];
      const Tensor::Axes shape{batch.seqs, heads, batch.block_size, i ? value_dim : key_dim};
      if (!side || side->shape != shape || side->strides[3] != 1 || side->float_format() != dtype) return nb::none();
      strides[i] = {side->byte_stride(0), side->byte_stride(2), side->byte_stride(1)};
    }
    const Layer kind(isa, {dtype, dtype}, Scales::none, false, false, false,
                     {batch.seqs, batch.block_size, heads, key_dim, value_dim}, strides);
    return serve(kind, tensors, q, nb::none(), nb::none());
  }

  std::optional<Shortcut> advanced(bool longer_blocks) const {
    Shortcut next = *this;
    next.plan = std::make_shared<Plan>(*plan), next.plan->schedule = nullptr;
    Batch& batch = next.plan->batch;
    for (i64 seq = 0; seq < batch.seqs; ++seq) {
      std::int32_t longest = 0;
      for (i64 head = 0; head < batch.lists; ++head) {
        std::int32_t& keys = batch.kv_lens[batch.list(seq, head)];
        const bool has_room = longer_blocks ? keys : keys % batch.block_size;
        if (!has_room || keys == std::numeric_limits<std::int32_t>::max()) return {};
        longest = std::max(longest, ++keys);
      }
      if (batch.tokens(seq).size() != 1) return {};
      if (!batch.key_ranges.empty() && ++batch.key_ranges[2 * seq + 1] != longest) return {};
    }
    batch.block_size += longer_blocks;
    return batch.seqs ? std::optional(next) : std::nullopt;
  }

 private:
  static constexpr i64 kMostSlotBytes = 1 << 28;  // well within Python's limit

  struct Write {
    Format dtype;
    Rows key, value;
    std::vector<i64> slots;
  };

  static bool are_rows(const std::optional<Tensor>& tensor, const Tensor::Axes& shape) {
    return tensor && tensor->shape == shape && tensor->strides[2] == 1 && tensor->float_format();
  }

  static bool may_overlap(const Tensor& tensor, const LayerTensors& layer) {
    return std::any_of(layer.begin(), layer.end(), [&](const auto& own) { return own && own->may_overlap(tensor); });
  }

  static std::optional<Write> checked_write(const Layer& kind, const LayerTensors& layer, nb::handle given) {
    if (!PyTuple_CheckExact(given.ptr()) || nb::len(given) != 3) return {};
    const Cache& cache = kind.geometry;
    const auto parts = nb::borrow<nb::tuple>(given);
    const std::optional<Tensor> key = torch->look_at(parts[0]), value = torch->look_at(parts[1]);
    const std::optional<Tensor> slots = torch->look_at(parts[2]);
    if (!slots || !slots->is_index() || !slots->is_contiguous() || slots->bytes > kMostSlotBytes) return {};
    const i64 tokens = slots->shape[0];
    if (slots->shape != Tensor::Axes{tokens, cache.per_head ? cache.heads : 0}) return {};
    if (!are_rows(key, {tokens, cache.heads, cache.key.dim}) || may_overlap(*key, layer)) return {};
    const Format dtype = *key->float_format();
    if (cache.is_verbatim() && dtype != cache.key.format) return {};
    if (!layer[1] ? !parts[1].is_none()
                  : !are_rows(value, {tokens, cache.heads, cache.value.dim}) || value->float_format() != dtype ||
                        may_overlap(*value, layer)) {
      return {};
    }
    return Write{dtype, key->rows(), value ? value->rows() : Rows{},
                 kind.slots_at(Address(slots->data), slots->bits == 64, slots->bytes * 8 / slots->bits)};
  }

  nb::object serve(const Layer& kind, const LayerTensors& layer, nb::handle q, nb::handle out, nb::handle write) const {
    const Batch& batch = plan->batch;
    const i64 tokens = batch.q_starts.back(), heads = batch.options.kv_heads * batch.options.group;
    const std::optional<Tensor> queries = torch->look_at(q);
    if (!are_rows(queries, {tokens, heads, key_dim}) || plan->blocks_needed > kind.geometry.num_blocks) {
      return nb::none();
    }
    const Format dtype = *queries->float_format();
    if (!std::count(query_dtypes.begin(), query_dtypes.end(), dtype)) return nb::none();

    const Tensor::Axes shape{tokens, heads, value_dim};
    const auto [result, filled] =
        out.is_none() ? torch->new_like(q, shape) : std::pair(nb::borrow(out), torch->look_at(out, true));
    if (!are_rows(filled, shape) || filled->float_format() != dtype || !filled->is_contiguous() ||
        filled->may_overlap(*queries) || may_overlap(*filled, layer)) {
      return nb::none();
    }
    const std::optional<Write> rows = write.is_none() ? std::nullopt : checked_write(kind, layer, write);
    if (!rows && !write.is_none()) return nb::none();

    LayerAddresses addresses;
    for (int i = 0; i < 4; ++i) addresses[i] = layer[i] ? OptionalAddress(Address(layer[i]->data)) : std::nullopt;
    const Call call{batch, kind.at(addresses), dtype, queries->rows(), filled->rows()};
    const Attention& kernel = *isa->attention(call.cache, dtype);
    const int threads = torch->threads();
    const std::shared_ptr<const Schedule> held = plan->schedule_for(kernel, call, threads);
    {
      const nb::gil_scoped_release unlocked;
      if (rows) write_rows(*isa, call.cache, rows->slots, rows->dtype, rows->key, rows->value, threads);
      attend(kernel, call, *held);
    }
    return result;
  }
};

// Torch raises when it is asked about some tensors, and when memory runs out. Python's checks will meet the same error.
template <auto method, class... Arguments>
nb::object or_none(const Shortcut& shortcut, Arguments... arguments) {
  try {
    return (shortcut.*method)(arguments...);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nb::none();
  }
}

}  // namespace
}  // namespace hal
