#include <ranges>

#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"

namespace rankwise::check {
namespace {

/// The squared norm of each model's gradients in each iteration, without the models whose clipping was recorded.
using GradientNorms = std::map<int, std::map<int, double>>;

GradientNorms gradient_norms(const Comparison& comparison, double (*squared_norm)(const tensor::Distance&)) {
  GradientNorms norms;
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase == Phase::kBackward) {
      norms[pair.model][pair.iteration] += squared_norm(pair.total);
    }
  }
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.unclipped) {
      norms.erase(pair.model);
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

// Whether the loss factor took effect. It does not if the loss bypasses torch.autograd.backward.
bool has_shrunk(const GradientNorms& before, const GradientNorms& after) {
  return std::ranges::all_of(before, [&](const auto& entry) {
    const auto found = after.find(entry.first);
    return found != after.end() && found->second.begin()->second < entry.second.begin()->second / 2;
  });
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
  if (!is_pass(report) || runs.options.exact) {
    return;
  }
  const Comparison* comparison = runs.comparison();
  GradientNorms clipped = comparison == nullptr ? GradientNorms{} : gradient_norms(*comparison, of_reference);
  std::erase_if(clipped, [](const auto& entry) { return !is_constant(entry.second); });
  if (clipped.empty() || runs.is_repeat()) {
    return;
  }
  RecordSettings small = runs.settings;
  small.steps = 1;
  small.loss_factor = tuning::kSmallLossFactor;
  const Recording reference = runs.try_reference("reference-small-loss", small);
  const Recording actual = runs.try_actual("actual-small-loss", small);
  const TraceComparison traces(reference.runs, actual.runs);
  if (traces.only() == nullptr || !has_shrunk(clipped, gradient_norms(*traces.only(), of_reference)) ||
      !has_shrunk(clipped, gradient_norms(*traces.only(), of_actual))) {
    report.unchecked.push_back({"the scale of the gradients",
                                "their norm is the same in every step, as after clipping, and no clipping was seen"});
    return;
  }
  report::Report unclipped = traces.judge(runs.judge_options).report;
  if (is_mismatch(unclipped) && unclipped.findings.front().phase == Phase::kBackward &&
      unclipped.findings.front().cause == Cause::kScale) {
    unclipped.findings.resize(1);
    unclipped.findings.front().details.push_back(
        {"clipping", "it hides this fault, which shows in a step whose loss was made too small to be clipped"});
    report = std::move(unclipped);
  }
}

}  // namespace rankwise::check
