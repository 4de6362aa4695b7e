// The Python module. It does not link to torch, so one wheel serves every release of torch. plan.h and shortcut.h are
// included only here, so that nanobind's templates are compiled once.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "plan.h"
#include "shortcut.h"

namespace hal {
namespace {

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
#if defined(HAL_TILE_MODEL) || defined(HAL_EMULATE_BF16) || defined(HAL_EMULATED_KERNELS)
  m.attr("emulated") = true;  // only the tests' builds have it
#endif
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
