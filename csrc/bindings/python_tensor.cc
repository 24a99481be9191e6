#include "bindings/python_tensor.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <charconv>
#include <optional>
#include <unordered_set>

#include "bindings/python.h"
#include "third_party/dlpack/dlpack.h"

namespace py = pybind11;

namespace paddle_tune {
namespace {

void set_dtype(Tensor& tensor, const std::string& name) {
  tensor.dtype = dtype_named(name);
  if (tensor.dtype != DType::kOther) return;
  static std::unordered_set<std::string> names;  // A view outlives the caller's string.
  tensor.other_dtype = *names.insert(name).first;
}

std::string dtype_name(DLDataType dtype) {
  if (dtype.lanes != 1) return "a vector type";
  const std::string bits = std::to_string(dtype.bits);
  constexpr std::pair<DLDataTypeCode, const char*> kSized[] = {{kDLInt, "int"},
                                                               {kDLUInt, "uint"},
                                                               {kDLFloat, "float"},
                                                               {kDLBfloat, "bfloat"},
                                                               {kDLComplex, "complex"}};
  constexpr std::pair<DLDataTypeCode, const char*> kNamed[] = {
      {kDLFloat8_e4m3fn, "float8_e4m3fn"},
      {kDLFloat8_e4m3fnuz, "float8_e4m3fnuz"},
      {kDLFloat8_e5m2, "float8_e5m2"},
      {kDLFloat8_e8m0fnu, "float8_e8m0fnu"},
      {kDLBool, "bool"}};
  for (const auto& [code, name] : kSized) {
    if (code == dtype.code) return name + bits;
  }
  for (const auto& [code, name] : kNamed) {
    if (code == dtype.code) return name;
  }
  return "DLPack type " + std::to_string(dtype.code);
}

std::string dtype_name(const py::dtype& dtype) {
  if (dtype.byteorder() == '>') return py::str(dtype);
  // Both long and long long are int64.
  if (dtype.kind() == 'i') return "int" + std::to_string(8 * dtype.itemsize());
  return py::str(dtype.attr("type").attr("__name__"));
}

// By the first number in a name such as "float64" or "float8_e5m2"; 0 if that does not say.
int64_t bytes_named(const std::string& dtype) {
  if (dtype == "bool") return 1;
  int bits = 0;
  const size_t first = std::min(dtype.find_first_of("123456789"), dtype.size());
  std::from_chars(dtype.data() + first, dtype.data() + dtype.size(), bits);
  return bits % 8 == 0 ? bits / 8 : 0;
}

bool is_on_gpu(int device_type, const char* name) {
  if (device_type == kDLCUDA || device_type == kDLCUDAManaged) return true;
  if (device_type == kDLCPU || device_type == kDLCUDAHost) return false;
  fail(name, " is on DLPack device type ", device_type, ", but must be on the CPU or a CUDA GPU");
}

PyTensor view_of_dltensor(const DLTensor& source, py::object owner, const char* name) {
  PyTensor view{{}, std::move(owner)};
  view.tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  set_dtype(view.tensor, dtype_name(source.dtype));
  const int bits = source.dtype.bits * source.dtype.lanes;
  view.tensor.other_bytes = bits % 8 == 0 ? bits / 8 : 0;
  view.tensor.shape = Shape(source.shape, source.ndim);
  if (source.strides) view.tensor.strides = Shape(source.strides, source.ndim);
  if (is_on_gpu(source.device.device_type, name)) view.tensor.device = source.device.device_id;
  return view;
}

// DLPack's C functions, which torch has from 2.10 on, run no Python code.
DLPackDLTensorFromPyObjectNoSync exchange_function(py::handle object) {
  static const py::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const py::object capsule = py::getattr(py::type::handle_of(object), attribute, py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* const api = py::capsule(capsule).get_pointer<DLPackExchangeAPI>();
  return api->header.version.major == DLPACK_MAJOR_VERSION ? api->dltensor_from_py_object_no_sync
                                                           : nullptr;
}

PyTensor view_of_capsule(py::handle object, const char* name) {
  const bool on_gpu = is_on_gpu(py::int_(py::tuple(object.attr("__dlpack_device__")())[0]), name);
  // The caller orders the streams: -1 has the producer add no wait, which would break a capture.
  // The capsule is left unconsumed, so it frees the tensor when it goes.
  const py::object export_tensor = object.attr("__dlpack__");
  const py::object capsule = on_gpu ? export_tensor(py::arg("stream") = -1) : export_tensor();
  const void* const source = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (!source) throw py::error_already_set();
  return view_of_dltensor(static_cast<const DLManagedTensor*>(source)->dl_tensor, capsule, name);
}

// NumPy's own DLPack export refuses the types of ml_dtypes.
PyTensor view_of_array(const py::array& array, const char* name) {
  PyTensor view{{}, array, !array.writeable()};
  view.tensor.data = const_cast<void*>(array.data());
  const py::dtype dtype = array.dtype();
  set_dtype(view.tensor, dtype_name(dtype));
  constexpr int kHoldsReferences = 1;  // NumPy's flag for Python objects, which cannot be copied.
  view.tensor.other_bytes = dtype.flags() & kHoldsReferences ? 0 : array.itemsize();
  const int64_t element_bytes = std::max<int64_t>(array.itemsize(), 1);
  for (int axis = 0; axis < array.ndim(); ++axis) {
    if (array.strides(axis) % element_bytes != 0) {
      fail(name, " has strides that are not whole elements; pass a copy of it");
    }
    view.tensor.shape.push_back(array.shape(axis));
    view.tensor.strides.push_back(array.strides(axis) / element_bytes);
  }
  return view;
}

PyTensor view_of_memory(uintptr_t pointer, const std::string& dtype,
                        const std::vector<int64_t>& shape,
                        const std::optional<std::vector<int64_t>>& strides, int device,
                        py::object owner) {
  PyTensor view{{}, std::move(owner)};
  Tensor& tensor = view.tensor;
  tensor.data = reinterpret_cast<void*>(pointer);
  set_dtype(tensor, dtype);
  tensor.other_bytes = bytes_named(dtype);
  tensor.shape = shape;
  if (tensor.shape.elements() < 0) fail("the shape ", tensor.shape, " has a negative size");
  if (strides) tensor.strides = *strides;
  if (strides && strides->size() != shape.size()) {
    fail("the strides ", tensor.strides, " do not fit the shape ", tensor.shape);
  }
  if (device < kCpu) fail("device is ", device, ", but must be -1 (the CPU) or a CUDA ordinal");
  tensor.device = device;
  return view;
}

py::tuple strides_of(const PyTensor& view) {
  py::tuple strides(view.tensor.shape.rank());
  for (size_t axis = 0; axis < strides.size(); ++axis) strides[axis] = view.tensor.stride(axis);
  return strides;
}

}  // namespace

PyTensor view_of(py::handle object, const char* name) {
  static const py::handle view_type = py::type::of<PyTensor>().release();
  if (py::type::handle_of(object).is(view_type)) return object.cast<const PyTensor&>();
  if (PyObject_CheckBuffer(object.ptr()) && py::isinstance<py::array>(object)) {
    return view_of_array(py::reinterpret_borrow<py::array>(object), name);
  }
  if (const auto exchange = exchange_function(object)) {
    DLTensor source;
    if (exchange(object.ptr(), &source) != 0) throw py::error_already_set();
    return view_of_dltensor(source, py::reinterpret_borrow<py::object>(object), name);
  }
  if (py::hasattr(object, "__dlpack__")) return view_of_capsule(object, name);
  fail<TypeError>(name, " is of type ", Py_TYPE(object.ptr())->tp_name, ", but must be a tensor");
}

void bind_tensor(py::module_& module) {
  using namespace py::literals;
  py::class_<PyTensor>(module, "Tensor", py::is_final())
      .def(py::init(&view_of_memory), "pointer"_a, "dtype"_a, "shape"_a, "strides"_a = py::none(),
           "device"_a = kCpu, "owner"_a = py::none())
      .def_property_readonly(
          "pointer",
          [](const PyTensor& view) { return reinterpret_cast<uintptr_t>(view.tensor.data); })
      .def_property_readonly("dtype", [](const PyTensor& view) { return view.tensor.dtype_name(); })
      .def_property_readonly(
          "shape",
          [](const PyTensor& view) { return py::tuple(py::cast(view.tensor.shape.to_vector())); })
      .def_property_readonly("strides", &strides_of)
      .def_property_readonly("device", [](const PyTensor& view) { return view.tensor.device; });
  module.def("view", [](py::handle tensor) { return view_of(tensor); }, "tensor"_a);
}

}  // namespace paddle_tune
