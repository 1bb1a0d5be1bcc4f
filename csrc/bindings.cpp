// The Python module: reads tensors through their Python attributes, so it links no libtorch, and picks an
// instruction set.
#include <pybind11/pybind11.h>

#include <atomic>
#include <string>
#include <vector>

#include "kernels.h"

namespace py = pybind11;

namespace lasar {

// clang-format off
namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this CPU runs, the best first.
std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef LASAR_X86
#define HAS __builtin_cpu_supports
  const bool has_avx2 = HAS("avx2") && HAS("fma") && HAS("f16c");
  const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (has_avx512 && HAS("avx512bf16") && HAS("avx512vnni")) sets.push_back({"avx512_bf16", &avx512_bf16::kernels});
  if (has_avx512) sets.push_back({"avx512", &avx512::kernels});
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#undef HAS
#endif
  sets.push_back({"portable", &portable::kernels});
  return sets;
}

const std::vector<InstructionSet> instruction_sets = detect_instruction_sets();
std::atomic<const InstructionSet*> active = &instruction_sets.front();

// Looked up once, and kept for the life of the process.
struct {
  py::handle data_ptr, dtype, shape, stride;
  py::handle float32, bfloat16, float16;
} torch;

py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void* data_of(py::handle tensor) {
  return tensor.is_none() ? nullptr : PyLong_AsVoidPtr(call_method(tensor, torch.data_ptr).ptr());
}

DType dtype_of(py::handle tensor) {
  const py::object dtype = py::getattr(tensor, torch.dtype);
  if (dtype.is(torch.float32)) return DType::float32;
  if (dtype.is(torch.bfloat16)) return DType::bfloat16;
  if (dtype.is(torch.float16)) return DType::float16;
  throw py::type_error("the native kernels take float32, bfloat16 or float16, got " + std::string(py::str(dtype)));
}

Tensor tensor_of(py::handle tensor, std::size_t dimensions) {
  Tensor view{data_of(tensor), DType::float32, {}, {}};
  if (!view.data) return view;
  view.dtype = dtype_of(tensor);
  const py::tuple shape = py::getattr(tensor, torch.shape), strides = call_method(tensor, torch.stride);
  if (shape.size() > dimensions)
    throw py::value_error("expected at most " + std::to_string(dimensions) + " dimensions");
  const std::size_t missing = dimensions - shape.size();  // Leading dimensions of size 1 stand in for them.
  for (std::size_t axis = 0; axis < dimensions; ++axis) {
    view.size[axis] = axis < missing ? 1 : shape[axis - missing].cast<Index>();
    view.stride[axis] =
        view.size[axis] == 1 ? 1 : strides[axis - missing].cast<Index>();  // Any stride fits a size of 1.
  }
  return view;
}

void view_of(py::handle tensor, Tensor& view) { view = tensor_of(tensor, 4); }

void view_of(py::handle tensor, Matrix& view) {
  const auto [data, dtype, size, stride] = tensor_of(tensor, 2);
  if (data && stride[0] != 1 && stride[1] != 1) throw py::value_error("a matrix needs contiguous rows or columns");
  view = {data, dtype, size[0], size[1], stride[0], stride[1]};
}

template <class T>
void view_of(py::handle tensor, Pointer<T>& view) {
  view.data = static_cast<T*>(data_of(tensor));
}

template <class View>
struct ViewCaster {
  PYBIND11_TYPE_CASTER(View, py::detail::const_name("torch.Tensor"));
  bool load(py::handle tensor, bool) {
    view_of(tensor, value);
    return true;
  }
};

template <class... Arguments>
void define(py::module_& module, const char* name, void (*Kernels::*kernel)(Arguments...)) {
  const auto call = [kernel](Arguments... arguments) { (active.load()->kernels->*kernel)(arguments...); };
  module.def(name, call, py::call_guard<py::gil_scoped_release>());
}

}  // namespace
}  // namespace lasar

namespace pybind11::detail {
template <>
struct type_caster<lasar::Tensor> : lasar::ViewCaster<lasar::Tensor> {};
template <>
struct type_caster<lasar::Matrix> : lasar::ViewCaster<lasar::Matrix> {};
template <class T>
struct type_caster<lasar::Pointer<T>> : lasar::ViewCaster<lasar::Pointer<T>> {};
}  // namespace pybind11::detail

PYBIND11_MODULE(_lasar_native, module) {
  using namespace lasar;
  module.doc() = "The CPU kernels of lasar_kernels. They trust their arguments: call them through that package.";

  const auto name = PyUnicode_InternFromString;
  const auto dtype = [](const char* kind) { return py::getattr(py::module_::import("torch"), kind).release(); };
  torch = {name("data_ptr"), name("dtype"),     name("shape"),   name("stride"),
           dtype("float32"), dtype("bfloat16"), dtype("float16")};

  module.def("instruction_sets", [] {
    py::list names;
    for (const InstructionSet& set : instruction_sets) names.append(set.name);
    return py::tuple(names);
  });
  module.def("instruction_set", [] { return active.load()->name; });
  module.def("select_instruction_set", [](std::size_t position) { active = &instruction_sets.at(position); });

#define X(name) define(module, #name, &Kernels::name);
  LASAR_KERNELS(X)
#undef X
}
