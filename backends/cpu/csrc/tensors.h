// Torch's tensors as native code sees them without linking to torch: through DLPack's exchange API and a few methods.
#pragma once

#include <nanobind/nanobind.h>

#include <array>

#include "types.h"

namespace hal {

namespace nb = nanobind;

// What the fields of a dense tensor on the CPU were when it was looked at. It has elements, and its memory holds them.
struct Tensor {
  using Axes = std::array<i64, 4>;  // 0 past its rank

  char* data;
  i64 bytes;  // from its first element to the end of its last
  int type_code, bits;
  Axes shape, strides;

  bool has_form_of(const Tensor& other) const {
    return type_code == other.type_code && bits == other.bits && shape == other.shape && strides == other.strides;
  }
  // Interleaved views count too, though they may share no byte.
  bool may_overlap(const Tensor& other) const { return data < other.data + other.bytes && other.data < data + bytes; }
  i64 byte_stride(int axis) const { return strides[axis] * bits / 8; }
  Rows rows() const { return {data, byte_stride(0), byte_stride(1)}; }

  bool is_index() const { return type_code == kInt && (bits == 32 || bits == 64); }
  std::optional<Format> float_format() const {
    if (type_code == kFloat && bits <= 32) return bits == 32 ? Format::float32 : Format::float16;
    return type_code == kBfloat ? std::optional(Format::bfloat16) : std::nullopt;
  }

  bool is_contiguous() const {
    i64 stride = 1;
    for (int axis = int(shape.size()); axis--; stride *= std::max<i64>(shape[axis], 1)) {
      if (shape[axis] > 1 && strides[axis] != stride) return false;
    }
    return true;
  }

 private:
  static constexpr int kInt = 0, kFloat = 2, kBfloat = 4;  // DLPack's codes
};

// It lives as long as the process, and so never drops its references. Its methods throw where torch raises.
class Torch {
 public:
  Torch() {
    const nb::object torch = nb::module_::import_("torch"), tensor = torch.attr("Tensor");
    const auto kept = [](nb::object object) { return object.release(); };
    tensor_ = kept(tensor), parameter_ = kept(torch.attr("nn").attr("Parameter"));
    is_neg_ = kept(tensor.attr("is_neg")), new_empty_ = kept(tensor.attr("new_empty"));
    storage_ = kept(tensor.attr("untyped_storage")), threads_ = kept(torch.attr("get_num_threads"));
    storage_bytes_ = kept(torch.attr("UntypedStorage").attr("nbytes"));
    storage_data_ = kept(torch.attr("UntypedStorage").attr("data_ptr"));
    const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
      const auto* api = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
      if (api->major == 1) describe_ = api->describe;
    }
  }

  // Older releases of torch lack the exchange API.
  bool shows_tensors() const { return describe_; }

  int threads() const { return nb::cast<int>(threads_()); }

  // It passes no tensor that `hal.as_tensor` would refuse or convert.
  std::optional<Tensor> look_at(nb::handle given, bool to_write = false) const {
    const std::optional<Tensor> tensor = describe(given);
    if (!tensor || !is_neg_(given).is(nb::handle(Py_False))) return {};
    const nb::object storage = storage_(given);
    const auto start = nb::cast<std::uintptr_t>(storage_data_(storage));
    const auto end = start + nb::cast<std::uintptr_t>(storage_bytes_(storage));
    const auto first = reinterpret_cast<std::uintptr_t>(tensor->data);
    if (!start || first < start || first + tensor->bytes > end) return {};
    // Another framework's memory may be read-only, which kv-hal notes on its storage.
    if (to_write && nb::dict(storage.attr("__dict__")).size()) return {};
    return tensor;
  }

  // Under a mode or a transform, the new tensor may be a stand-in with no memory.
  std::pair<nb::object, std::optional<Tensor>> new_like(nb::handle like, const Tensor::Axes& shape) const {
    const nb::object made = new_empty_(like, shape[0], shape[1], shape[2]);
    return {made, describe(made)};
  }

 private:
  // DLPack's DLTensor, and the start of its DLPackExchangeAPI, in version 1.
  struct Described {
    char* data;
    std::int32_t device_type, device_index, rank;
    std::uint8_t type_code, bits;
    std::uint16_t lanes;
    const i64 *shape, *strides;
    std::uint64_t byte_offset;
  };
  struct Exchange {
    std::uint32_t major, minor;
    void *older, *allocate, *lend, *adopt;
    int (*describe)(void* tensor, Described*);
  };
  static constexpr int kCpu = 1;

  nb::handle tensor_, parameter_, is_neg_, new_empty_, storage_, threads_, storage_bytes_, storage_data_;
  decltype(Exchange::describe) describe_ = nullptr;

  std::optional<Tensor> describe(nb::handle given) const {
    if (!describe_ || !(given.type().is(tensor_) || given.type().is(parameter_))) return {};
    Described seen;
    if (describe_(given.ptr(), &seen)) {  // as for a sparse tensor, or a dtype that DLPack lacks
      PyErr_Clear();
      return {};
    }
    Tensor tensor{seen.data + seen.byte_offset, seen.bits / 8, seen.type_code, seen.bits, {}, {}};
    if (!seen.data || seen.device_type != kCpu || seen.lanes != 1 || seen.rank > int(tensor.shape.size())) return {};
    for (int axis = 0; axis < seen.rank; ++axis) {
      if (seen.shape[axis] < 1) return {};
      tensor.shape[axis] = seen.shape[axis], tensor.strides[axis] = seen.strides[axis];
      tensor.bytes += (seen.shape[axis] - 1) * tensor.byte_stride(axis);
    }
    return tensor;
  }
};

}  // namespace hal
