#include "tensor/diagnose/python_repr.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

namespace rankwise::tensor {
namespace {

// fmt and Python agree on the shortest digits and on where exponents begin, but Python gives NaN no sign.
std::string shortest(double value) { return std::isnan(value) ? "nan" : fmt::format("{}", value); }

std::string python_complex(double real, double imaginary) {
  std::string tail = shortest(imaginary) + "j";
  if (real == 0 && !std::signbit(real)) {
    return tail;
  }
  return fmt::format("({}{}{})", shortest(real), tail.starts_with('-') ? "" : "+", tail);
}

}  // namespace

std::string python_float(double value) {
  const std::string text = shortest(value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string python_item(DType dtype, const Value& value) {
  if (is_complex(dtype)) {
    return python_complex(static_cast<double>(value.real()), static_cast<double>(value.imag()));
  }
  if (is_floating(dtype)) {
    return python_float(static_cast<double>(value.real()));
  }
  if (dtype == DType::kBool) {
    return value.real() != 0 ? "True" : "False";
  }
  return fmt::format("{}{}", value.real() < 0 ? "-" : "", static_cast<std::uint64_t>(std::abs(value.real())));
}

std::string python_tuple(const Shape& position) {
  return fmt::format("({}{})", fmt::join(position, ", "), position.size() == 1 ? "," : "");
}

}  // namespace rankwise::tensor
