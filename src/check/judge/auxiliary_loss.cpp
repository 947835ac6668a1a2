#include "check/judge/penalty.hpp"

#include <algorithm>
#include <cmath>

#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

// A scalar times its gradient, which is its part in the loss.
std::optional<double> part_in_loss(const Source& scalar) {
  const TensorEvent* gradient = output_gradient(*scalar.log, *scalar.event);
  return gradient == nullptr ? std::nullopt : std::optional(scalar.open().at(0) * scalar.run->open(*gradient).at(0));
}

// The sum of the ranks' losses over the reference's, going by an output that has the samples: N for means, 1 for sums.
std::optional<double> multiple_of_losses(const Round& round) {
  for (const Judged* judged : round) {
    const Target& target = *judged->target;
    if (target.phase != report::Phase::kForward || !target.decisive || target.per_batch || judged->is_wrong()) {
      continue;
    }
    tensor::Distance total;
    for (const Piece& piece : target.pieces) {
      total += output_gradient_distance(target, piece, piece.ranks.front()).value_or(tensor::Distance{});
    }
    if (total.expected2 > 0) {
      return factor_of(total);
    }
  }
  return std::nullopt;
}

// A model's own scalar result is its loss, unless the model is given another's activations.
bool is_penalty(const Target& target) {
  const auto is_computed_input = [&](const TensorEvent& event) {
    return event.role == Role::kInput && event.call == target.call->id && event.computed;
  };
  return !target.parts.empty() && tensor::numel_of(target.expected.shape) == 1 && !target.call->criterion &&
         (!target.name.empty() || std::ranges::any_of(target.log->tensors, is_computed_input));
}

}  // namespace

std::optional<WrongPenalty> wrong_penalty(const Round& round) {
  for (const Judged* judged : round) {
    const Target& target = *judged->target;
    const std::optional<double> expected =
        judged->is_wrong() && is_penalty(target) ? part_in_loss(target.expected.terms.front()) : std::nullopt;
    if (expected.value_or(0) == 0) {
      continue;
    }
    double weighted = 0;
    double mean = 0;
    const auto count = static_cast<double>(target.parts.size());
    for (const Source& part : target.parts) {
      weighted += part_in_loss(part).value_or(0) / *expected;
      mean += part.open().at(0) / count;
    }
    const double tolerance = relative(judged->limit.whole, target);
    const auto is_one = [&](double factor) { return std::abs(factor - 1) <= tolerance; };
    const std::optional<double> multiple = multiple_of_losses(round);
    const double factor = weighted / multiple.value_or(count);
    // If the plain mean is right, the fault lies in the weight that the loss gives it.
    if (!is_one(factor) && !(!multiple && is_one(weighted)) && !is_one(mean / target.expected.open().at(0))) {
      return WrongPenalty{judged, factor};
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::check
