#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "report/cause.hpp"
#include "tensor/compare/closeness.hpp"
#include "tensor/source.hpp"

// The samples and statistics of a mismatch on which the detectors of patterns work.
namespace rankwise::tensor {

/// Reads a bounded number of single elements, since each read may be a system call or a copy from a device.
class ElementReader {
 public:
  explicit ElementReader(const TensorSource& source);

  /// The element at a row-major index, or nothing once the budget of reads is spent.
  std::optional<Value> at(std::int64_t index);

  /// Up to `most` elements from `index` on, as far as the end of its row. This does not count against the budget.
  [[nodiscard]] std::vector<Value> run(std::int64_t index, std::int64_t most) const;

 private:
  const TensorSource& source_;
  std::vector<std::byte> buffer_;
  const std::byte* whole_ = nullptr;  ///< A small tensor is read once.
  std::unordered_map<std::int64_t, Value> seen_;
};

using Elements = std::vector<Element>;

/// A cause that the evidence supports, as in Diagnosis.
struct Pattern {
  report::Cause cause = report::Cause::kNone;
  std::string summary;
};

inline long double magnitude(const Value& value) {
  return value.imag() == 0 ? std::abs(value.real()) : std::abs(value);
}

inline long double error_of(const Element& element) { return magnitude(element.actual - element.expected); }

/// How many different values one side of `elements` holds. None may be NaN.
size_t count_distinct(const Elements& elements, Value Element::* side);

/// The root mean square distance of one side of `elements` from its mean.
long double deviation_of(const Elements& elements, Value Element::* side);

/// The norm of the finite differences over the expected tensor's, unless the sums cannot tell.
std::optional<double> relative_error(const Mismatch& mismatch);

/// Refers to its arguments, so it is valid only within MismatchOptions::on_mismatch.
struct Evidence {
  Evidence(const TensorSource& actual_source, const TensorSource& expected_source, const Mismatch& found);

  /// The magnitude with which an element's rounding error scales. A small result is often a sum of ordinary terms.
  [[nodiscard]] long double scale_of(const Element& element) const;

  [[nodiscard]] bool is_large(const Element& element) const { return error_of(element) > noise * scale_of(element); }

  /// ", judging by 32 samples", or nothing if `checked` is every wrong element.
  [[nodiscard]] std::string sample_note(size_t checked) const;

  const Mismatch& mismatch;
  DType dtype;
  const Shape& shape;
  ElementReader actual;
  ElementReader expected;
  std::string actual_name = "actual";  ///< What summaries call each tensor.
  std::string expected_name = "expected";

  double unit = 0;          ///< The dtype's unit roundoff.
  double noise = 0;         ///< The greatest relative error that rounding in the dtype plausibly adds up to.
  long double typical = 0;  ///< The magnitude of an ordinary expected element.

  Elements uniform;  ///< Finite elements from all over the tensors, wrong or not.
  Elements wrong;    ///< The finite wrong samples, including the first and the worst, sorted by index.
  Elements large;    ///< The elements of `wrong` whose error is beyond `noise`.
};

}  // namespace rankwise::tensor
