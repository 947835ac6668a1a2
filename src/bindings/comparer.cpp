#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>
#include <string>

#include "testing/assert_close/values.hpp"

namespace py = pybind11;

// The C++ side of rankwise.assert_close and rankwise.compare.
namespace rankwise {
namespace {

/// False for tensors that only PyTorch's own operators can read, such as wrapper subclasses and packed dtypes.
bool is_readable(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrapped({c10::DispatchKey::Python, c10::DispatchKey::FuncTorchGradWrapper,
                                          c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched});
  return !tensor.key_set().has_any(kWrapped) && !tensor.is_nested() &&
         (tensor.is_quantized() || tensor::dtype_of(tensor.scalar_type()));
}

/// The fields of Python's CompareResult.
py::dict fields_of(const CompareResult& result, bool integers) {
  py::dict fields(py::arg("message") = result.message, py::arg("cause") = result.cause, py::arg("count") = result.count,
                  py::arg("mismatched") = result.mismatched, py::arg("error") = result.error,
                  py::arg("passing_atol") = result.passing_atol, py::arg("passing_rtol") = result.passing_rtol);
  if (result.mismatched > 0) {
    fields["max_abs_diff"] = integers ? py::cast(static_cast<std::uint64_t>(*result.max_abs_diff))
                                      : py::cast(static_cast<double>(*result.max_abs_diff));
    fields["max_abs_index"] = py::tuple(py::cast(result.max_abs_index));
    fields["max_rel_diff"] = static_cast<double>(*result.max_rel_diff);
    fields["max_rel_index"] = py::tuple(py::cast(result.max_rel_index));
  }
  return fields;
}

py::object mismatch_of(const at::Tensor& actual, const at::Tensor& expected, const testing::ValueOptions& options) {
  // Taking the GIL back from a busy thread costs milliseconds, far more than a small comparison on the host.
  constexpr std::int64_t kMaxElementsWithGil = 1 << 16;
  std::optional<py::gil_scoped_release> released;
  if (actual.numel() > kMaxElementsWithGil || !actual.is_cpu() || !expected.is_cpu()) {
    released.emplace();
  }
  const CompareResult result = testing::compare_values(actual, expected, options);
  released.reset();
  if (result) {
    return py::none();
  }
  const at::ScalarType type = testing::common_type(actual.scalar_type(), expected.scalar_type());
  return fields_of(result, at::isIntegralType(type, /*includeBool=*/true));
}

bool is_plain(const at::Tensor& tensor) {
  return is_readable(tensor) && !tensor.is_meta() && tensor.layout() == at::kStrided && !tensor.is_quantized() &&
         !testing::is_float8(tensor.scalar_type());
}

/// Empty unless `number` is a valid tolerance of a built-in type.
std::optional<double> tolerance_of(py::handle number) {
  if (PyFloat_CheckExact(number.ptr()) == 0 && PyLong_CheckExact(number.ptr()) == 0) {
    return std::nullopt;
  }
  const double value = PyFloat_AsDouble(number.ptr());
  PyErr_Clear();  // An int beyond any double gave -1.
  return value >= 0 ? std::optional(value) : std::nullopt;
}

/// A tolerance as PyTorch's message prints it, so that the int 0 stays "0". Empty for a float.
std::string text_of(py::handle tolerance) {
  return PyFloat_CheckExact(tolerance.ptr()) != 0 ? "" : std::string(py::str("{}").format(tolerance));
}

/// The fast path, for plain tensors that pass all of PyTorch's attribute checks. Returns None if they are close,
/// the result's fields if not, and NotImplemented for any other call.
py::object compare_plain(py::handle actual, py::handle expected, py::handle allow_subclasses, py::handle rtol,
                         py::handle atol, py::handle equal_nan, py::handle check_stride) {
  const auto declined = [] { return py::reinterpret_borrow<py::object>(Py_NotImplemented); };
  if (!THPVariable_CheckExact(actual.ptr()) || !THPVariable_CheckExact(expected.ptr()) ||
      (Py_TYPE(actual.ptr()) != Py_TYPE(expected.ptr()) && allow_subclasses.ptr() != Py_True) ||
      PyBool_Check(equal_nan.ptr()) == 0) {
    return declined();
  }
  const at::Tensor& actual_tensor = THPVariable_Unpack(actual.ptr());
  const at::Tensor& expected_tensor = THPVariable_Unpack(expected.ptr());
  if (!is_plain(actual_tensor) || !is_plain(expected_tensor) || actual_tensor.device() != expected_tensor.device() ||
      actual_tensor.scalar_type() != expected_tensor.scalar_type() ||
      actual_tensor.sizes() != expected_tensor.sizes() ||
      (check_stride.ptr() != Py_False && actual_tensor.strides() != expected_tensor.strides())) {
    return declined();
  }
  testing::ValueOptions options = testing::default_options(actual_tensor.scalar_type(), expected_tensor.scalar_type());
  options.equal_nan = equal_nan.ptr() == Py_True;
  if (!rtol.is_none() || !atol.is_none()) {
    const std::optional<double> relative = tolerance_of(rtol);
    const std::optional<double> absolute = tolerance_of(atol);
    if (!relative || !absolute) {
      return declined();
    }
    options.rtol = *relative;
    options.atol = *absolute;
    options.rtol_text = text_of(rtol);
    options.atol_text = text_of(atol);
  }
  return mismatch_of(actual_tensor, expected_tensor, options);
}

py::object compare_strided(const at::Tensor& actual, const at::Tensor& expected, py::handle rtol, py::handle atol,
                           bool equal_nan, const std::string& identifier, bool indices) {
  return mismatch_of(actual, expected,
                     {.rtol = rtol.cast<double>(),
                      .atol = atol.cast<double>(),
                      .equal_nan = equal_nan,
                      .identifier = identifier,
                      .indices = indices,
                      .rtol_text = text_of(rtol),
                      .atol_text = text_of(atol)});
}

}  // namespace
}  // namespace rankwise

PYBIND11_MODULE(_comparer, module) {
  // The general path turns every unexpected exception into a RuntimeError, as PyTorch does. The fast path must agree.
  py::register_local_exception<std::invalid_argument>(module, "Error", PyExc_RuntimeError);
  module.def("is_readable", &rankwise::is_readable);
  module.def("compare_plain", &rankwise::compare_plain);
  module.def("compare_values", &rankwise::compare_strided);
}
