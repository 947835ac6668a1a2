#include "operators/judge/cancellation.hpp"

#include "operators/judge/elements.hpp"

namespace rankwise::operators {
namespace {

double typical_of(const at::Tensor& values) {
  const at::Tensor wide = widened(values, /*keeps_order=*/true);
  return typical_size(numbers_of(wide));
}

// As 1 + erf(x) does for negative x. In a backward pass, the first input is the gradient that multiplies the
// difference.
void allow_rounding_of_input(const Call& call, double unit, const at::Tensor& rounding) {
  const at::Tensor& input = call.operands.front().values;
  rounding.clamp_min_(
      unit * std::max(typical_of(input), call.traits->family.find("backward") != std::string::npos ? 0.0 : 1.0));
  if (input.sizes() == rounding.sizes()) {
    rounding.clamp_min_(widened(input).abs_().nan_to_num_(0, 0, 0).mul_(unit));
  }
}

// A kernel may normalise as (x * rstd - mean * rstd) * weight.
void allow_normalising(const Call& call, const at::Tensor& rstd, double unit, const at::Tensor& rounding) {
  const auto weight = std::ranges::find(call.operands, "weight", &Operand::name);
  rounding.clamp_min_(unit * typical_of(call.operands.front().values) * typical_of(rstd) *
                      (weight == call.operands.end() ? 1 : typical_of(weight->values)));
}

// Euclidean distances are the roots of x * x + y * y - 2 * x * y.
void allow_expanded_square(const Call& call, double unit, const WrongOutput& result) {
  const auto squares = [&](size_t i) { return widened(call.operands.at(i).values).square_().sum(-1); };
  const at::Tensor error = squares(0).unsqueeze(-1).add(squares(1).unsqueeze(-2)).mul_(unit);
  result.rounding.clamp_min_(error.div(result.expected.maximum(error.sqrt())).nan_to_num_(0, 0, 0));
}

}  // namespace

void allow_cancellation(const Call& call, const Outputs& expected, double unit, const WrongOutput& result) {
  const std::string& family = call.traits->family;
  if (unit == 0) {
    return;
  }
  if (call.traits->cancels) {
    allow_rounding_of_input(call, unit, result.rounding);
  } else if (family.find("_norm") != std::string::npos && !family.ends_with("backward") &&
             result.output.position == 0) {
    const auto rstd = std::ranges::find(expected, 2, &Output::position);
    if (rstd != expected.end() && rstd->tensor.defined()) {
      allow_normalising(call, rstd->tensor, unit, result.rounding);
    }
  } else if (family == "_euclidean_dist" || (family == "_cdist_forward" && call.argument("p").toDouble() == 2)) {
    allow_expanded_square(call, unit, result);
  } else if (family == "histc" && unit > tuning::kFloat32Unit) {
    result.rounding.clamp_min_(1);  // In 16 bits, a bin may be narrower than the rounding of its edges.
  }
}

}  // namespace rankwise::operators
