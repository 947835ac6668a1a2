#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "tensor/diagnose/diagnosis.hpp"
#include "tensor/diagnose/python_repr.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

/// What follows each difference: " (up to 1e-05 allowed)", or nothing when equality was asked for.
struct Allowances {
  std::string absolute;
  std::string relative;
};

std::string allowance(double tolerance, const std::string& text) {
  return fmt::format(" (up to {} allowed)", text.empty() ? python_float(tolerance) : text);
}

std::string describe_difference(DType dtype, long double difference) {
  return python_item(unit_roundoff(dtype) > 0 ? DType::kF64 : DType::kU64, difference);
}

// PyTorch leaves scalars to Python, whose floats are doubles and whose integers are exact.
std::string scalar_lines(const Element& element, DType dtype, const Allowances& allowed) {
  long double absolute = std::abs(element.actual.real() - element.expected.real());
  auto relative = static_cast<double>(absolute / std::abs(element.expected.real()));
  if (unit_roundoff(dtype) > 0) {
    const std::complex<double> expected(element.expected);
    const double difference = std::abs(std::complex<double>(element.actual) - expected);
    absolute = difference;
    relative = difference / std::abs(expected);
  }
  if (element.expected == Value{}) {
    relative = std::numeric_limits<double>::infinity();
  }
  return fmt::format("Expected {} but got {}.\nAbsolute difference: {}{}\nRelative difference: {}{}",
                     python_item(dtype, element.expected), python_item(dtype, element.actual),
                     describe_difference(dtype, absolute), allowed.absolute, python_float(relative), allowed.relative);
}

std::string tensor_lines(const Mismatch& mismatch, DType dtype, const Shape& shape, bool bitwise,
                         const Allowances& allowed) {
  const auto at = [&](std::int64_t index) { return python_tuple(unravel(index, shape)); };
  const double share = static_cast<double>(mismatch.wrong) / static_cast<double>(mismatch.count);
  const std::string count =
      fmt::format("Mismatched elements: {} / {} ({:.1f}%)", mismatch.wrong, mismatch.count, share * 100);
  if (bitwise) {
    return fmt::format("{}\nThe first mismatched element is at index {}.", count, at(mismatch.first));
  }
  return fmt::format(
      "{}\nGreatest absolute difference: {} at index {}{}\nGreatest relative difference: {} at index {}{}", count,
      describe_difference(dtype, mismatch.absolute.value), at(mismatch.absolute.index), allowed.absolute,
      python_float(static_cast<double>(mismatch.relative.value)), at(mismatch.relative.index), allowed.relative);
}

}  // namespace

std::string describe_mismatch(const Diagnosis& diagnosis, DType dtype, const Shape& shape, const Tolerance& tolerance,
                              const std::string& identifier, const std::string& rtol_text,
                              const std::string& atol_text) {
  const Mismatch& mismatch = diagnosis.mismatch;
  if (mismatch.close()) {
    return "";
  }
  const bool equality = tolerance.rtol == 0 && tolerance.atol == 0;
  const bool bitwise = !shape.empty() && is_floating(dtype) && size_of(dtype) == 1;
  const char* subject = shape.empty() ? "Scalars" : "Tensor-likes";
  const char* wanted = equality ? "equal" : "close";
  std::string text =
      fmt::format("{} are not {}!\n", identifier.empty() ? subject : identifier, bitwise ? "'equal'" : wanted);

  if (mismatch.wrong > 0) {
    const Allowances allowed =
        equality ? Allowances{}
                 : Allowances{allowance(tolerance.atol, atol_text), allowance(tolerance.rtol, rtol_text)};
    text += fmt::format("\n{}\n", shape.empty() ? scalar_lines(mismatch.samples.at(0), dtype, allowed)
                                                : tensor_lines(mismatch, dtype, shape, bitwise, allowed));
  }

  // Lines are not wrapped, because tests match the text of an exception against patterns.
  text += fmt::format("\n  {:9} {}: {}", "cause", report::to_string(diagnosis.cause), diagnosis.summary);
  for (const report::Detail& detail : diagnosis.details) {
    text += fmt::format("\n  {:9} {}", detail.label, detail.text);
  }
  return text;
}

}  // namespace rankwise::tensor
