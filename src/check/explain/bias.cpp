#include "check/explain/bias.hpp"

#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

// The k for which the error of `output` is k times `bias` in every row. Ranks that hold partial sums are added first.
std::optional<double> multiple_of_bias(const JudgedPair& output, const tensor::TensorView& bias) {
  const tensor::Tensor reference = output.pair->reference.open();
  double error2 = 0;
  double product = 0;
  double bias2 = 0;
  for (const Shards& copies : output.pair->copies()) {
    TensorSum sum{.terms = {}, .shape = copies.front()->value.shape};
    std::ranges::for_each(copies, [&](const Shard* copy) { sum.terms.push_back(copy->value.terms.front()); });
    tensor::for_each_element(sum.open(), reference, copies.front()->spans,
                             [&](std::int64_t index, double actual, double expected) {
                               const double term = bias.at(index % bias.numel());
                               error2 += std::pow(actual - expected, 2);
                               product += (actual - expected) * term;
                               bias2 += term * term;
                             });
  }
  const bool explains = bias2 > 0 && error2 - (product * product / bias2) <=
                                         std::max(std::pow(tensor::kNegligibleResidual, 2) * error2,
                                                  std::min(error2 / 4, std::pow(output.limit.whole, 2)));
  return explains ? std::optional(product / bias2) : std::nullopt;
}

}  // namespace

std::string describe_repeated_bias(const Comparison& comparison, const JudgedPair& output) {
  const TensorPair& pair = *output.pair;
  for (const RecordedTensor& weight : comparison.layout.reference) {
    const TensorEvent& initial = *weight.event;
    if (initial.model != pair.model || !initial.name.starts_with(pair.name) || pair.reference.shape.empty() ||
        initial.shape != tensor::Shape{pair.reference.shape.back()} || !pair.want_whole()) {
      continue;
    }
    const std::optional<double> extra =
        multiple_of_bias(output, weight.run->open(weights_at(weight, pair.iteration - 1)));
    if (extra && *extra > 0.5 && std::abs(*extra - std::round(*extra)) < tuning::kNearFactor) {
      return fmt::format("{} is added {} times: once on each rank before the sum, and not once after it", initial.name,
                         std::round(*extra) + 1);
    }
  }
  return "";
}

}  // namespace rankwise::check
