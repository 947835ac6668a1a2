#include <fmt/format.h>

#include "base/describe_count.hpp"
#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/judge/inconclusive_reasons.hpp"
#include "check/judge/unequal_reference.hpp"
#include "check/replay/plan.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

const Run* run_alone(const CheckRuns& runs) {
  const bool is_alone = runs.reference.size() == 1 && runs.reference[0].world == 1 && runs.judge_options.same_program;
  return is_alone ? runs.reference.data() : nullptr;
}

bool has_ranks(const CheckRuns& runs) { return runs.actual.size() == 1 && runs.actual[0].ranks.size() > 1; }

report::Report report_of_rules(const Run& run, RuleResults results) {
  std::ranges::stable_sort(results.faults, {}, [](const report::Finding& f) { return std::pair(f.step, f.phase); });
  results.faults.resize(std::min<size_t>(results.faults.size(), 1));
  return {.verdict = results.faults.empty() ? Verdict::kConsistent : Verdict::kMismatch,
          .subject = fmt::format("{} against each other, {}", base::describe_count(run.world, "rank"),
                                 base::describe_count(count_steps(run.ranks.front()).steps, "step")),
          .compared = results.checked,
          .findings = std::move(results.faults),
          .warnings = std::move(results.warnings),
          .unchecked = std::move(results.unchecked),
          .basis = report::Basis::kRules};
}

RuleResults check_training(const Run& run, const Run* alone) {
  RuleResults results;
  check_copies(run, alone, results);
  check_own_sums(run, alone, results);
  return results;
}

// One step of one process, on the first rank's data in the place of every rank's.
std::vector<Run> record_first_rank_repeated(CheckRuns& runs) {
  if (runs.first_rank_repeated.empty() || run_alone(runs) == nullptr) {
    return {};
  }
  RecordSettings settings = runs.settings;
  settings.steps = 1;
  settings.feeds_rules = true;
  return runs.try_reference_with("reference-first-rank", settings, runs.first_rank_repeated).runs;
}

// One step of one process, on the first rank's data alone.
std::vector<Run> record_first_rank_alone(CheckRuns& runs) {
  RecordSettings settings = runs.settings;
  settings.steps = 1;
  return runs.try_reference_with("reference-own-batch", settings, runs.first_rank_alone).runs;
}

// A model may mix the samples of a batch, as a contrastive head or a router with a capacity does. Its output is then
// wrong on every rank only because their batches were joined, and right if the reference has just one rank's samples.
bool is_caused_by_joining(CheckRuns& runs, const Judgement& judgement) {
  const TensorPair* first = judgement.first();
  if (first == nullptr || first->phase != Phase::kForward || first->iteration > 0 ||
      !runs.replay.contains(kReplayedRates) || is_right_on_some_rank(judgement.origins.front()) || first->summed) {
    return false;
  }
  const std::vector<Run> own = record_first_rank_alone(runs);
  const TraceComparison traces(own, runs.actual);
  const double limit = first->relative(judgement.origins.front().limit.whole);
  return traces.only() != nullptr && std::ranges::any_of(traces.only()->pairs, [&](const TensorPair& pair) {
           return pair.phase == Phase::kForward && pair.relative_error(pair.total) <= limit &&
                  pair.reference.terms.front().event->key == first->reference.terms.front().event->key;
         });
}

// If nothing was drawn, one process must make the first rank's inputs from that rank's batch. If it makes others, the
// ranks' inputs do not differ just because their batches were joined.
bool is_mixing_ruled_out(CheckRuns& runs) {
  const RankLog& first = runs.actual[0].ranks.front();
  if (first.facts.contains(facts::kDrawsData) || !first.other_draws().empty() ||
      !runs.replay.contains(kReplayedBatches) || run_alone(runs) == nullptr) {
    return false;
  }
  const std::vector<Run> own = record_first_rank_alone(runs);
  return own.size() == 1 && std::ranges::any_of(first.with_role(Role::kInput), [&](const TensorEvent* input) {
           const TensorEvent* expected = input->iteration == 0 ? own[0].ranks.front().find(input->key) : nullptr;
           if (expected == nullptr || input->computed || input->shape != expected->shape || input->shape.empty()) {
             return false;
           }
           const tensor::Distance distance = tensor::distance(runs.actual[0].open(*input), own[0].open(*expected));
           return distance.error2 > std::pow(tuning::rule_limit(input->dtype), 2) * distance.expected2;
         });
}

