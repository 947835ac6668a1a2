#include "check/judge/coverage.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "check/judge/cause.hpp"
#include "check/judge/exercise.hpp"
#include "check/judge/findings.hpp"
#include "check/judge/tuning.hpp"
#include "report/wording.hpp"

namespace rankwise::check {
namespace {

bool has_steps_of_calls(const Run& run) {
  return std::ranges::any_of(
      run.ranks, [](const RankLog& log) { return std::ranges::count(log.steps, "call", &StepEvent::kind) > 0; });
}

std::string obstacle_in_recording(const Run& run, const char* name) {
  if (const auto passes = run.fact("idle")) {
    return fmt::format("the {} made {} model calls without finishing a step, and was stopped", name, *passes);
  }
  for (const RankLog& log : run.ranks) {
    if (const auto item = std::ranges::find(log.unchecked, true, &UncheckedEvent::trained);
        item != log.unchecked.end()) {
      return fmt::format("{} is trained, and {}; check with plain tensors, or leave it out with --exclude", item->name,
                         item->why);
    }
  }
  return "";
}

std::string obstacle_in_steps(const Comparison& comparison, bool same_program) {
  const int theirs = finished_rounds(*comparison.reference);
  const int mine = finished_rounds(*comparison.actual);
  if (theirs != mine && same_program) {
    return fmt::format(
        "the reference took {} and the ranks took {}; they agree so far, so choose --steps that both reach",
        count_of(theirs, "step"), mine);
  }
  const bool never_stepped = mine == 0 && std::ranges::any_of(comparison.actual->ranks, [](const RankLog& log) {
                               return !log.trained_passes.empty() && !log.unstepped.empty();
                             });
  return never_stepped
             ? "the program computes gradients, but its optimizer never stepped, so none was compared; give it "
               "enough data for one step, or accumulate over fewer batches"
             : "";
}

std::string obstacle_in_results(const Comparison& comparison, const std::vector<Judged>& all) {
  const bool has_no_gradients = comparison.forward_only || has_steps_of_calls(*comparison.reference);
  bool has_result = false;
  bool has_nonzero_gradient = false;
  for (const Judged& judged : all) {
    const Target& target = *judged.target;
    const bool is_gradient = target.phase == report::Phase::kBackward;
    const bool is_output = target.phase == report::Phase::kForward && target.decisive;
    const bool differs = judged.is_wrong() && !judged.is_partial;
    if (is_gradient && target.total.expected_non_finite > 0) {
      return fmt::format("the gradient of {} is NaN or infinite at step {} in both runs; mend that first", target.name,
                         target.step);
    }
    if (differs && !target.per_batch && (is_output || target.call == nullptr)) {
      return fmt::format(
          "the {} of {} differs at step {}, but which part of the reference's each rank holds is only a guess; {}",
          noun_of(target.phase), display_name(target), target.step,
          is_output ? "return it as a DTensor, or with the samples in a dimension of their own"
                    : "make it a DTensor, or give it initial values that are not all equal");
    }
    has_nonzero_gradient |= is_gradient && target.total.expected2 > 0;
    has_result |= (is_gradient || (is_output && has_no_gradients)) && !differs && target.covered &&
                  target.total.expected_non_finite < target.total.count;
  }
  if (!has_result) {
    return "no gradient and no whole model output could be compared; check that --include and --exclude leave some, or "
           "add a point of comparison with rankwise.mark";
  }
  return has_nonzero_gradient || has_no_gradients
             ? ""
             : "every gradient is zero, so no fault in the backward pass could show; check with a loss that depends on "
               "the weights";
}

}  // namespace

std::string count_of(std::int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

Sensitivity sensitivity_of(const std::vector<Judged>& all) {
  std::map<report::Phase, std::vector<double>> decisive;
  std::vector<std::pair<double, const Target*>> limits;
  for (const Judged& judged : all) {
    const Target& target = *judged.target;
    if ((target.phase == report::Phase::kBackward || target.phase == report::Phase::kForward) &&
        target.total.expected2 > 0 && tensor::is_floating(target.expected.dtype())) {
      limits.emplace_back(relative(judged.limit.whole, target), &target);
      if (target.decisive) {
        decisive[target.phase].push_back(limits.back().first);
      }
    }
  }
  if (decisive.empty()) {
    return {};
  }
  std::vector<double>& chosen = decisive.rbegin()->second;
  std::ranges::sort(chosen);
  Sensitivity sensitivity{.typical = chosen[chosen.size() / 2], .largest = 0, .outliers = {}};
  const double bound = std::min(*sensitivity.typical * tuning::kOutlyingLimit,
                                std::max(*sensitivity.typical, tuning::kCoarsestSensitivity));
  std::map<report::Phase, double> worst;
  for (const auto& [limit, target] : limits) {
    double& largest = limit <= bound ? *sensitivity.largest : worst[target->phase];
    largest = std::max(largest, limit);
  }
  for (const auto& [limit, target] : limits) {
    if (limit > bound) {
      sensitivity.outliers.push_back(
          {display_name(*target),
           fmt::format("rounding moves its {} so much that a relative error of up to {} could pass",
                       noun_of(target->phase), report::describe_number(worst[target->phase]))});
    }
  }
  return sensitivity;
}

std::vector<report::Unchecked> unrecorded_and_unexercised(const Comparison& comparison) {
  std::vector<report::Unchecked> items = exercise_of(*comparison.reference, comparison.rounds).missing;
  if (has_steps_of_calls(*comparison.reference)) {
    items.push_back({"gradients", "those of torch.func and autograd.grad are seen only in the weights that they give"});
  }
  for (const Run* run : {comparison.actual, comparison.reference}) {
    for (const RankLog& log : run->ranks) {
      std::ranges::for_each(log.unchecked, [&](const UncheckedEvent& e) { items.push_back({e.name, e.why}); });
    }
    for (const auto& [fact, name, why] : {
             std::tuple("passes_left_out", "later model calls", "only the first {} of a step are recorded"),
             {"evaluations_left_out", "later calls without gradients",
              "only the first {} between two steps are recorded"},
             {"long_inference", "the rest of the program", "it was stopped after {} model calls with no training"},
             {"compiled", "modules inside torch.compile", "only the compiled model's outputs and gradients are seen"},
             {"other_threads", "module calls in other threads",
              "only the thread that first called a model is recorded"},
         }) {
      if (const std::optional<std::string> detail = run->fact(fact)) {
        items.push_back({name, fmt::format(fmt::runtime(why), *detail)});
      }
    }
  }
  return items;
}

const char* why_not_wrong(const Target& target) {
  if (target.per_batch) {
    return "it is computed from each rank's own samples, and neither the ranks' sum nor their mean is the reference's";
  }
  if (target.alignment == Alignment::kGuessed || target.contested) {
    return "it differs, but its alignment with the reference's is only a guess";
  }
  return "it differs, but what is computed from it is right";
}

std::string obstacle_to_pass(const Comparison& comparison, const std::vector<Judged>& judged, bool same_program) {
  const std::vector<std::string>& found = comparison.obstacles;
  const std::string more = found.size() > 1 ? fmt::format(", and {} more like it", found.size() - 1) : "";
  for (const std::string& obstacle :
       {obstacle_in_recording(*comparison.reference, "reference"),
        obstacle_in_recording(*comparison.actual, "actual run"), found.empty() ? "" : found.front() + more,
        obstacle_in_steps(comparison, same_program), obstacle_in_results(comparison, judged)}) {
    if (!obstacle.empty()) {
      return obstacle;
    }
  }
  return "";
}

}  // namespace rankwise::check
