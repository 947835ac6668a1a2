#include "rankwise/compare.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <string_view>
#include <utility>

#include "testing/assert_close/values.hpp"

namespace rankwise {
namespace {

std::string_view layout_name(const at::Tensor& tensor) {
  static const std::map<at::Layout, std::string_view> kNames{
      {at::kStrided, "torch.strided"},      {at::kSparse, "torch.sparse_coo"},    {at::kSparseCsr, "torch.sparse_csr"},
      {at::kSparseCsc, "torch.sparse_csc"}, {at::kSparseBsr, "torch.sparse_bsr"}, {at::kSparseBsc, "torch.sparse_bsc"}};
  if (!kNames.contains(tensor.layout())) {
    throw std::invalid_argument(c10::str("Unsupported tensor layout ", tensor.layout()));
  }
  return kNames.at(tensor.layout());
}

CompareResult attribute_mismatch(std::string message) {
  return {.close = false, .message = std::move(message), .cause = "attributes"};
}

/// Checks the attributes in PyTorch's order, and prints them as Python does.
CompareResult compare_attributes(const at::Tensor& actual, const at::Tensor& expected, const CompareOptions& options) {
  const auto differ = [&](std::string_view name, const auto& print) {
    return attribute_mismatch(
        fmt::format("The values for attribute '{}' do not match: {} != {}.", name, print(actual), print(expected)));
  };
  using Tensor = const at::Tensor&;
  if (actual.sizes() != expected.sizes()) {
    return differ("shape", [](Tensor tensor) { return c10::str("torch.Size(", tensor.sizes(), ")"); });
  }
  if (actual.is_quantized() != expected.is_quantized()) {
    return differ("is_quantized", [](Tensor tensor) { return tensor.is_quantized() ? "True" : "False"; });
  }
  if (actual.is_quantized() && actual.qscheme() != expected.qscheme()) {
    return differ("qscheme()", [](Tensor tensor) { return "torch." + c10::toString(tensor.qscheme()); });
  }
  if (actual.layout() != expected.layout()) {
    if (options.check_layout) {
      return differ("layout", layout_name);
    }
  } else if (options.check_stride && actual.layout() == at::kStrided && actual.strides() != expected.strides()) {
    return differ("stride()", [](Tensor tensor) {
      return fmt::format("({}{})", fmt::join(tensor.strides(), ", "), tensor.dim() == 1 ? "," : "");
    });
  }
  if (options.check_device && actual.device() != expected.device()) {
    return differ("device", [](Tensor tensor) { return tensor.device().str(); });
  }
  if (options.check_dtype && actual.scalar_type() != expected.scalar_type()) {
    return differ("dtype",
                  [](Tensor tensor) { return c10::str("torch.", c10::getDtypeNames(tensor.scalar_type()).first); });
  }
  return {};
}

/// A sparse tensor's strided components under PyTorch's names for them, the values last.
struct SparseComponents {
  std::string_view format;
  std::vector<std::pair<std::string_view, at::Tensor>> tensors;
};

SparseComponents components_of(const at::Tensor& tensor) {
  const at::Layout layout = tensor.layout();
  if (layout == at::kSparse) {
    return {"COO", {{"indices", tensor._indices()}, {"values", tensor._values()}}};
  }
  if (layout == at::kSparseCsr || layout == at::kSparseBsr) {
    return {
        layout == at::kSparseCsr ? "CSR" : "BSR",
        {{"crow_indices", tensor.crow_indices()}, {"col_indices", tensor.col_indices()}, {"values", tensor.values()}}};
  }
  return {
      layout == at::kSparseCsc ? "CSC" : "BSC",
      {{"ccol_indices", tensor.ccol_indices()}, {"row_indices", tensor.row_indices()}, {"values", tensor.values()}}};
}

CompareResult compare_sparse(const at::Tensor& actual, const at::Tensor& expected,
                             const testing::ValueOptions& options) {
  const SparseComponents actual_parts = components_of(actual);
  const SparseComponents expected_parts = components_of(expected);
  const auto differ = [&](std::string_view what, const auto& first, const auto& second) {
    return attribute_mismatch(
        fmt::format("The {} in sparse {} tensors does not match: {} != {}", what, actual_parts.format, first, second));
  };
  if (actual.is_sparse() && actual.sparse_dim() != expected.sparse_dim()) {
    return differ("number of sparse dimensions", actual.sparse_dim(), expected.sparse_dim());
  }
  if (actual._nnz() != expected._nnz()) {
    return differ("number of specified values", actual._nnz(), expected._nnz());
  }
  for (size_t i = 0; i < actual_parts.tensors.size(); ++i) {
    const auto& [name, first] = actual_parts.tensors[i];
    const at::Tensor& second = expected_parts.tensors[i].second;
    if (first.sizes() != second.sizes()) {  // The block sizes differ.
      return differ(fmt::format("shape of the {}", name), c10::str(first.sizes()), c10::str(second.sizes()));
    }
    testing::ValueOptions component_options = name == "values" ? options : testing::ValueOptions{.indices = true};
    component_options.identifier = fmt::format("Sparse {} {}", actual_parts.format, name);
    if (CompareResult result = testing::compare_values(first, second, component_options); !result) {
      return result;
    }
  }
  return {.count = actual.numel()};
}

testing::ValueOptions value_options(const at::Tensor& actual, const at::Tensor& expected,
                                    const CompareOptions& options) {
  testing::ValueOptions values = testing::default_options(actual.scalar_type(), expected.scalar_type());
  values.rtol = options.rtol.value_or(values.rtol);
  values.atol = options.atol.value_or(values.atol);
  values.equal_nan = options.equal_nan;
  if (actual.is_quantized()) {
    values.identifier = actual.dim() == 0 ? "Quantized scalars" : "Quantized tensor-likes";
  }
  return values;
}

void require_supported(const at::Tensor& tensor) {
  if (tensor.is_nested()) {
    throw std::invalid_argument("cannot compare a nested tensor in C++; compare the tensors that unbind() gives");
  }
  layout_name(tensor);
}

}  // namespace

CompareResult compare(const at::Tensor& actual, const at::Tensor& expected, const CompareOptions& options) {
  if (options.rtol.has_value() != options.atol.has_value()) {
    throw std::invalid_argument(fmt::format(
        "Both 'rtol' and 'atol' must be either specified or omitted, but got no {}.", options.rtol ? "atol" : "rtol"));
  }
  if (!actual.defined() || !expected.defined()) {
    return actual.defined() == expected.defined()
               ? CompareResult{}
               : attribute_mismatch(
                     fmt::format("Only the {} tensor is defined.", actual.defined() ? "actual" : "expected"));
  }
  require_supported(actual);
  require_supported(expected);
  if (CompareResult result = compare_attributes(actual, expected, options);
      !result || actual.is_meta() || expected.is_meta()) {
    return result;
  }

  const testing::ValueOptions values = value_options(actual, expected, options);
  if (actual.layout() == expected.layout() && actual.layout() != at::kStrided) {
    return compare_sparse(actual, expected, values);
  }
  const at::ScalarType type = testing::common_type(actual.scalar_type(), expected.scalar_type());
  if (testing::is_float8(type) && (values.rtol != 0 || values.atol != 0)) {
    return attribute_mismatch(
        fmt::format("Rtol={} and atol={} are not supported for bitwise comparison of low dimensional floats. "
                    "Please use rtol=0.0 and atol=0.0.",
                    values.rtol, values.atol));
  }
  // Promoted first, because to_dense sums the values that share an index.
  const auto strided = [&](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided ? tensor : tensor.to(type).to_dense();
  };
  return testing::compare_values(strided(actual), strided(expected), values);
}

void assert_close(const at::Tensor& actual, const at::Tensor& expected, const CompareOptions& options) {
  if (const CompareResult result = compare(actual, expected, options); !result) {
    throw NotCloseError(result.message);
  }
}

}  // namespace rankwise
