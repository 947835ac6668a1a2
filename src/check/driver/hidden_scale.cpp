#include "check/driver/unseen_clipping.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

/// The squared norm of each model's gradients in each round, leaving out models whose clipping was seen.
using GradientNorms = std::map<int, std::map<int, double>>;

GradientNorms gradient_norms(const Comparison& comparison, double (*squared_norm)(const tensor::Distance&)) {
  GradientNorms norms;
  for (const Target& target : comparison.targets) {
    if (target.phase == report::Phase::kBackward) {
      norms[target.model][target.round] += squared_norm(target.total);
    }
  }
  for (const Target& target : comparison.targets) {
    if (target.unclipped) {
      norms.erase(target.model);
    }
  }
  return norms;
}

double of_reference(const tensor::Distance& distance) { return distance.expected2; }
double of_actual(const tensor::Distance& distance) {
  return distance.expected2 + (2 * distance.drift) + distance.error2;
}

bool is_constant(const std::map<int, double>& by_round) {
  const auto [least, most] = std::ranges::minmax(by_round | std::views::values);
  return by_round.size() > 1 && least > 0 && std::sqrt(most / least) < 1 + tuning::kClippedNormSpread;
}

// A loss that does not pass through torch.autograd.backward keeps its size.
bool has_shrunk(const GradientNorms& before, const GradientNorms& after) {
  return std::ranges::all_of(before, [&](const auto& entry) {
    const auto found = after.find(entry.first);
    return found != after.end() && found->second.begin()->second < entry.second.begin()->second / 2;
  });
}

}  // namespace

void check_unseen_clipping(CheckRuns& runs, report::Report& report) {
  const Comparison* comparison = runs.pairing().only();
  GradientNorms clipped = comparison == nullptr ? GradientNorms{} : gradient_norms(*comparison, of_reference);
  std::erase_if(clipped, [](const auto& entry) { return !is_constant(entry.second); });
  if (clipped.empty() || is_repeat(runs.reference, runs.actual, runs.standard)) {
    return;
  }
  RecordSettings small = runs.settings;
  small.steps = 1;
  small.loss_factor = tuning::kSmallLossFactor;
  const Recording reference = runs.try_reference("reference-small-loss", small);
  const Recording actual = runs.try_actual("actual-small-loss", small);
  const Pairing pairing(reference.runs, actual.runs);
  if (pairing.only() == nullptr || !has_shrunk(clipped, gradient_norms(*pairing.only(), of_reference)) ||
      !has_shrunk(clipped, gradient_norms(*pairing.only(), of_actual))) {
    report.unchecked.push_back({"the scale of the gradients",
                                "their norm is the same in every step, as after clipping, and no clipping was seen"});
    return;
  }
  report::Report unclipped = pairing.judge(runs.standard).report;
  if (is_mismatch(unclipped) && unclipped.findings.front().phase == report::Phase::kBackward &&
      unclipped.findings.front().cause == report::Cause::kScale) {
    unclipped.findings.resize(1);
    unclipped.findings.front().details.push_back(
        {"clipping", "it hides this fault, which shows in a step whose loss was made too small to be clipped"});
    report = std::move(unclipped);
  }
}

}  // namespace rankwise::check
