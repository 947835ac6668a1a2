#include <ranges>

#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

/// The squared norm of each model's gradients in each iteration, after any clipping.
using GradientNorms = std::map<int, std::map<int, double>>;

GradientNorms gradient_norms(const Comparison& comparison, double (*squared_norm)(const tensor::Distance&)) {
  GradientNorms norms;
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase == Phase::kBackward && !pair.unclipped) {
      norms[pair.model][pair.iteration] += squared_norm(pair.total);
    }
  }
  return norms;
}

double of_reference(const tensor::Distance& distance) { return distance.expected2; }
double of_actual(const tensor::Distance& distance) {
  return distance.expected2 + (2 * distance.drift) + distance.error2;
}

bool is_constant(const std::map<int, double>& by_iteration) {
  const auto [least, most] = std::ranges::minmax(by_iteration | std::views::values);
  return by_iteration.size() > 1 && least > 0 && std::sqrt(most / least) < 1 + tuning::kClippedNormSpread;
}

// By how much the first step's gradients were clipped, from their norms with the small loss: the most for any model.
// Nothing if the loss bypasses torch.autograd.backward and has kept its size, or the gradients have underflowed.
std::optional<double> clipping_ratio(const GradientNorms& usual, const GradientNorms& small) {
  std::optional<double> largest;
  for (const auto& [model, norms] : usual) {
    if (const auto found = small.find(model); found != small.end() && norms.begin()->second > 0) {
      const double shrinkage = std::sqrt(found->second.begin()->second / norms.begin()->second);
      if (!(shrinkage < 0.5 && shrinkage > tuning::kSmallLossFactor / 2)) {
        return std::nullopt;
      }
      largest = std::max(largest.value_or(0), shrinkage / tuning::kSmallLossFactor);
    }
  }
  return largest;
}

}  // namespace

bool agree_without_clipping(CheckRuns& runs, const Judgement& judgement) {
  RecordSettings unclipped = runs.settings;
  unclipped.unclipped_iteration = judgement.first()->iteration;
  unclipped.steps = judgement.first()->step + 1;
  const Recording reference = runs.try_reference("reference-unclipped", unclipped);
  const Recording actual = runs.try_actual("actual-unclipped", unclipped);
  std::map<std::string, double> limits;
  for (const report::TensorRow& row : judgement.report.tensors) {
    if (row.phase == Phase::kBackward && row.step == judgement.first()->step) {
      limits[row.name] = std::max(limits[row.name], row.limit);
    }
  }
  const TraceComparison traces(reference.runs, actual.runs);
  bool has_gradients = false;
  for (const TensorPair& pair : traces.only() == nullptr ? std::vector<TensorPair>{} : traces.only()->pairs) {
    if (pair.phase == Phase::kBackward && pair.iteration == unclipped.unclipped_iteration && !pair.unclipped) {
      has_gradients = true;
      if (pair.total.non_finite + pair.total.expected_non_finite > 0 ||
          pair.relative(std::sqrt(pair.total.error2)) > limits[pair.display_name()]) {
        return false;
      }
    }
  }
  return has_gradients;
}

void check_hidden_scale(CheckRuns& runs, Decision& decision) {
  report::Report& report = decision.judgement.report;
  const Comparison* comparison =
      is_pass(report) && !runs.options.exact && !runs.is_repeat() ? runs.comparison() : nullptr;
  if (comparison == nullptr) {
    return;
  }
  GradientNorms norms = gradient_norms(*comparison, of_reference);
  for (const TensorPair& pair : comparison->pairs) {
    if (pair.unclipped && !decision.judgement.has_unseen_clipping) {
      norms.erase(pair.model);
    }
  }
  const bool seems_clipped =
      decision.judgement.has_unseen_clipping || std::ranges::any_of(norms | std::views::values, is_constant);
  if (norms.empty() || (!seems_clipped && !fact_of(runs.reference, facts::kCustomGradients))) {
    return;
  }
  RecordSettings small = runs.settings;
  small.steps = 1;
  small.loss_factor = tuning::kSmallLossFactor;
  const Recording reference = runs.try_reference("reference-small-loss", small);
  const Recording actual = runs.try_actual("actual-small-loss", small);
  const TraceComparison traces(reference.runs, actual.runs);
  const auto ratio_of = [&](auto side) {
    return traces.only() == nullptr ? std::nullopt : clipping_ratio(norms, gradient_norms(*traces.only(), side));
  };
  const std::optional<double> ratio = ratio_of(of_actual) ? ratio_of(of_reference) : std::nullopt;
  std::erase(report.unchecked, unchecked_scale());
  if (!ratio && seems_clipped) {
    report.unchecked.push_back(unchecked_scale());
  }
  if (ratio.value_or(0) < 1 + tuning::kClippedNormSpread) {
    return;
  }
  report::Report unclipped = traces.judge(runs.judge_options).report;
  if (is_mismatch(unclipped) &&
      (unclipped.findings.front().phase == Phase::kBackward || unclipped.findings.front().phase == Phase::kLoss) &&
      unclipped.findings.front().cause == Cause::kScale) {
    unclipped.findings.resize(1);
    unclipped.findings.front().details.push_back(
        {"clipping", "it hides this fault, which shows in a step whose loss was made too small to be clipped"});
    report = std::move(unclipped);
  }
}

}  // namespace rankwise::check
