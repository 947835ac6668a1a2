#include "check/record/norm_rounding.hpp"

#include <cmath>

#include "check/record/tuning.hpp"

namespace rankwise::check {

LongSum long_sum(std::string_view name, const at::Tensor& input, c10::ArrayRef<const c10::IValue> arguments) {
  if (!input.is_cpu() || input.scalar_type() != at::kFloat || input.numel() < tuning::kMinLongSumTerms ||
      arguments.size() < 2) {
    return {};
  }
  const c10::IValue& second = arguments[1];
  const bool is_rooted = name.ends_with("norm");
  const bool adds_squares = name.ends_with("dot")
                                ? second.isTensor() && second.toTensor().is_alias_of(input)
                                : (is_rooted || name.ends_with("powsum")) &&
                                      (second.isNone() || (second.isScalar() && second.toScalar().equal(2)));
  // ATen's sum adds in a tree, so it is exact to a rounding unit or two.
  return adds_squares ? LongSum{input.numel(), input.square().sum().item<double>(), is_rooted} : LongSum{};
}

void NormRounding::add(const LongSum& exact, const at::Tensor& result) {
  if (exact.terms == 0 || result.numel() != 1) {
    return;
  }
  const double power = exact.is_rooted ? 2 : 1;
  const double excess = std::pow(result.item<double>(), power) - exact.value;
  // No order of summation has a larger error than this bound, so a faulty kernel is not excused.
  if (std::abs(excess) < static_cast<double>(exact.terms) * tensor::unit_roundoff(tensor::DType::kF32) * exact.value) {
    exact_ += exact.value;
    excess_ += excess;
  }
  if (adds_noise_) {
    result.variable_data().mul_(std::pow(1 + (tuning::kNormNoiseShare * given_error_.value_or(error())), 2 / power));
  }
}

}  // namespace rankwise::check
