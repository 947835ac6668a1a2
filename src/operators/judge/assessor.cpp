#include "operators/judge/assessor.hpp"

#include <algorithm>

#include "operators/judge/cancellation.hpp"
#include "operators/judge/elements.hpp"
#include "operators/judge/free_choices.hpp"
#include "operators/judge/limits.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::operators {
namespace {

constexpr int kRoundedNumberVariants = 2;

double unit_roundoff(const at::Tensor& tensor) {
  return tensor::unit_roundoff(tensor::dtype_of(tensor.scalar_type()).value());
}

// A result may be flushed to zero below the first, and overflows above the second.
std::pair<double, double> range_of(at::ScalarType type) {
  type = c10::toRealValueType(type);
  if (type == at::kHalf) {
    return {0x1p-24, 65504};
  }
  if (c10::isFloat8Type(type)) {
    return {0x1p-9, 240};
  }
  return type == at::kDouble ? std::pair(0x1p-1022, 0x1.fp1023) : std::pair(0x1p-126, 0x1.fep127);
}

// The coarsest dtype that the kernel computes with. A float8 input is only read.
at::ScalarType working_dtype(const Call& call, const Outputs& actual) {
  if (call.operands.empty() && actual.size() == 1 && at::isReducedFloatingType(actual[0].tensor.scalar_type()) &&
      !c10::isFloat8Type(actual[0].tensor.scalar_type())) {
    return actual[0].tensor.scalar_type();
  }
  const auto unit = [](const Operand& operand) {
    return operand.is_number || c10::isFloat8Type(operand.values.scalar_type()) ? 0 : unit_roundoff(operand.values);
  };
  const auto coarsest = std::ranges::max_element(call.operands, {}, unit);
  return coarsest == call.operands.end() || unit(*coarsest) == 0 ? at::kDouble
                                                                 : c10::toRealValueType(coarsest->values.scalar_type());
}

struct InputRange {
  bool has_non_finite = false;
  bool has_extremes = false;  ///< A sound kernel's intermediate results may overflow or underflow.
};

InputRange range_of_inputs(const Call& call) {
  InputRange range;
  for (const Operand& operand : call.operands) {
    const Extent extent = extent_of(operand.values);
    const double largest = extent.largest;
    range.has_non_finite |= !extent.is_finite;
    const bool is_result = call.op.schema().arguments()[operand.argument].is_out();
    range.has_extremes |= !is_result && unit_roundoff(operand.values) > 0 &&
                          (largest > tuning::kLargestSafe || (largest > 0 && largest < 1 / tuning::kLargestSafe));
  }
  // These take the huge values of masks, and must cope with them.
  range.has_extremes &= call.traits->family.find("softmax") == std::string::npos &&
                        call.traits->family.find("attention") == std::string::npos;
  return range;
}

bool has_numbers(const Call& call) {
  return call.traits->is_pointwise || std::ranges::any_of(call.arguments, &c10::IValue::isDouble) ||
         std::ranges::any_of(call.operands, [](const Operand& each) { return each.values.dim() == 0; });
}

bool is_comparable(const Output& actual, const Output& expected) {
  const auto is_absent = [](const at::Tensor& tensor) { return !tensor.defined() || tensor.numel() == 0; };
  // Devices differ in the further outputs that they fill.
  return actual.tensor.defined() && expected.tensor.defined() &&
         (actual.position <= 0 || !(is_absent(actual.tensor) || is_absent(expected.tensor)));
}

double ratio_to(const Ratios& ratios, const tuning::Limits& limits) {
  return std::max(ratios.worst / limits.worst, ratios.root_mean_square / limits.root_mean_square);
}

}  // namespace

Assessor::Assessor(const Call& call, const Outputs& actual, double allowed_unit)
    : call_(call),
      expected_(run_in_float64(call, actual)),
      dtype_(working_dtype(call, actual)),
      input_unit_(std::max(allowed_unit, tensor::unit_roundoff(tensor::dtype_of(dtype_).value()))),
      spreads_(expected_.size()) {}

