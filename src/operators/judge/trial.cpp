#include "operators/judge/trial.hpp"

#include "operators/judge/elements.hpp"

namespace rankwise::operators {
namespace {

bool is_contiguous(const Operand& operand) {
  return operand.values.is_contiguous() && operand.values.storage_offset() == 0;
}

Evidence describe_damage(const Call& call, const Repeat& repeat) {
  const Operand& operand = call.operands[repeat.damaged];
  const at::ScalarType type = c10::toRealValueType(operand.values.scalar_type());
  const auto width = static_cast<std::int64_t>(c10::elementSize(type));
  const std::int64_t count = static_cast<std::int64_t>(operand.values.storage().nbytes()) / width;
  const at::Tensor after = view_of(repeat.damage, type, count, 1, 0);
  const at::Tensor before = widened(view_of(operand.values.storage(), type, count, 1, 0));
  const at::Tensor rounding = before.new_zeros(count);
  const std::vector<std::byte> writable = call.writable_bytes(operand);
  for (std::int64_t i = 0; i < count; ++i) {
    numbers_of(rounding)[i] = writable[i * width] == std::byte{0} ? 0 : HUGE_VAL;
  }
  return {Evidence::Kind::kDamage,
          HUGE_VAL,
          {{.tensor = after, .operand = repeat.damaged}, widened(after), before, rounding, {1, 1}}};
}

}  // namespace

std::optional<Evidence> examine(const Call& call, Assessor& assessor, const Repeat& repeat, const Outputs* right) {
  if (repeat.damaged >= 0) {
    return describe_damage(call, repeat);
  }
  std::optional<Evidence> difference;
  for (size_t i = 0; right != nullptr && !difference && i < std::min(right->size(), repeat.outputs.size()); ++i) {
    const at::Tensor& first = (*right)[i].tensor;
    const at::Tensor& second = repeat.outputs[i].tensor;
    if (first.defined() && second.defined() && !have_equal_bits(first, second)) {
      WrongOutput values{repeat.outputs[i], real_numbers(second), real_numbers(first), {}, {1, 1}};
      // Two NaNs may have different bits.
      if (first.sizes() != second.sizes() || !values.actual.allclose(values.expected, 0, 0, /*equal_nan=*/true)) {
        difference = {Evidence::Kind::kUnrepeatable, 0, std::move(values)};
      }
    }
  }
  if (right != nullptr && !difference) {
    return std::nullopt;
  }
  Assessment assessment = assessor.assess(repeat.outputs);
  return assessment.wrong ? Evidence{Evidence::Kind::kWrong, assessment.ratio, *std::move(assessment.wrong)}
                          : difference;
}

std::optional<Evidence> reproduce(const Call& call, const Device& device, const Outputs& like, Evidence::Kind kind,
                                  int runs) {
  try {
    // The CPU goes first, because it refuses bad indices with an exception, and a device may not survive them.
    Assessor assessor(call, like, device.allowed_unit);
    const Outputs first = kind == Evidence::Kind::kUnrepeatable ? call.repeat(device.kernel).outputs : Outputs{};
    for (int run = 0; run < runs; ++run) {
      std::optional<Evidence> evidence =
          examine(call, assessor, call.repeat(device.kernel), first.empty() ? nullptr : &first);
      if (evidence && evidence->kind == kind) {
        return evidence;
      }
    }
    return std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Conditions find_conditions(const Call& call, const Evidence& evidence, const Device& device, const Outputs& like) {
  Conditions conditions;
  for (int run = 0; run < tuning::kConfirmations; ++run) {
    conditions.faulty_repeats += reproduce(call, device, like, evidence.kind, 1) ? 1 : 0;
  }
  if (conditions.faulty_repeats == tuning::kConfirmations) {
    const auto is_sound = [&](const Call& other) {
      return !reproduce(other, device, like, evidence.kind, tuning::kConfirmations);
    };
    conditions.needs_strides =
        !std::ranges::all_of(call.operands, is_contiguous) && is_sound(call.compact(/*keeps_order=*/false));
    Call toggled = call;
    toggled.has_grad_mode = !call.has_grad_mode;
    conditions.needs_grad_mode = is_sound(toggled);
  }
  return conditions;
}

}  // namespace rankwise::operators
