#pragma once

#include <optional>
#include <string>
#include <vector>

#include "report/cause.hpp"
#include "tensor/compare/closeness.hpp"
#include "tensor/diagnose/probe.hpp"

namespace rankwise::tensor {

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

/// What is known of two tensors that differ. It refers to its arguments, and lives only within Inquiry::examine.
struct Evidence {
  Evidence(const TensorSource& actual_source, const TensorSource& expected_source, const Mismatch& found);

  /// The magnitude that an element's rounding error goes with: a small result is often a sum of ordinary terms.
  [[nodiscard]] long double scale_of(const Element& element) const;

  [[nodiscard]] bool is_gross(const Element& element) const { return error_of(element) > noise * scale_of(element); }

  /// ", judging by 32 samples", or nothing if `checked` is every wrong element.
  [[nodiscard]] std::string basis(size_t checked) const;

  const Mismatch& mismatch;
  DType dtype;
  const Shape& shape;
  Probe actual;
  Probe expected;

  double unit = 0;          ///< The dtype's unit roundoff.
  double noise = 0;         ///< The greatest relative error that rounding in the dtype plausibly adds up to.
  long double typical = 0;  ///< The magnitude of an ordinary expected element.

  Elements survey;  ///< Finite elements from all over the tensors, wrong or not.
  Elements wrong;   ///< The finite samples, with the first wrong element and the worst, by index.
  Elements gross;   ///< Those of `wrong` whose error is beyond `noise`.
};

}  // namespace rankwise::tensor
