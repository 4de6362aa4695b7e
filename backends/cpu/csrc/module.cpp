// The Python module. Tensors arrive as addresses and element strides, and their shapes and dtypes are checked in
// Python, except on the `Shortcut`. Slots are checked here, and top_k's indices where the kernels read them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <stdexcept>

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

void make_mask(Mask* mask, Address data, bool is_bool, const std::array<i64, 3>& shape, const Strides& strides) {
  const i64 size = is_bool ? 1 : sizeof(float), head_stride = shape[1] > 1 ? strides[1] : 0;
  new (mask) Mask{{memory_at(data), strides[0] * size, head_stride * size}, shape[2], is_bool};
}

void make_scores(Scores* scores, Address data, const Strides& strides, OptionalAddress chosen) {
  new (scores) Scores{optional_at<float>(data), strides[0], strides[1], strides[2], optional_at<std::uint8_t>(chosen)};
}

const Isa* find_isa(const std::string& name) {
  for (const Isa* isa : supported_isas(name)) {
    if (name == isa->name) return isa;
  }
  throw Refusal("This processor lacks the instruction set " + name + ". Unset HAL_CPU_ISA.");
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
    const auto [num_blocks, block_size, heads, key_dim, value_dim] = sizes;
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

// `hal.Shortcut`: a layer's write and attention in one call. It serves only what it has verified in full, and otherwise
// changes nothing and gives None. So Python's checks stay the only ones that refuse, and say why.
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

NB_MODULE(_native, m) {
  using namespace hal;
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // an engine may well hold a plan until the process ends
  static const nb::handle hal_error = nb::object(nb::module_::import_("hal").attr("HalError")).release();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Refusal& refusal) {
      PyErr_SetString(hal_error.ptr(), refusal.what());
    } catch (const std::bad_alloc&) {
      PyErr_SetString(hal_error.ptr(),
                      "The cpu kernels cannot allocate their working memory. Free some, or split the batch.");
    }
  });

  torch = new Torch;
  m.attr("has_shortcut") = torch->shows_tensors();
  m.def(
      "supported_isas",
      [](const std::string& wanted) {
        std::vector<std::string> names;
        for (const Isa* isa : supported_isas(wanted)) names.push_back(isa->name);
        return names;
      },
      "wanted"_a = "");
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("float8_e4m3fn", Format::float8_e4m3fn)
      .value("float8_e5m2", Format::float8_e5m2)
      .value("float8_e4m3fnuz", Format::float8_e4m3fnuz)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("nvfp4", Format::nvfp4)
      .value("mxfp4", Format::mxfp4)
      .value("fp8_ds_mla", Format::fp8_ds_mla);
  nb::enum_<Scales>(m, "Scales")
      .value("none", Scales::none)
      .value("fixed", Scales::fixed)
      .value("token", Scales::token);
  nb::class_<Isa>(m, "Isa").def_static("named", find_isa, nb::rv_policy::reference);
  nb::class_<Layer>(m, "Layer")
      .def(nb::init<const Isa*, const std::array<Format, 2>&, Scales, bool, bool, bool, const std::array<i64, 5>&,
                    const std::array<Strides, 4>&>())
      .def("stand_for", &Layer::stand_for)
      .def("copy_rows", &Layer::copy_rows);
  nb::class_<Options>(m, "Options")
      .def(nb::init<i64, i64, float, float, bool, i64, i64, i64, bool>(), "kv_heads"_a, "group"_a, "scale"_a,
           "softcap"_a, "causal"_a, "window"_a, "chunk"_a, "top_k"_a, "mask"_a);
  nb::class_<Mask>(m, "Mask").def("__init__", make_mask);
  nb::class_<Scores>(m, "Scores").def("__init__", make_scores);
  nb::class_<Plan>(m, "Plan")
      .def(nb::init<const Options&, i64, i64, const std::array<i64, 3>&, Address, Address, Address, Address,
                    OptionalAddress>())
      .def("select", &Plan::select)
      .def("run", &Plan::run);
  using Any = nb::handle;
  const auto any = nb::arg().none();
  nb::class_<Shortcut>(m, "Shortcut")
      .def(nb::init<std::shared_ptr<Plan>, const Isa*, Any, nb::dict, nb::object, i64, i64, std::vector<Format>>())
      .def("run", or_none<&Shortcut::run, Any, Any, Any, Any>, any, any, any, any)
      .def("run_uncached", or_none<&Shortcut::run_uncached, Any, Any, Any>, any, any, any)
      .def("advanced", &Shortcut::advanced);
}
