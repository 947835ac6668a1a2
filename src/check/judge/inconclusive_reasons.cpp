#include "check/judge/inconclusive_reasons.hpp"

#include <fmt/format.h>

#include "base/describe_count.hpp"
#include "check/judge/coverage.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

size_t count_trained_models(const RankLog& log) {
  std::set<int> models;
  for (const TensorEvent& event : log.tensors) {
    if (event.role == Role::kUpdated && event.held && event.model >= 0) {
      models.insert(event.model);
    }
  }
  return models.size();
}

std::string reason_in_recording(const Run& run, const char* name) {
  if (const auto passes = run.fact(facts::kIdle)) {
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

std::string reason_in_steps(const Comparison& comparison, bool same_program) {
  const int reference_steps = finished_iterations(*comparison.reference);
  const int actual_steps = finished_iterations(*comparison.actual);
  if (reference_steps != actual_steps && same_program) {
    return fmt::format(
        "the reference took {} and the ranks took {}; they agree so far, so choose --steps that both reach",
        base::describe_count(reference_steps, "step"), actual_steps);
  }
  const bool never_stepped = actual_steps == 0 && std::ranges::any_of(comparison.actual->ranks, [](const RankLog& log) {
                               return !log.trained_passes.empty() && !log.unstepped.empty();
                             });
  return never_stepped
             ? "the program computes gradients, but its optimizer never stepped, so none was compared; give it "
               "enough data for one step, or accumulate over fewer batches"
             : "";
}

std::string reason_in_results(const Comparison& comparison, const std::vector<JudgedPair>& all) {
  const bool has_no_gradients = comparison.forward_only || has_steps_of_calls(*comparison.reference);
  bool has_result = false;
  bool has_nonzero_gradient = false;
  for (const JudgedPair& judged : all) {
    const TensorPair& pair = *judged.pair;
    const bool is_gradient = pair.phase == Phase::kBackward;
    const bool is_output = pair.phase == Phase::kForward && pair.is_top_level;
    const bool differs = judged.is_wrong() && !judged.is_partial;
    if (is_gradient && pair.total.expected_non_finite > 0) {
      return fmt::format("the gradient of {} is NaN or infinite at step {} in both runs; mend that first", pair.name,
                         pair.step);
    }
    if (differs && !pair.per_batch && (is_output || pair.call == nullptr)) {
      return fmt::format(
          "the {} of {} differs at step {}, but which part of the reference's each rank holds is only a guess; {}",
          noun_of(pair.phase), pair.display_name(), pair.step,
          is_output ? "return it as a DTensor, or with the samples in a dimension of their own"
                    : "make it a DTensor, or give it initial values that are not all equal");
    }
    has_nonzero_gradient |= is_gradient && pair.total.expected2 > 0;
    has_result |= (is_gradient || (is_output && has_no_gradients)) && !differs && pair.covered &&
                  pair.total.expected_non_finite < pair.total.count;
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

std::optional<std::string> reason_for_unequal_models(const Run& run) {
  for (const RankLog& leader : run.ranks) {
    const size_t trained = count_trained_models(leader);
    for (const RankLog& other : run.ranks) {
      if (trained > other.model_types.size() && count_steps(leader).iterations > count_steps(other).iterations &&
          (!other.steps.empty() || !other.ended)) {
        return fmt::format(
            "rank {} trains a model that rank {} does not have, as in a search for a learning rate, so their steps "
            "cannot be paired; switch that training off for the check, or do it on every rank",
            leader.rank, other.rank);
      }
    }
  }
  return std::nullopt;
}

std::string reason_against_pass(const Comparison& comparison, const std::vector<JudgedPair>& judged,
                                bool same_program) {
  const std::vector<std::string>& found = comparison.inconclusive_reasons;
  const std::string more = found.size() > 1 ? fmt::format(", and {} more like it", found.size() - 1) : "";
  for (const std::string& reason :
       {reason_in_recording(*comparison.reference, "reference"), reason_in_recording(*comparison.actual, "actual run"),
        found.empty() ? "" : found.front() + more, reason_in_steps(comparison, same_program),
        reason_in_results(comparison, judged)}) {
    if (!reason.empty()) {
      return reason;
    }
  }
  return "";
}

std::string advice_for_coarse_check(tensor::DType precision) {
  return tensor::size_of(precision) == 2
             ? "a check in float32 sees far smaller errors"
             : "rounding grows fast in this model, so try --steps 1, a larger batch or a lower learning rate";
}

}  // namespace rankwise::check
