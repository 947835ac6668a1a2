#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/explain/output_gradients.hpp"
#include "check/replay/plan.hpp"
#include "report/describe.hpp"

namespace rankwise::check {
namespace {

bool begins_with_weighting(const Judgement& judgement) {
  return is_mismatch(judgement.report) && judgement.report.findings.front().cause == Cause::kWeighting &&
         judgement.first() != nullptr;
}

// Gives all parts of an output's gradient one factor, the harmonic mean of theirs. For a mean of means that is the
// factor of a right loss.
void add_even_weights(const Judgement& judgement, LossWeights& weights) {
  for (const OutputGradient& gradient : output_gradients_of(*judgement.comparison, judgement.first()->iteration)) {
    if (!gradient.downstream.empty() || !gradient.wrong_ranks().empty()) {
      continue;
    }
    std::vector<OutputGradient::Part> parts = gradient.parts;
    std::erase_if(parts, [](const OutputGradient::Part& part) { return part.factor == 0; });
    double mean_share = 0;
    for (const OutputGradient::Part& part : parts) {
      mean_share += 1 / part.factor / static_cast<double>(parts.size());
    }
    for (const OutputGradient::Part& part : parts) {
      const RecordedTensor& output = part.shard->value.terms.front();
      const RankLog& log = *output.run->rank(part.rank);
      const TensorEvent* own = log.find(output.event->key);
      const auto call = own == nullptr ? log.calls.end() : std::ranges::find(log.calls, own->call, &CallEvent::id);
      if (call != log.calls.end()) {
        weights[part.rank].try_emplace(call->pass, 1 / part.factor / mean_share);
      }
    }
  }
}

struct Reweighted {
  report::Report report;
  int last_step = 0;  ///< The last in which the losses were weighted anew.
};

// A step's weights are known only once all before it are right, so each step takes a run.
Reweighted check_reweighted(CheckRuns& runs, Judgement judgement) {
  int step = -1;
  for (int made = 0; made < tuning::kReweightedSteps && begins_with_weighting(judgement) &&
                     judgement.report.findings.front().step > step;
       ++made) {
    step = *judgement.report.findings.front().step;
    add_even_weights(judgement, runs.settings.loss_weights);
    runs.record_actual_as("actual-reweighted");
    judgement = runs.judge();
  }
  return {begins_with_weighting(judgement) ? judgement.report : decide(runs).report, step};
}

}  // namespace

void look_past_weighting(CheckRuns& runs, const Judgement& judgement, report::Report& report) {
  // A reference that begins each step from the ranks' weights has taken in their fault.
  if (!begins_with_weighting(judgement) || runs.comparison() == nullptr || runs.replay.contains(kReplayedRestarts)) {
    return;
  }
  Reweighted next;
  try {
    next = check_reweighted(runs, judgement);
  } catch (const EarlyVerdict&) {
    return;
  }
  constexpr const char* kPremise = "with the ranks' losses weighted rightly";
  std::vector<report::Detail>& details = report.findings.front().details;
  if (is_pass(next.report) && next.report.basis != report::Basis::kRules) {
    details.push_back({"otherwise", fmt::format("{}, {}", kPremise, report::headline(next.report))});
  }
  if (!is_mismatch(next.report)) {
    return;
  }
  report::Finding finding = next.report.findings.front();
  if (finding.cause == Cause::kWeighting && finding.step > next.last_step) {
    details.push_back({"otherwise", fmt::format("{}, nothing differs before step {}", kPremise, *finding.step)});
  } else if (finding.phase != Phase::kLoss || finding.step > next.last_step) {
    // One factor cannot mend a loss of several terms, so another fault of the same loss may be of the check's making.
    finding.details.push_back({"shows", kPremise});
    report.findings.push_back(std::move(finding));
  }
}

}  // namespace rankwise::check
