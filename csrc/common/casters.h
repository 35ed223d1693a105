// Turns Python arguments into views and argument structs, without any header of torch's.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "scan.h"
#include "view.h"

#define SF_KERNEL(name) module.def(#name, &name, py::call_guard<py::gil_scoped_release>())

namespace scanfuse {

namespace py = pybind11;

struct TensorProtocol {
  py::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"};
  py::dict types;
};

// Filled when the module is imported, and never freed, as it would outlive the interpreter.
inline TensorProtocol* tensor_protocol = nullptr;

inline void learn_tensor_protocol() {
  tensor_protocol = new TensorProtocol;
  const py::module_ torch = py::module_::import("torch");
  int code = 0;
  for (const char* name : {"float32", "bfloat16", "float16", "int64", "int32"})
    tensor_protocol->types[torch.attr(name)] = code++;
}

// Loads a (named) tuple into the fields of an aggregate, in order.
template <class Struct, class... Fields>
struct StructCaster {
  PYBIND11_TYPE_CASTER(Struct, py::detail::const_name("tuple"));

  bool load(py::handle source, bool) {
    value = std::apply([](auto... fields) { return Struct{fields...}; },
                       source.cast<std::tuple<Fields...>>());
    return true;
  }
};

}  // namespace scanfuse

namespace pybind11::detail {

template <>
struct type_caster<scanfuse::View> {
  PYBIND11_TYPE_CASTER(scanfuse::View, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    value = {};
    if (tensor.is_none()) return true;
    const auto& names = *scanfuse::tensor_protocol;
    const tuple shape = tensor.attr(names.shape), stride = tensor.attr(names.stride)();
    if (shape.size() < 1 || shape.size() > scanfuse::View::kMaxRank) return false;
    value.data = reinterpret_cast<char*>(tensor.attr(names.data_ptr)().cast<std::uintptr_t>());
    value.type = scanfuse::DType(names.types[tensor.attr(names.dtype)].cast<int>());
    value.rank = int(shape.size());
    for (int axis = 0; axis < value.rank; ++axis) {
      value.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
      if (value.shape[axis] != 1)
        value.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), axis));
    }
    return true;
  }
};

}  // namespace pybind11::detail

// Lets a kernel take a struct, whose fields have these types, from a (named) tuple.
#define SF_STRUCT(Name, ...)                            \
  namespace scanfuse {                                  \
  using Name##Caster = StructCaster<Name, __VA_ARGS__>; \
  }                                                     \
  template <>                                           \
  struct pybind11::detail::type_caster<scanfuse::Name> : scanfuse::Name##Caster {}

SF_STRUCT(ScanTensors, View, View, View, View, View, View, View, View, View, View, View, View);
SF_STRUCT(Walk, View, i64);