double Assessor::unit_of(const at::Tensor& output) const {
  const bool is_exact =
      (call_.traits->is_exact && !output.is_complex() &&
       std::ranges::none_of(call_.operands, [](const Operand& each) { return each.values.is_complex(); })) ||
      unit_roundoff(output) == 0;
  return is_exact ? 0 : std::max(input_unit_, unit_roundoff(output));
}

tuning::Limits Assessor::limits_of(const Output& output) const {
  const double unit = unit_of(output.tensor);
  tuning::Limits limits = unit == 0 ? tuning::Limits{1, 1} : limits_for(call_, expected_, output, unit);
  // The mean over a few elements varies almost as much as one does.
  limits.root_mean_square +=
      (limits.worst - limits.root_mean_square) / static_cast<double>(std::max<std::int64_t>(output.tensor.numel(), 1));
  return limits;
}

double Assessor::least_rounding(const at::Tensor& output, const at::Tensor& expected) const {
  return std::max(unit_of(output) * typical_size(numbers_of(expected)), range_of(output.scalar_type()).first);
}

double Assessor::quick_ratio(const Output& output, const at::Tensor& expected) const {
  const at::Tensor& actual = output.tensor;
  if (actual.sizes() != expected.sizes() || actual.is_complex() != expected.is_complex()) {
    return HUGE_VAL;
  }
  if (unit_of(actual) > 0) {
    return ratio_to(error_ratios(actual, expected, unit_of(actual), least_rounding(actual, expected)),
                    limits_of(output));
  }
  // Only the nearest value of the dtype is sure to be within half of its unit roundoff.
  return error_ratios(actual, expected, unit_roundoff(actual) / 2, 0).worst < 1 ? 0 : HUGE_VAL;
}

bool Assessor::add_variant(const Outputs& actual) {
  const int number = variants_ - kRoundedNumberVariants;
  const bool has_inexact_input = dtype_ != at::kDouble || !call_.device().is_cpu();
  if (number >= (call_.traits->is_exact || !has_inexact_input ? 0 : tuning::kPerturbations)) {
    return false;
  }
  ++variants_;
  if (number < 0 && !has_numbers(call_)) {
    return add_variant(actual);
  }
  constexpr int kIndependent = tuning::kPerturbations - tuning::kMirrored;
  const Variant variant =
      number < 0 ? Variant{.numbers = number == -1 ? dtype_ : at::kFloat}
                 : Variant{.size = tuning::kPerturbedUnits * input_unit_ * (number < kIndependent ? 1 : -1),
                           .seed = static_cast<std::uint64_t>(number % kIndependent)};
  Outputs moved;
  try {
    moved = run_in_float64(call_, actual, variant);
  } catch (const c10::Error&) {
    return true;  // The changed inputs are out of the operator's domain.
  }
  for (size_t i = 0; i < std::min(moved.size(), expected_.size()); ++i) {
    if (!is_comparable(moved[i], expected_[i]) || !is_comparable(actual[i], expected_[i]) ||
        moved[i].tensor.sizes() != expected_[i].tensor.sizes()) {
      continue;
    }
    const at::Tensor changed = real_numbers(moved[i].tensor);
    const at::Tensor original = real_numbers(expected_[i].tensor);
    const bool is_exact = unit_of(actual[i].tensor) == 0;
    if (is_exact && unit_roundoff(actual[i].tensor) > 0) {
      round_to(actual[i].tensor.scalar_type(), changed);
      round_to(actual[i].tensor.scalar_type(), original);
    }
    spreads_[i] = spreads_[i].defined() ? spreads_[i] : original.new_zeros(original.sizes());
    const std::span<double> spread = numbers_of(spreads_[i]);
    const std::span<const double> first = numbers_of(original);
    const std::span<const double> second = numbers_of(changed);
    const double share = number < 0 || is_exact ? 1 : 1 / tuning::kPerturbedUnits;
    for (size_t j = 0; j < spread.size(); ++j) {
      // A value that the change makes finite, or infinite, is at a pole or at the end of the domain.
      const double distance = std::isfinite(first[j]) == std::isfinite(second[j]) || std::isnan(second[j])
                                  ? std::abs(second[j] - first[j])
                                  : HUGE_VAL;
      spread[j] = std::fmax(spread[j], share * distance);
    }
  }
  return true;
}

