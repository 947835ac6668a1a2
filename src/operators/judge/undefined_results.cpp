#include "operators/judge/undefined_results.hpp"

#include <algorithm>
#include <ranges>

#include "operators/judge/elements.hpp"
#include "operators/judge/tuning.hpp"

namespace rankwise::operators {
namespace {

constexpr const char* kNotFinite =
    "in some calls its inputs were already NaN or infinite, which kernels treat differently";
constexpr const char* kHuge = "in some calls its inputs were too large for float32's arithmetic";

// A masked position is skipped by one kernel, and multiplied by zero in another. The mask itself may hold anything.
const char* why_attention_is_undefined(const Call& call) {
  double largest_score = 1;
  for (const Operand& operand : call.operands) {
    const bool gives_scores = operand.name == "query" || operand.name == "key";
    if (!gives_scores && operand.name != "value" && !operand.name.starts_with("grad_out")) {
      continue;
    }
    const Extent extent = extent_of(operand.values);
    if (!extent.is_finite) {
      return kNotFinite;
    }
    if (extent.largest > tuning::kLargestSafe) {
      return kHuge;
    }
    largest_score *= gives_scores ? extent.largest : 1;
  }
  // One rounding of such a score changes its weight by a factor of e.
  return largest_score * tuning::kFloat32Unit > 1 ? kHuge : nullptr;
}

}  // namespace

const char* why_undefined(const Call& call, const Outputs& actual) {
  const std::string& family = call.traits->family;
  if (family.find("attention") != std::string::npos) {
    return why_attention_is_undefined(call);
  }
  std::vector<Extent> inputs;
  for (const Operand& operand : call.operands) {
    if (!call.op.schema().arguments()[operand.argument].is_out()) {
      inputs.push_back(extent_of(operand.values));
    }
  }
  // Padding too is either skipped or multiplied.
  if (call.traits->is_convolution && !std::ranges::all_of(inputs, &Extent::is_finite)) {
    return kNotFinite;
  }
  // A function has no derivative at NaN. The first input is the gradient, whose NaN has a defined effect.
  if (family.ends_with("_backward") && std::ranges::any_of(inputs | std::views::drop(1), &Extent::has_nan)) {
    return kNotFinite;
  }
  // A fused optimizer's second moment overflows, and its finite weights are computed from that.
  const auto is_huge = [](const Extent& input) { return input.largest > tuning::kLargestSafe; };
  const auto overflows = [](const Output& output) {
    return output.tensor.defined() && !extent_of(output.tensor).is_finite;
  };
  return family.starts_with("_fused_ada") && std::ranges::any_of(inputs, is_huge) &&
                 std::ranges::any_of(actual, overflows)
             ? kHuge
             : nullptr;
}

}  // namespace rankwise::operators
