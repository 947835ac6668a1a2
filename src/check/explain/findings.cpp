#include "check/judge/findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "check/judge/cause.hpp"
#include "check/judge/culprits.hpp"
#include "check/judge/location.hpp"
#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

std::string model_name(const Comparison& comparison, const Target& target) {
  std::set<int> models;
  for (const Source& source : comparison.layout.expected) {
    models.insert(source.event->model);
  }
  models.erase(-1);
  const auto& types = target.log->model_types;
  return models.size() > 1 && target.model >= 0 && target.model < std::ssize(types) ? types[target.model] : "";
}

report::Finding describe(const Comparison& comparison, const Judged& judged, Explanation cause) {
  const Target& target = *judged.target;
  report::Finding finding{
      .cause = cause.cause,
      .ranks = std::move(cause.ranks),
      .step = target.step,
      .phase = target.phase,
      .name = display_name(target),
      .model = model_name(comparison, target),
      .shape = whole_shape(target.expected.terms.empty() ? TensorEvent{.shape = target.expected.shape}
                                                         : *target.expected.terms.front().event),
      .summary = std::move(cause.summary),
      .error = target.total.non_finite > 0 ? std::numeric_limits<double>::infinity()
                                           : relative(std::sqrt(target.total.error2), target)};
  if (judged.limit.noise > 0) {
    finding.noise = relative(judged.limit.noise, target);
  }
  if (const TensorEvent* part =
          target.model < 0 && target.call == nullptr ? parameter_in_buffer(comparison, target) : nullptr) {
    finding.details.push_back(
        {"seen in", fmt::format("the optimizer's own tensor of {} elements", tensor::numel_of(target.expected.shape))});
    finding.name = part->name;
    finding.shape = whole_shape(*part);
  }
  if (!target.slot.empty()) {
    finding.details.push_back({target.phase == report::Phase::kInput ? "argument" : "result", target.slot});
  }
  return finding;
}

// A flat buffer may leave some of the ranks that compute a gradient with no share of it.
std::set<int> ranks_with_empty_shards(const Comparison& comparison, const Target& target) {
  const auto is_empty_shard = [&](const TensorEvent& event) {
    return event.role == Role::kInitial && event.name == target.name && event.placement && event.placement->flat &&
           tensor::numel_of(event.shape) == 0;
  };
  std::set<int> ranks;
  for (const RankLog& log : comparison.actual->ranks) {
    if (target.phase == report::Phase::kBackward && std::ranges::any_of(log.tensors, is_empty_shard)) {
      ranks.insert(log.rank);
    }
  }
  return ranks;
}

// When every rank is wrong in no pattern that they all cause, a reduction may have spread one rank's fault.
// `also_wrong` are the ranks that are wrong in the tensors which go with this one.
void separate_victims(const Comparison& comparison, const Target& target, const std::set<int>& also_wrong,
                      report::Finding& finding) {
  std::set<int> holders = ranks_with_empty_shards(comparison, target);
  std::ranges::set_intersection(holders, also_wrong, std::back_inserter(finding.ranks));
  std::ranges::sort(finding.ranks);
  finding.ranks.erase(std::ranges::unique(finding.ranks).begin(), finding.ranks.end());
  for (const Piece& piece : target.pieces) {
    holders.insert(piece.ranks.begin(), piece.ranks.end());
  }
  const bool is_reduced = target.phase == report::Phase::kBackward
                              ? target.copies().size() == target.pieces.size()
                              : target.phase == report::Phase::kForward && target.pieces.size() == 1;
  if (!is_reduced || holders.size() < 2 || finding.ranks.size() < holders.size()) {
    return;
  }
  const std::vector<int> began =
      target.phase == report::Phase::kBackward ? ranks_with_wrong_loss(comparison, target.round) : std::vector<int>{};
  if (!began.empty()) {
    finding.details.push_back(
        {"ranks", fmt::format("wrong on {}, but the loss differs only on {}", report::describe_ranks(finding.ranks),
                              report::describe_ranks(began))});
    finding.ranks = began;
  } else if (finding.cause == report::Cause::kValues || finding.cause == report::Cause::kNonFinite) {
    finding.details.push_back({"ranks", fmt::format("wrong on {}; a reduction hides whether all or one began it",
                                                    report::describe_ranks(finding.ranks))});
    finding.ranks.clear();
  }
}

// A small tensor may show too little for the cause that its neighbours prove.
bool is_vague(report::Cause cause) { return cause == report::Cause::kValues || cause == report::Cause::kShard; }

}  // namespace

std::string activation_name(const Target& target) {
  return fmt::format("the {} of {}", noun_of(target.phase), display_name(target));
}

std::string display_name(const Target& target) {
  return target.name.empty() && target.call != nullptr ? target.call->type : target.name;
}

