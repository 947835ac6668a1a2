#include "check/explain/findings.hpp"

#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "check/explain/backward_path.hpp"
#include "check/explain/bias.hpp"
#include "check/explain/cause.hpp"
#include "check/explain/culprits.hpp"
#include "check/explain/location.hpp"
#include "check/explain/loss.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using Origins = std::vector<JudgedPair>;
using Findings = std::vector<report::Finding>;

std::string model_name(const Comparison& comparison, const TensorPair& pair) {
  std::set<int> models;
  for (const RecordedTensor& source : comparison.layout.reference) {
    models.insert(source.event->model);
  }
  models.erase(-1);
  const auto& types = pair.log->model_types;
  return models.size() > 1 && pair.model >= 0 && pair.model < std::ssize(types) ? types[pair.model] : "";
}

report::Finding finding_at(const Comparison& comparison, const JudgedPair& judged, Explanation explanation) {
  const TensorPair& pair = *judged.pair;
  report::Finding finding{.cause = explanation.cause,
                          .ranks = std::move(explanation.ranks),
                          .step = pair.step,
                          .phase = pair.phase,
                          .name = pair.display_name(),
                          .model = model_name(comparison, pair),
                          .shape = whole_shape(pair.reference.terms.empty() ? TensorEvent{.shape = pair.reference.shape}
                                                                            : *pair.reference.terms.front().event),
                          .summary = std::move(explanation.summary),
                          .error = pair.relative_error(pair.total)};
  if (judged.limit.noise > 0) {
    finding.noise = pair.relative(judged.limit.noise);
  }
  if (pair.phase >= Phase::kState) {
    const TensorEvent& event = *pair.reference.terms.front().event;
    finding.name = state_name(event);
    finding.model = owner_of_state(event);
    finding.source = pair.phase == Phase::kSave ? pair.shards.front().value.terms.front().event->origin : "";
    return finding;
  }
  for (const auto& [fact, number] : pair.log->facts) {
    if (fact.starts_with(facts::kNumberOfModel) && number == std::to_string(pair.model)) {
      finding.details.push_back(
          {"model", fact.substr(std::string_view(facts::kNumberOfModel).size()) + ", which no optimizer trains"});
    }
  }
  if (const TensorEvent* part =
          pair.model < 0 && pair.call == nullptr ? parameter_in_buffer(comparison, pair) : nullptr) {
    finding.details.push_back(
        {"seen in", fmt::format("the optimizer's own tensor of {} elements", tensor::numel_of(pair.reference.shape))});
    finding.name = part->name;
    finding.shape = whole_shape(*part);
  }
  if (!pair.slot.empty()) {
    finding.details.push_back({pair.phase == Phase::kInput ? "argument" : "result", pair.slot});
  }
  return finding;
}

// Whether `cause` only says that values differ. A small tensor may show too little for its neighbours' cause.
bool is_vague(Cause cause) { return cause == Cause::kValues || cause == Cause::kShard; }

std::vector<std::string> names_of(const JudgedPairs& group) {
  std::vector<std::string> names;
  for (const JudgedPair* judged : group) {
    const TensorPair& pair = *judged->pair;
    names.push_back(pair.phase == Phase::kState ? state_name(*pair.reference.terms.front().event) : pair.name);
  }
  return names;
}