Assessment Assessor::assess_fully(const Output& actual, size_t number) const {
  const at::ScalarType type = actual.tensor.scalar_type();
  WrongOutput result{
      actual, real_numbers(actual.tensor), real_numbers(expected_[number].tensor), {}, limits_of(actual)};
  result.rounding = result.expected.new_zeros(result.expected.sizes());
  if (result.actual.sizes() != result.expected.sizes()) {
    return {HUGE_VAL, std::move(result)};
  }
  const double unit = unit_of(actual.tensor);
  const auto [smallest, largest] = range_of(type);
  const double least = unit == 0 ? 0 : least_rounding(actual.tensor, result.expected);
  if (unit == 0 && unit_roundoff(actual.tensor) > 0) {
    round_to(type, result.expected);
  }
  std::optional<InputRange> range;
  const auto inputs = [&] { return range ? *range : range.emplace(unit == 0 ? InputRange{} : range_of_inputs(call_)); };
  const std::span<const double> values = numbers_of(result.actual);
  const std::span<const double> expected = numbers_of(result.expected);
  const std::span<const double> spread =
      spreads_[number].defined() ? numbers_of(spreads_[number]) : std::span<double>{};
  const std::span<double> rounding = numbers_of(result.rounding);
  const bool may_overflow_inside =
      call_.traits->is_product && !call_.device().is_cpu() && type == at::kHalf &&
      std::ranges::any_of(expected, [&](double each) { return std::abs(each) * tuning::kLargestSplit > largest; });
  for (size_t i = 0; i < values.size(); ++i) {
    const double size = std::abs(expected[i]);
    rounding[i] = std::max({std::isfinite(size) ? unit * size : 0, least, spread.empty() ? 0 : spread[i]});
    if (values[i] == expected[i] || (values[i] != 0 && std::isfinite(values[i]))) {
      continue;
    }
    const bool overflows = unit > 0 && !std::isfinite(values[i]) &&
                           std::abs(expected[i]) + (result.limits.worst * rounding[i]) > largest &&
                           (values[i] * expected[i] > 0 || c10::isFloat8Type(type));
    const bool is_flushed = values[i] == 0 && std::abs(expected[i]) < smallest;
    const bool are_both_non_finite = !std::isfinite(values[i]) && !std::isfinite(expected[i]);
    if (overflows || (may_overflow_inside && !std::isfinite(values[i])) || is_flushed || inputs().has_extremes ||
        (are_both_non_finite && (inputs().has_non_finite || actual.tensor.is_complex()))) {
      rounding[i] = HUGE_VAL;
    }
  }
  allow_cancellation(call_, expected_, unit, result);
  allow_free_choices(call_, result);
  Ratios ratios;
  for (size_t i = 0; i < values.size(); ++i) {
    const double ratio = error_over_rounding(values[i], expected[i], rounding[i]);
    ratios.worst = std::max(ratios.worst, ratio);
    ratios.root_mean_square += ratio * ratio / static_cast<double>(values.size());
  }
  ratios.root_mean_square = std::sqrt(ratios.root_mean_square);
  const double ratio = ratio_to(ratios, result.limits);
  return {ratio, ratio > 1 ? std::optional(std::move(result)) : std::nullopt};
}

Assessment Assessor::assess(const Outputs& actual) {
  TORCH_CHECK_VALUE(actual.size() == expected_.size(), "the CPU returns another number of tensors");
  Assessment all;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!is_comparable(actual[i], expected_[i])) {
      continue;
    }
    Assessment own{quick_ratio(actual[i], expected_[i].tensor)};
    own = own.ratio > 1 ? assess_fully(actual[i], i) : own;
    while (own.wrong && add_variant(actual)) {
      own = assess_fully(actual[i], i);
    }
    if (own.wrong) {
      return own;
    }
    all.ratio = std::max(all.ratio, unit_of(actual[i].tensor) == 0 ? 0 : own.ratio);
  }
  return all;
}

}  // namespace rankwise::operators