// The reference has agreed, so a broken rule is only a warning. Dropout was off, though, which hides ranks that share
// a replica and draw other masks for it. So if the rules hold, they must also hold in a run with dropout on.
void check_after_pass(CheckRuns& runs, report::Report& report) {
  const Run& run = runs.actual.front();
  if (run_alone(runs) == nullptr) {
    return;
  }
  const RuleResults neutralised = check_training(run, run_alone(runs));
  std::ranges::copy(neutralised.faults, std::back_inserter(report.warnings));
  const bool shares_replicas = run.count_data_groups() < std::ssize(run.ranks) || is_pipeline(run);
  if (!neutralised.faults.empty() || !run.fact(facts::kDropout) || !shares_replicas) {
    return;
  }
  const std::vector<Run>& kept = runs.with_dropout();
  RuleResults results = kept.size() == 1 ? check_training(kept[0], run_alone(runs)) : RuleResults{};
  if (results.faults.empty()) {
    return;
  }
  report = report_of_rules(kept[0], std::move(results));
  report::Finding& finding = report.findings.front();
  finding.details.push_back({"dropout", "this shows only while it is on"});
  if (finding.cause == Cause::kUnreduced || finding.cause == Cause::kReplicas) {
    finding.cause = Cause::kReplicas;
    finding.summary = "the ranks' copies disagree";
    finding.details.push_back({"advice", "ranks that share a replica need the same masks, so give them one seed"});
  }
}

}  // namespace

void require_initialised(CheckRuns& runs, const std::vector<Run>& recorded, Side side) {
  RuleResults results;
  for (const Run& run : recorded) {
    check_initialised(run, results);
    if (!results.faults.empty()) {
      results.faults.front().run = name_of(side);
      throw EarlyVerdict{report_of_rules(run, std::move(results))};
    }
  }
  std::ranges::copy(results.warnings, std::back_inserter(runs.warnings));
}

void require_shared_inputs(CheckRuns& runs) {
  RuleResults results;
  if (has_ranks(runs)) {
    check_declared_inputs(runs.actual[0], results);
  }
  if (!results.faults.empty()) {
    throw EarlyVerdict{report_of_rules(runs.actual[0], std::move(results))};
  }
}

report::Report judge_by_rules(CheckRuns& runs, const std::string& reason) {
  if (!has_ranks(runs) || runs.is_repeat()) {
    return inconclusive(reason);
  }
  const Run& run = runs.actual[0];
  RuleResults results = check_training(run, run_alone(runs));
  check_combined_inputs(run, results);
  if (results.faults.empty() && results.checked == 0) {
    return inconclusive(reason);
  }
  if (const std::vector<Run> repeated = results.faults.empty() ? record_first_rank_repeated(runs) : std::vector<Run>{};
      repeated.size() == 1) {
    check_gradient_scale(run, repeated[0], results);
  }
  results.unchecked.insert(
      results.unchecked.begin(),
      {"the forward pass and the loss", "with no reference, a wrong loss or wrong tensor parallelism would not show"});
  report::remove_repeats(results.unchecked);
  report::Report report = report_of_rules(run, std::move(results));
  if (is_mismatch(report)) {
    report.notes.push_back("no reference could be made: " + reason);
  } else {
    report.reason = reason;
  }
  return report;
}

void apply_rules(CheckRuns& runs, Decision& decision) {
  Judgement& judgement = decision.judgement;
  if (!has_ranks(runs) || runs.is_repeat() || reason_for_unequal_models(runs.actual[0])) {
    return;
  }
  if (judgement.why_no_reference == kMixesSamples && is_mixing_ruled_out(runs)) {
    runs.judge_options.may_mix_samples = false;
    judgement = runs.judge();
  }
  if (!judgement.why_no_reference.empty()) {
    // The comparison may have found copies that disagree, by a layout that the rules do not know.
    if (report::Report report = judge_by_rules(runs, judgement.why_no_reference);
        is_mismatch(report) || !is_mismatch(judgement.report)) {
      decision.settle(std::move(report));
    }
  } else if (is_mismatch(judgement.report) && is_caused_by_joining(runs, judgement)) {
    const std::string reason = fmt::format(
        "the output of {} depends on which samples share a batch, so no one batch is the ranks' equal; if it should "
        "see all ranks' samples, divide the batch size by the world size to check that",
        judgement.first()->display_name());
    decision.settle(judge_by_rules(runs, reason));
  } else if (judgement.report.verdict == Verdict::kInconclusive) {
    if (RuleResults results = check_training(runs.actual[0], run_alone(runs));
        !results.faults.empty() && results.faults.front().cause != Cause::kNonFinite) {
      decision.settle(report_of_rules(runs.actual[0], std::move(results)));
    }
  } else if (is_pass(judgement.report) && !runs.options.exact) {
    check_after_pass(runs, judgement.report);
    if (is_mismatch(judgement.report)) {
      decision.settle(std::move(judgement.report));
    }
  }
}

void add_data_warnings(const CheckRuns& runs, report::Report& report) {
  RuleResults results;
  const bool is_data_at_fault = is_mismatch(report) && report.findings.front().phase == Phase::kInput;
  if (runs.actual.size() == 1 && !is_data_at_fault) {
    check_data(runs.actual[0], run_alone(runs), results);
  }
  if (const auto site = fact_of(runs.reference, facts::kSameDraws)) {
    results.warnings.push_back(
        {.cause = Cause::kSameDraws,
         .summary = fmt::format("ranks with different samples draw the same random numbers for them, at {}", *site),
         .details = {{"advice", "once the model is built, give each data-parallel rank a seed of its own"}}});
  }
  std::ranges::copy(results.warnings, std::back_inserter(report.warnings));
  std::ranges::copy(results.unchecked, std::back_inserter(report.unchecked));
}

}  // namespace rankwise::check