// One finding for each cause among `origins`. Only the first pays for the search for a pattern and a location.
Findings describe_values(const Comparison& comparison, const Origins& origins, const std::vector<int>& culprits = {}) {
  Findings findings;
  std::vector<JudgedPairs> groups;
  std::map<size_t, std::set<int>> wrong_ranks;
  for (size_t i = 0; i < origins.size(); ++i) {
    size_t group = 0;
    if (i < tuning::kMaxExplained) {
      const Explanation explanation = classify_cause(origins[i], comparison.actual->world, i == 0);
      group = std::ranges::find(findings, explanation.cause, &report::Finding::cause) - findings.begin();
      // Gradients that follow a wrong one are its consequence, unless they have a specific cause of their own.
      if (!findings.empty() && is_vague(explanation.cause) && origins[i].pair->phase >= Phase::kBackward &&
          origins[i].pair->phase != Phase::kUpdate) {
        group = 0;
      } else if (group == findings.size()) {
        findings.push_back(finding_at(comparison, origins[i], explanation));
        groups.emplace_back();
      }
      wrong_ranks[group].insert(explanation.ranks.begin(), explanation.ranks.end());
    }
    groups[group].push_back(&origins[i]);
  }
  for (size_t group = 0; group < findings.size(); ++group) {
    separate_victims(comparison, *groups[group].front()->pair, wrong_ranks[group], culprits, findings[group]);
    if (group == 0) {
      add_location(origins.front(), findings.front());
    }
    report::name_the_others(names_of(groups[group]), findings[group]);
  }
  return findings;
}

Findings describe_gradients(const Comparison& comparison, Origins origins) {
  const TensorPair& first = *origins.front().pair;
  const std::vector<OutputGradient> gradients = output_gradients_of(comparison, first.iteration);
  const report::Finding effect =
      finding_at(comparison, origins.front(), classify_cause(origins.front(), comparison.actual->world, false));
  if (std::optional<report::Finding> loss = find_wrong_loss(comparison, gradients, first, effect)) {
    return {*loss};
  }
  // A specific cause speaks for itself, even if it is not that of the gradient nearest to the fault.
  BackwardPlace place = place_in_backward_pass(comparison, gradients, origins);
  if (place.origin > 0 && !is_vague(effect.cause)) {
    place = {};
  }
  std::rotate(origins.begin(), origins.begin() + static_cast<std::ptrdiff_t>(place.origin),
              origins.begin() + static_cast<std::ptrdiff_t>(place.origin) + 1);
  Findings findings = describe_values(comparison, origins, place.ranks);
  if (!place.evidence.empty() && (!place.is_at_weight || is_vague(effect.cause))) {
    findings.front().details.push_back({"evidence", place.evidence});
  }
  return findings;
}

Findings describe_output(const Comparison& comparison, const Origins& origins) {
  Findings findings = describe_values(comparison, origins);
  report::Finding& finding = findings.front();
  const TensorPair& pair = *origins.front().pair;
  const RecordedTensor& output = pair.reference.terms.front();
  const bool is_returned_loss =
      pair.call->parent < 0 && !pair.call->mark && tensor::numel_of(pair.reference.shape) == 1;
  if ((pair.call->criterion || is_returned_loss) && output_gradient(*output.log, *output.event) != nullptr) {
    finding.phase = Phase::kLoss;
    finding.source = backward_source(*comparison.actual, pair.iteration, finding.ranks);
  } else if (const std::string bias = describe_repeated_bias(comparison, origins.front()); !bias.empty()) {
    finding.cause = Cause::kValues;
    finding.summary = bias;
    std::erase_if(finding.details, [](const report::Detail& detail) { return detail.label == "ranks"; });
  }
  return findings;
}

// describe() has an overload for each kind of Fault.

Findings describe(const Comparison& comparison, const Origins& origins, WrongValues /*fault*/) {
  const Phase phase = origins.front().pair->phase;
  if (phase == Phase::kBackward) {
    return describe_gradients(comparison, origins);
  }
  return phase == Phase::kForward ? describe_output(comparison, origins) : describe_values(comparison, origins);
}

