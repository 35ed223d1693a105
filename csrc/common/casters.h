// Turns Python arguments into views and argument structs, without any header of torch's. It must be
// included before the kernels are declared.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <sstream>
#include <type_traits>
#include <vector>

#define SF_KERNEL(Result, name, ...) \
  Result name(__VA_ARGS__);          \
  static const Export export_##name { #name, &name }

#include "common/view.h"

namespace scanfuse {

namespace py = pybind11;

struct Export {
  static inline std::vector<std::function<void(py::module_&)>> all;

  template <class Function>
  Export(const char* name, Function function) {
    all.push_back([=](py::module_& module) {
      module.def(name, function, py::call_guard<py::gil_scoped_release>());
    });
  }
};

struct TensorProtocol {
  py::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"};
  py::dict types;
};

// Filled when the module is imported, and never freed, as it would outlive the interpreter.
inline TensorProtocol* tensor_protocol = nullptr;

inline void export_kernels(py::module_& module) {
  for (const auto& add_to : Export::all) add_to(module);
  tensor_protocol = new TensorProtocol;
  const py::module_ torch = py::module_::import("torch");
  int code = 0;
  for (const char* name : {"float32", "bfloat16", "float16", "int64", "int32"})
    tensor_protocol->types[torch.attr(name)] = code++;
}

// "a, b" as Python strings, which are never freed either.
inline std::vector<py::handle> interned_names(const char* list) {
  std::vector<py::handle> names;
  std::istringstream words(list);
  for (std::string name; std::getline(words >> std::ws, name, ',');)
    names.push_back(PyUnicode_InternFromString(name.c_str()));
  return names;
}

}  // namespace scanfuse

namespace pybind11::detail {

template <>
struct type_caster<scanfuse::View> {
  PYBIND11_TYPE_CASTER(scanfuse::View, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    value = {};
    if (tensor.is_none()) return true;
    const auto& names = *scanfuse::tensor_protocol;
    // A replay gives what would be asked of a tensor.
    const tuple facts = PyTuple_Check(tensor.ptr())
                            ? reinterpret_borrow<tuple>(tensor)
                            : make_tuple(tensor.attr(names.data_ptr)(), tensor.attr(names.dtype),
                                         tensor.attr(names.shape), tensor.attr(names.stride)());
    const tuple shape = facts[2], stride = facts[3];
    if (shape.size() < 1 || shape.size() > scanfuse::View::kMaxRank) return false;
    value.data = reinterpret_cast<char*>(facts[0].cast<std::uintptr_t>());
    value.type = scanfuse::DType(names.types[facts[1]].cast<int>());
    value.rank = int(shape.size());
    for (int axis = 0; axis < value.rank; ++axis) {
      value.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
      if (value.shape[axis] != 1)
        value.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), axis));
    }
    return true;
  }
};

// Fills a struct that has SF_FIELDS from the attributes of the same names.
template <class Struct>
struct type_caster<Struct, std::void_t<decltype(Struct::kFieldNames)>> {
  PYBIND11_TYPE_CASTER(Struct, const_name("NamedTuple"));

  bool load(handle source, bool) {
    static const auto names = scanfuse::interned_names(Struct::kFieldNames);
    auto name = names.begin();
    value.visit_fields([&](auto&... fields) {
      ((fields = source.attr(*name++).template cast<std::decay_t<decltype(fields)>>()), ...);
    });
    return true;
  }
};

}  // namespace pybind11::detail
