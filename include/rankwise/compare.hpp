#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// torch.testing.assert_close for C++, with a diagnosis of each mismatch. Link rankwise::testing.
namespace rankwise {

/// The arguments of torch.testing.assert_close, with its defaults.
struct CompareOptions {
  std::optional<double> rtol{};  ///< Give both tolerances or neither. The defaults depend on the dtypes.
  std::optional<double> atol{};
  bool equal_nan = false;
  bool check_device = true;
  bool check_dtype = true;
  bool check_layout = true;
  bool check_stride = false;
};

/// The result of a comparison. When `close`, only `count` is filled in.
struct CompareResult {
  bool close = true;
  std::string message{};  ///< PyTorch's own lines, then the diagnosis.
  std::string cause{};    ///< One word, such as "attributes", "scale" or "race". Later versions may add words.

  std::int64_t count = 0;  ///< Elements compared.
  std::int64_t mismatched = 0;

  // The greatest differences among the mismatched elements. A long double holds any 64-bit difference exactly.
  std::optional<long double> max_abs_diff{};
  std::vector<std::int64_t> max_abs_index{};
  std::optional<long double> max_rel_diff{};
  std::vector<std::int64_t> max_rel_index{};

  std::optional<double> error{};  ///< The norm of the finite differences, divided by the norm of `expected`.

  // Each is enough to pass with the other tolerance unchanged. Empty if no value is enough.
  std::optional<double> passing_atol{};
  std::optional<double> passing_rtol{};

  explicit operator bool() const { return close; }
};

/// `what()` is the result's message.
class NotCloseError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Decides as torch.testing.assert_close does, and explains a mismatch. An undefined tensor counts as Python's None.
///
/// Thread-safe. Keeps no reference to the tensors, and reads those on an accelerator after the current stream's work.
/// Throws std::invalid_argument for a lone or negative tolerance and for a tensor whose values cannot be read, and lets
/// c10::Error through.
[[nodiscard]] CompareResult compare(const at::Tensor& actual, const at::Tensor& expected,
                                    const CompareOptions& options = {});

/// As `compare`, but throws NotCloseError unless the tensors are close.
void assert_close(const at::Tensor& actual, const at::Tensor& expected, const CompareOptions& options = {});

}  // namespace rankwise