// The reference may equal a copy only because it had that rank's samples. So only a majority can clear a rank.
Findings describe(const Comparison& comparison, const Origins& origins, UnequalCopies /*fault*/) {
  const JudgedPair& judged = origins.front();
  if (classify_cause(judged, comparison.actual->world, false).cause == Cause::kUnreduced) {
    return describe(comparison, origins, WrongValues{});
  }
  std::set<int> ranks;
  for (const Shards& copies : judged.pair->copies()) {
    for (const Shard* copy : copies) {
      const auto differs = [&](const Shard* other) { return other != copy && judged.disagree(*copy, *other); };
      if (2 * std::ranges::count_if(copies, differs) >= std::ssize(copies)) {
        ranks.insert(copy->ranks.begin(), copy->ranks.end());
      }
    }
  }
  report::Finding finding =
      finding_at(comparison, judged, {Cause::kReplicas, "the ranks' copies disagree", {ranks.begin(), ranks.end()}});
  finding.error = finding.noise = std::nullopt;
  if (judged.pair->phase == Phase::kBackward) {
    finding.details.push_back({"advice", "if no wrapper such as DDP holds it, reduce its gradient before the step"});
  }
  return {finding};
}

Findings describe(const Comparison& comparison, const Origins& /*origins*/, const OtherRate& rate) {
  const bool is_on_all = rate.ranks.size() == comparison.actual->ranks.size();
  return {report::Finding{.cause = is_on_all ? Cause::kScale : Cause::kReplicas,
                          .ranks = rate.ranks,
                          .step = comparison.step_of(rate.iteration),
                          .phase = Phase::kState,
                          .name = "the learning rate",
                          .summary = fmt::format("it is {:.6g} on rank {}, and {:.6g} in the reference", rate.actual,
                                                 rate.ranks.front(), rate.reference)}};
}

Findings describe(const Comparison& /*comparison*/, const Origins& /*origins*/, const std::vector<SavedGap>& gaps) {
  std::vector<std::string> names;
  std::ranges::for_each(gaps, [&](const SavedGap& gap) { names.push_back(gap.finding.name); });
  report::Finding finding = gaps.front().finding;
  report::name_the_others(names, finding);
  finding.details.push_back({"advice",
                             "gather the whole state before one rank saves it, or save DTensors with "
                             "torch.distributed.checkpoint, under keys that mean the same on every rank"});
  return {finding};
}

Findings describe(const Comparison& comparison, const Origins& /*origins*/, const WrongAuxiliaryLoss& loss) {
  const auto& [judged, factor] = loss;
  const double whole = std::abs(factor) >= 1 ? factor : 1 / factor;
  const bool is_count = std::abs((whole / std::round(whole)) - 1) < tuning::kSameFactor && std::round(whole) != 1;
  // A term that does not depend on the samples, such as a penalty on the weights, shows which ranks have it right. In
  // 16 bits a rank's own value is near the reference's too often for that.
  std::set<int> ranks;
  bool is_any_right = false;
  for (const Shard& shard : judged.pair->shards) {
    const bool is_right =
        judged.limit.ratio(shard.distance) <= 1 && tensor::size_of(precision_of(*comparison.reference)) > 2;
    is_any_right |= is_right;
    if (!is_right) {
      ranks.insert(shard.ranks.begin(), shard.ranks.end());
    }
  }
  Explanation cause{
      .cause = is_any_right ? Cause::kReplicas : (is_count ? Cause::kScale : Cause::kValues),
      .summary = fmt::format("the ranks' values, weighted as their losses weight them, come to {:.4g} times the "
                             "reference's, and the gradients differ with them",
                             factor),
      .ranks = is_any_right || is_count ? std::vector(ranks.begin(), ranks.end()) : std::vector<int>{}};
  report::Finding finding = finding_at(comparison, judged, std::move(cause));
  finding.error = std::abs(factor - 1);
  return {finding};
}

Findings describe(const Comparison& comparison, const Origins& origins, const MissedUpdate& missed) {
  const bool is_replica = origins[0].pair->copies().size() < origins[0].pair->shards.size();
  const std::string summary =
      fmt::format("it kept its bits on {}, while {} moved: the update is small, but it is missing",
                  report::describe_ranks(missed.ranks), is_replica ? "another rank's copy" : "the reference's");
  return {finding_at(comparison, origins[0], {is_replica ? Cause::kReplicas : Cause::kStale, summary, missed.ranks})};
}

