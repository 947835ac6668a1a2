#pragma once

#include <optional>
#include <string>
#include <vector>

#include "report/report.hpp"
#include "tensor/compare/closeness.hpp"

// Compares two tensors element by element, and says what their difference looks like.
namespace rankwise::tensor {

struct Diagnosis {
  Mismatch mismatch;
  /// kNone if the tensors are close. kRounding means only that the error is consistent with rounding.
  report::Cause cause = report::Cause::kNone;
  std::string summary;          ///< One line: the cause in words.
  std::optional<double> error;  ///< The norm of the finite differences over the expected tensor's. May be infinite.
  /// Each is enough to pass with the other tolerance unchanged, and is rounded up to two digits.
  std::optional<double> passing_atol;
  std::optional<double> passing_rtol;
  std::vector<report::Detail> details;  ///< The lines after the summary, such as "where", "size" and "passes".
};

/// Compares two tensors of one shape and dtype, and explains a mismatch. `always_reread` is as in MismatchOptions.
Diagnosis diagnose(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance,
                   bool always_reread = false);

/// What torch.testing.assert_close would say of a mismatch, letter for letter, then a blank line and the diagnosis.
/// `identifier` replaces "Tensor-likes" or "Scalars" unless it is empty. `rtol_text` and `atol_text` likewise replace
/// the tolerances, which are printed as Python's floats: PyTorch prints one that was given as an int without ".0".
std::string describe_mismatch(const Diagnosis& diagnosis, DType dtype, const Shape& shape, const Tolerance& tolerance,
                              const std::string& identifier = "", const std::string& rtol_text = "",
                              const std::string& atol_text = "");

}  // namespace rankwise::tensor
