#include "check/judge/auxiliary_loss.hpp"

#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

// A scalar's contribution to the loss: its value times its gradient.
std::optional<double> part_in_loss(const RecordedTensor& scalar) {
  const TensorEvent* gradient = output_gradient(*scalar.log, *scalar.event);
  return gradient == nullptr ? std::nullopt : std::optional(scalar.open().at(0) * scalar.run->open(*gradient).at(0));
}

// The sum of the ranks' losses over the reference's: N for means, 1 for sums. It is read off the gradient of a right
// output that has a sample dimension.
std::optional<double> multiple_of_losses(const JudgedPairs& iteration) {
  for (const JudgedPair* judged : iteration) {
    const TensorPair& pair = *judged->pair;
    if (pair.phase != Phase::kForward || !pair.is_top_level || pair.per_batch || judged->is_wrong()) {
      continue;
    }
    tensor::Distance total;
    for (const Shard& shard : pair.shards) {
      total += output_gradient_distance(pair, shard, shard.ranks.front()).value_or(tensor::Distance{});
    }
    if (total.expected2 > 0) {
      return tensor::best_factor(total);
    }
  }
  return std::nullopt;
}

// A model's own scalar result is the main loss, unless the model takes another model's activations.
bool is_auxiliary_loss(const TensorPair& pair) {
  const auto is_computed_input = [&](const TensorEvent& event) {
    return event.role == Role::kInput && event.call == pair.call->id && event.computed;
  };
  return !pair.per_batch_values.empty() && tensor::numel_of(pair.reference.shape) == 1 && !pair.call->criterion &&
         (!pair.name.empty() || std::ranges::any_of(pair.log->tensors, is_computed_input));
}

}  // namespace

std::optional<WrongAuxiliaryLoss> find_wrong_auxiliary_loss(const JudgedPairs& iteration) {
  for (const JudgedPair* judged : iteration) {
    const TensorPair& pair = *judged->pair;
    const std::optional<double> reference =
        judged->is_wrong() && is_auxiliary_loss(pair) ? part_in_loss(pair.reference.terms.front()) : std::nullopt;
    if (reference.value_or(0) == 0) {
      continue;
    }
    double weighted = 0;
    double mean = 0;
    const auto count = static_cast<double>(pair.per_batch_values.size());
    for (const RecordedTensor& part : pair.per_batch_values) {
      weighted += part_in_loss(part).value_or(0) / *reference;
      mean += part.open().at(0) / count;
    }
    const double tolerance = pair.relative(judged->limit.whole);
    const auto is_one = [&](double factor) { return std::abs(factor - 1) <= tolerance; };
    const std::optional<double> multiple = multiple_of_losses(iteration);
    const double factor = weighted / multiple.value_or(count);
    // If the plain mean is right, the fault is in the weight that the loss gives the scalar, not in the scalar.
    if (!is_one(factor) && !(!multiple && is_one(weighted)) && !is_one(mean / pair.reference.open().at(0))) {
      return WrongAuxiliaryLoss{*judged, factor};
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::check