Findings describe(const Comparison& comparison, const Origins& /*origins*/, const SampleMismatch& mismatch) {
  report::Finding finding{.step = comparison.step_of(mismatch.iteration),
                          .phase = Phase::kInput,
                          .name = mismatch.name,
                          .shape = mismatch.shape};
  const std::string missing =
      fmt::format("{} of the reference's {} samples are on no rank", mismatch.missing, mismatch.reference_samples);
  const bool all_repeat =
      mismatch.repeating_ranks.size() + 1 == comparison.actual->ranks.size() && mismatch.ranks_with_extra.size() > 1;
  if (mismatch.extra > 0 && !all_repeat) {
    finding.cause =
        std::ssize(mismatch.ranks_with_extra) < std::ssize(comparison.actual->ranks) ? Cause::kShard : Cause::kValues;
    finding.ranks = mismatch.ranks_with_extra;
    finding.summary = fmt::format("{} samples are none of the reference's, and {}", mismatch.extra, missing);
  } else if (!mismatch.repeating_ranks.empty()) {
    finding.cause = Cause::kShard;
    finding.ranks = mismatch.repeating_ranks;
    finding.summary = mismatch.missing > 0
                          ? "ranks read the same samples, and " + missing
                          : "every data-parallel rank reads the same samples, so all but one work in vain";
    finding.details.push_back({"advice", "give each rank its own part of the data, as a DistributedSampler does"});
  } else {
    finding.cause = Cause::kValues;
    finding.summary = missing;
  }
  return {finding};
}

Findings describe(const Comparison& /*comparison*/, const Origins& /*origins*/, const SkippedStep& skipped) {
  return {report::Finding{
      .cause = Cause::kStale,
      .ranks = skipped.ranks,
      .step = skipped.step,
      .phase = Phase::kUpdate,
      .name = skipped.weight == nullptr ? "all weights" : skipped.weight->name,
      .shape = skipped.weight == nullptr ? tensor::Shape{} : whole_shape(*skipped.weight),
      .summary = fmt::format("the optimizer's step was left out on {}, while rank {} took it",
                             report::describe_ranks(skipped.ranks), skipped.leader),
      .details = {
          {"advice", "a step that is skipped, as on a loss that is not finite, must be skipped by all ranks"}}}};
}

// The gradients of outputs have no rows of their own, so the table shows a wrong loss by its finding.
void add_row_for_loss(report::Report& report) {
  const report::Finding& loss = report.findings.front();
  const auto later = std::ranges::find_if(report.tensors, [&](const report::TensorRow& row) {
    return std::pair(row.step, row.phase) > std::pair(loss.step.value_or(0), Phase::kLoss);
  });
  report.tensors.insert(later, {.step = loss.step.value_or(0),
                                .phase = Phase::kLoss,
                                .name = loss.name,
                                .shape = loss.shape.value_or(tensor::Shape{}),
                                .error = loss.error.value_or(0),
                                .noise = loss.noise.value_or(0),
                                .wrong = true});
}

}  // namespace

void explain(const Comparison& comparison, Judgement& judgement) {
  report::Report& report = judgement.report;
  if (is_mismatch(report)) {
    report.findings =
        std::visit([&](const auto& fault) { return describe(comparison, judgement.origins, fault); }, judgement.fault);
    report.consequences = std::max<std::int64_t>(0, report.consequences - std::ssize(report.findings));
    if (report.findings.front().phase == Phase::kLoss) {
      add_row_for_loss(report);
    }
  }
  if (judgement.is_hidden_by_clipping) {
    report.findings.front().details.push_back(
        {"clipping", "it hides this fault for as long as the gradients are over its limit"});
  }
  if (judgement.begins_in_clipping) {
    report.findings.front().details.push_back(
        {"clipping",
         "the gradients are right before it, and wrong after it. A norm must cover every rank's shards, and count each "
         "copy once"});
  }
  if (judgement.harmless_error) {
    report.warnings = describe_values(comparison, {*judgement.harmless_error});
    report.warnings.front().details.push_back(
        {"effect", "none in these steps, but this output is right on other ranks or steps"});
  }
}

}  // namespace rankwise::check