std::vector<report::Finding> describe_origins(const Comparison& comparison, const Round& origins) {
  std::vector<report::Finding> findings;
  std::vector<Round> alike;
  std::map<size_t, std::set<int>> wrong_ranks;
  for (size_t i = 0; i < origins.size(); ++i) {
    size_t group = 0;
    if (i < tuning::kMostExplained) {
      Explanation cause = explain(*origins[i]->target, origins[i]->limit, comparison.actual->world);
      group = std::ranges::find(findings, cause.cause, &report::Finding::cause) - findings.begin();
      const std::vector<int> ranks = cause.ranks;
      // Behind a wrong gradient, others are wrong as its consequence unless they have a pattern of their own.
      if (!findings.empty() && is_vague(cause.cause) && origins[i]->target->phase == report::Phase::kBackward) {
        group = 0;
      } else if (group == findings.size()) {
        findings.push_back(describe(comparison, *origins[i], std::move(cause)));
        alike.emplace_back();
      }
      wrong_ranks[group].insert(ranks.begin(), ranks.end());
    }
    alike[group].push_back(origins[i]);
  }
  for (size_t group = 0; group < findings.size(); ++group) {
    separate_victims(comparison, *alike[group].front()->target, wrong_ranks[group], findings[group]);
  }
  Location location = locate_error(*origins.front()->target, origins.front()->limit);
  findings.front().details.push_back({"where", std::move(location.text)});
  findings.front().map = std::move(location.map);
  for (size_t group = 0; group < findings.size(); ++group) {
    constexpr size_t kNamed = 3;
    std::string names;
    for (size_t i = 1; i < std::min(alike[group].size(), kNamed + 1); ++i) {
      names += (i > 1 ? ", " : "") + alike[group][i]->target->name;
    }
    if (alike[group].size() > kNamed + 1) {
      names += fmt::format(" and {} more", alike[group].size() - kNamed - 1);
    }
    if (!names.empty()) {
      findings[group].details.push_back({"with it", names});
    }
  }
  return findings;
}

report::Finding describe_penalty(const Comparison& comparison, const Judged& judged, double factor) {
  const Target& target = *judged.target;
  const double whole = std::abs(factor) >= 1 ? factor : 1 / factor;
  const bool is_count = std::abs((whole / std::round(whole)) - 1) < tuning::kSameFactor && std::round(whole) != 1;
  // A penalty that does not depend on the samples, such as one on the weights, shows which ranks have it right.
  // In 16 bits a rank's own value is near the reference's too often for that.
  std::set<int> ranks;
  bool is_any_right = false;
  for (const Piece& piece : target.pieces) {
    const bool is_right =
        judged.limit.ratio(piece.distance) <= 1 && tensor::size_of(precision_of(*comparison.reference)) > 2;
    is_any_right |= is_right;
    ranks.insert(piece.ranks.begin(), is_right ? piece.ranks.begin() : piece.ranks.end());
  }
  Explanation cause{
      .cause = is_any_right ? report::Cause::kReplicas : (is_count ? report::Cause::kScale : report::Cause::kValues),
      .summary = fmt::format("the ranks' values, weighted as their losses weight them, come to {:.4g} times the "
                             "reference's, and the gradients differ with them",
                             factor),
      .ranks = is_any_right || is_count ? std::vector(ranks.begin(), ranks.end()) : std::vector<int>{}};
  report::Finding finding = describe(comparison, judged, std::move(cause));
  finding.error = std::abs(factor - 1);
  return finding;
}

report::Finding describe_missed_update(const Comparison& comparison, const Judged& judged,
                                       const std::vector<int>& ranks) {
  const bool is_replica = judged.target->copies().size() < judged.target->pieces.size();
  return describe(
      comparison, judged,
      {.cause = is_replica ? report::Cause::kReplicas : report::Cause::kStale,
       .summary = fmt::format("it kept its bits on {}, while {} moved: the update is small, but it is missing",
                              report::describe_ranks(ranks), is_replica ? "another rank's copy" : "the reference's"),
       .ranks = ranks});
}

report::Finding describe_gap(const Comparison& comparison, const SampleGap& gap) {
  report::Finding finding{
      .step = comparison.step_of(gap.round), .phase = report::Phase::kInput, .name = gap.name, .shape = gap.shape};
  const std::string unseen = fmt::format("{} of the reference's {} samples are on no rank", gap.unseen, gap.expected);
  const bool all_repeat =
      gap.repeating_ranks.size() + 1 == comparison.actual->ranks.size() && gap.foreign_ranks.size() > 1;
  if (gap.foreign > 0 && !all_repeat) {
    finding.cause = std::ssize(gap.foreign_ranks) < std::ssize(comparison.actual->ranks) ? report::Cause::kShard
                                                                                         : report::Cause::kValues;
    finding.ranks = gap.foreign_ranks;
    finding.summary = fmt::format("{} samples are none of the reference's, and {}", gap.foreign, unseen);
  } else if (!gap.repeating_ranks.empty()) {
    finding.cause = report::Cause::kShard;
    finding.ranks = gap.repeating_ranks;
    finding.summary = gap.unseen > 0 ? "ranks read the same samples, and " + unseen
                                     : "every data-parallel rank reads the same samples, so all but one work in vain";
    finding.details.push_back({"advice", "give each rank its own part of the data, as a DistributedSampler does"});
  } else {
    finding.cause = report::Cause::kValues;
    finding.summary = unseen;
  }
  return finding;
}

}  // namespace rankwise::check
