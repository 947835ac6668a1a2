#include "operators/judge/free_choices.hpp"

#include <ATen/ops/isclose.h>

#include "operators/judge/elements.hpp"

namespace rankwise::operators {
namespace {

at::Tensor are_equal(const at::Tensor& first, const at::Tensor& second) {
  return at::isclose(first, second, 0, 0, /*equal_nan=*/true);
}

bool is_unsorted(const Call& call) { return call.traits->family == "topk" && !call.argument("sorted").toBool(); }

// An index is right if it selects the same value as the reference's, and no element is selected twice.
void allow_ties(const Call& call, const WrongOutput& result) {
  at::Tensor input = widened(call.operands.front().values);
  const c10::IValue given = call.argument("dim");
  std::int64_t dim = given.isInt() ? given.toInt() : -1;
  if (call.traits->selection != Traits::Selection::kAlongDim) {
    input = input.flatten(call.traits->selection == Traits::Selection::kInPlane ? -2 : -3);
  } else if (!given.isInt() || input.dim() == 0) {
    input = input.flatten();
    dim = -1;
  }
  std::vector<std::int64_t> shape = input.sizes().vec();
  shape[c10::maybe_wrap_dim(dim, input.dim())] = -1;
  const at::Tensor indices = result.actual.view(shape);
  const at::Tensor valid = indices.clamp(0, input.size(dim) - 1);
  at::Tensor selected = input.gather(dim, valid.to(at::kLong));
  at::Tensor expected = input.gather(dim, result.expected.view(shape).to(at::kLong));
  if (is_unsorted(call)) {
    selected = std::get<0>(selected.sort(dim));
    expected = std::get<0>(expected.sort(dim));
  }
  at::Tensor is_right = are_equal(selected, expected).logical_and(valid.eq(indices));
  if (call.traits->family == "topk" || call.traits->family == "sort") {
    const at::Tensor uses =
        input.new_zeros(input.sizes()).scatter_add_(dim, valid.to(at::kLong), valid.new_ones(valid.sizes()));
    is_right = is_right.logical_and(uses.gather(dim, valid.to(at::kLong)).eq(1));
  }
  result.rounding.view(shape).masked_fill_(is_right, HUGE_VAL);
}

void allow_any_order(const Call& call, const WrongOutput& result) {
  const std::int64_t dim = call.argument("dim").toInt();
  const at::Tensor is_right = are_equal(std::get<0>(result.actual.sort(dim)), std::get<0>(result.expected.sort(dim)));
  result.rounding.masked_fill_(is_right.all(dim, /*keepdim=*/true), HUGE_VAL);
}

// Several values that are written to one element are added in its own dtype, or else any one of them stays.
void allow_collisions(const Call& call, const WrongOutput& result) {
  const std::string& family = call.traits->family;
  const bool adds = family.ends_with("_add") || family.ends_with("_reduce") || family.ends_with("backward") ||
                    call.argument("accumulate") == c10::IValue(true) || call.argument("reduce").isString();
  const at::Tensor counts = count_writes(call, result.output.tensor.sizes());
  const std::span<const double> writes = numbers_of(counts);
  const std::span<double> rounding = numbers_of(result.rounding);
  for (size_t i = 0; i < rounding.size(); ++i) {
    if (const double count = writes[i / (rounding.size() / writes.size())]; count > 1) {
      rounding[i] =
          adds ? rounding[i] * (1 + (2 * tuning::error_of_sum(count).root_mean_square / result.limits.root_mean_square))
               : HUGE_VAL;
    }
  }
}

}  // namespace

void allow_free_choices(const Call& call, WrongOutput& result) {
  if (result.actual.numel() == 0) {
    return;
  }
  const bool is_indices = call.traits->family.starts_with("arg") || result.output.position == 1 ||
                          (result.output.operand >= 0 && call.operands[result.output.operand].name == "indices");
  if (call.traits->selection != Traits::Selection::kNone && is_indices) {
    if (call.argument("stable") != c10::IValue(true)) {
      allow_ties(call, result);
    }
  } else if (is_unsorted(call)) {
    allow_any_order(call, result);
  } else if (call.traits->is_scatter) {
    allow_collisions(call, result);
  }
}

}  // namespace rankwise::operators
