#include "check/judge/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "check/judge/cause.hpp"
#include "check/judge/coverage.hpp"
#include "check/judge/findings.hpp"
#include "check/judge/inconclusive_reasons.hpp"
#include "check/judge/penalty.hpp"
#include "check/judge/sign_flips.hpp"
#include "check/judge/tuning.hpp"
#include "check/judge/uneven_steps.hpp"
#include "check/judge/unmoved.hpp"

namespace rankwise::check {
namespace {

Round wrong_in(const Round& round, report::Phase phase) {
  Round wrong;
  std::ranges::copy_if(round, std::back_inserter(wrong),
                       [&](const Judged* judged) { return judged->target->phase == phase && judged->is_wrong(); });
  return wrong;
}

// Starting weights that match no slice of the reference's are wrong under any alignment.
Round without_guesses(Round origins) {
  std::erase_if(origins, [](const Judged* judged) {
    return judged->target->alignment == Alignment::kGuessed && !judged->target->is_start();
  });
  return origins;
}

class Judge {
 public:
  Judge(const Comparison& comparison, const Noise& noise, const Standard& standard)
      : comparison_(comparison),
        standard_(standard),
        measured_(noise.is_measured()),
        skip_(skipped_step(*comparison.reference) ? std::nullopt : skipped_step(*comparison.actual)) {
    const std::vector<Limit> limits = noise.limits(comparison);
    for (size_t i = 0; i < limits.size(); ++i) {
      const Target& target = comparison.targets[i];
      Judged judged{.target = &target, .limit = standard.exact ? Limit{} : limits[i]};
      judged.ratio = standard.exact && !target.total.same_bits ? 2 : judged.limit.ratio(target.total);
      judged.is_partial = judged.is_wrong() && target.summed && limits[i].ratio(*target.summed) <= 1;
      if (!target.unclipped || !standard.ignores_unclipped) {
        judged_.push_back(judged);
      }
    }
    mark_right_elsewhere(judged_);
    for (const Judged& judged : judged_) {
      rounds_[judged.target->round].push_back(&judged);
    }
    for (const SampleGap& gap : comparison.gaps) {
      rounds_.try_emplace(gap.round);
    }
    for (const SampleGap& gap : comparison.evaluation_gaps) {
      rounds_.try_emplace(gap.round);
    }
  }

  Judgement run() {
    report::Report& report = result_.report;
    const Sensitivity sensitivity = sensitivity_of(judged_);
    report.subject = subject();
    report.sensitivity = result_.typical_sensitivity = sensitivity.typical;
    report.unchecked = unrecorded_and_unexercised(comparison_);
    const std::optional<std::string> excuse = excuse_own_training(*comparison_.actual);
    if (excuse && !comparison_.layout.paired) {
      report.verdict = report::Verdict::kInconclusive;
      report.reason = *excuse;
      return std::move(result_);
    }
    const bool decided =
        std::ranges::any_of(rounds_, [&](const auto& round) { return decide(round.first, round.second); });
    const bool has_skipped = decide_skipped_step();
    tabulate();
    if (!decided && !has_skipped) {
      conclude(sensitivity);
    }
    report::remove_repeats(report.unchecked);
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::string subject() const {
    int steps = 0;
    for (const Target& target : comparison_.targets) {
      steps = std::max(steps, target.round < comparison_.rounds ? target.step + 1 : 0);
    }
    const std::vector<StepEvent>& taken = comparison_.reference->ranks.front().steps;
    const std::string kind = taken.empty() ? "optimizer" : taken.front().kind;
    const char* unit = kind == "backward" ? "backward pass" : (kind == "call" ? "update" : "optimizer step");
    return fmt::format("{} against {}, {}", count_of(comparison_.actual->world, "rank"),
                       count_of(comparison_.reference->world, "rank"),
                       count_of(steps, comparison_.forward_only ? "model call" : unit));
  }

  void conclude(const Sensitivity& sensitivity) {
    report::Report& report = result_.report;
    report.reason = obstacle_to_pass(comparison_, judged_, standard_.same_program);
    const bool same_bits = std::ranges::all_of(judged_, [](const Judged& judged) {
      const Target& target = *judged.target;
      return target.total.same_bits || (target.summed && target.summed->error2 == 0) ||
             (judged.is_wrong() && (target.per_batch || target.alignment == Alignment::kGuessed));
    });
    if (!report.reason.empty()) {
      report.verdict = report::Verdict::kInconclusive;
    } else if (same_bits || standard_.exact) {
      report.verdict = report::Verdict::kIdentical;
      report.sensitivity = 0;
    } else if (sensitivity.typical.value_or(0) >= tuning::kCoarsestSensitivity) {
      report.verdict = report::Verdict::kInconclusive;
      report.reason = fmt::format(
          "rounding alone moves the results so much that an error of {:.2g} of their size could pass; check in float32",
          *sensitivity.typical);
    } else {
      report.verdict = measured_ ? report::Verdict::kRounding : report::Verdict::kClose;
      report.sensitivity = sensitivity.largest;
      std::ranges::copy(sensitivity.outliers, std::back_inserter(report.unchecked));
      warn_of_error_without_effect();
    }
  }

  void warn_of_error_without_effect() {
    const auto first = std::ranges::find_if(judged_, [](const Judged& judged) {
      return judged.is_right_elsewhere && !judged.is_partial && !judged.target->contested;
    });
    if (first != judged_.end() && standard_.same_program) {
      report::Finding& warning = result_.report.warnings.emplace_back(describe_origins(comparison_, {&*first}).front());
      warning.details.push_back({"effect", "none in these steps, but this output is right on other ranks or steps"});
    }
  }

  // An activation that differs and has been found harmless was not the same thing in both runs.
  void tabulate() {
    report::Report& report = result_.report;
    report.not_compared = comparison_.not_compared;
    std::ranges::copy(comparison_.unchecked, std::back_inserter(report.unchecked));
    for (const Judged& judged : judged_) {
      const Target& target = *judged.target;
      const bool is_first = &target == result_.first;
      const bool follows = report.verdict == report::Verdict::kMismatch &&
                           (result_.first == nullptr || &target > result_.first) &&
                           target.alignment != Alignment::kGuessed && !target.per_batch;
      const bool wrong = is_first || (judged.is_wrong() && !judged.is_partial);
      if (wrong && target.call != nullptr && !is_first && !follows) {
        ++report.not_compared;
        report.unchecked.push_back({activation_name(target), why_not_wrong(target)});
        continue;
      }
      ++report.compared;
      report.consequences += wrong && report.verdict == report::Verdict::kMismatch ? 1 : 0;
      const tensor::Distance& distance =
          judged.is_partial && !wrong ? target.summed.value_or(target.total) : target.total;
      report.tensors.push_back(
          {.step = target.step,
           .phase = target.phase,
           .name = display_name(target) + (target.unclipped ? " before clipping" : ""),
           .shape = target.expected.shape,
           .error = distance.non_finite > 0 ? HUGE_VAL : relative(std::sqrt(distance.error2), target),
           .noise = relative(judged.limit.noise, target),
           .limit = relative(judged.limit.whole, target),
           .wrong = wrong});
    }
    report.consequences = std::max<std::int64_t>(0, report.consequences - std::ssize(report.findings));
  }

  void blame(const Judged& first, std::vector<report::Finding> findings) {
    result_.report.verdict = report::Verdict::kMismatch;
    result_.report.findings = std::move(findings);
    result_.first = first.target;
    result_.first_limit = first.limit.whole;
  }

  // Copies of a weight or a gradient must agree whatever keeps the reference from being comparable.
  void give_up(std::string reason) {
    for (const Judged& judged : judged_) {
      const Target& target = *judged.target;
      if (target.call == nullptr && !target.unclipped && judged.is_wrong() && copies_disagree(target, judged.limit)) {
        blame(judged, describe_origins(comparison_, {&judged}));
        result_.report.notes.push_back("the values could not be held against the reference: " + reason);
        return;
      }
    }
    result_.report.verdict = report::Verdict::kInconclusive;
    result_.report.reason = std::move(reason);
  }

  void blame_samples(const SampleGap& gap) {
    result_.report.verdict = report::Verdict::kMismatch;
    result_.report.findings = {describe_gap(comparison_, gap)};
  }

  bool decide_samples(int number, const Round& round) {
    for (const SampleGap& gap : comparison_.gaps) {
      // A recording of inference may end before ranks that take smaller batches have seen everything.
      const bool is_cut_short =
          comparison_.forward_only && (gap.unseen == 0 || (gap.foreign == 0 && gap.repeating_ranks.empty()));
      if (gap.round != number || (gradients_are_right(round) && !gap.is_only_waste()) || is_cut_short ||
          comparison_.actual->fact("passes_left_out") || comparison_.reference->fact("passes_left_out")) {
        continue;
      }
      if (!standard_.unjoinable.empty()) {
        give_up(standard_.unjoinable);
      } else if (auto excuse = excuse_samples(comparison_, gap)) {
        give_up(*excuse);
      } else {
        blame_samples(gap);
      }
      return true;
    }
    const auto gap = std::ranges::find(comparison_.evaluation_gaps, number, &SampleGap::round);
    if (gap == comparison_.evaluation_gaps.end() || !standard_.unjoinable.empty()) {
      return false;
    }
    blame_samples(*gap);
    return true;
  }

  // The round's gradients are right by now, and so is an update that differs only as far as they allow.
  Round wrong_updates(const Round& round) {
    for (const Judged* judged : wrong_in(round, report::Phase::kUpdate)) {
      const Target& target = *judged->target;
      if (standard_.exact || target.total.non_finite > 0 || copies_disagree(target, judged->limit) ||
          error_beside_sign_flips(comparison_, target) > judged->limit.row) {
        break;
      }
      judged_[judged - judged_.data()].ratio = 1;
    }
    return without_guesses(wrong_in(round, report::Phase::kUpdate));
  }

  bool decide_missed_update(const Round& round) {
    for (const Judged* judged : round) {
      const Target& target = *judged->target;
      const std::vector<int> ranks =
          target.phase == report::Phase::kUpdate ? ranks_that_missed_update(comparison_, target) : std::vector<int>{};
      if (!ranks.empty()) {
        blame(*judged, {describe_missed_update(comparison_, *judged, ranks)});
        return true;
      }
    }
    return false;
  }

  // From a skipped step on, a rank's rounds are not the reference's. Only a fault before it can still be trusted.
  bool decide_skipped_step() {
    report::Report& report = result_.report;
    const auto place = [](const report::Finding& finding) {
      return std::pair(finding.step, finding.phase > report::Phase::kForward);
    };
    if (!skip_ || (!report.findings.empty() && place(report.findings.front()) < place(*skip_))) {
      return false;
    }
    report.verdict = report::Verdict::kMismatch;
    report.findings = {*skip_};
    report.reason.clear();
    report.notes.clear();
    result_.first = nullptr;
    result_.is_hidden_by_clipping = false;
    return true;
  }

  bool decide_by(const Round& origins, const Round& round) {
    if (origins.empty()) {
      return false;
    }
    const Target& first = *origins.front()->target;
    if (auto excuse = excuse_target(comparison_, first, round)) {
      give_up(*excuse);
    } else if (!standard_.unjoinable.empty() && !first.is_start()) {
      give_up(standard_.unjoinable);
    } else if (standard_.guessed_layout) {
      give_up(
          "the shards are plain tensors with initial values of their own, so which rank holds which part is a "
          "guess; draw each whole weight from one seed on every rank, then keep this rank's part");
    } else if (const auto penalty = first.phase == report::Phase::kBackward ? wrong_penalty(round) : std::nullopt) {
      blame(*penalty->judged, {describe_penalty(comparison_, *penalty->judged, penalty->factor)});
    } else {
      blame(*origins.front(), describe_origins(comparison_, origins));
      result_.is_hidden_by_clipping =
          first.unclipped &&
          std::ranges::all_of(wrong_in(round, report::Phase::kBackward), [](auto* j) { return j->target->unclipped; });
      if (result_.is_hidden_by_clipping) {
        result_.report.findings.front().details.push_back(
            {"clipping", "it hides this fault for as long as the gradients are over its limit"});
      }
    }
    return true;
  }

  bool decide(int number, const Round& round) {
    const InnerAlarm inner = standard_.exact          ? InnerAlarm::kAlways
                             : standard_.same_program ? InnerAlarm::kUnlessCleared
                                                      : InnerAlarm::kNever;
    const bool is_skipped = skip_ && comparison_.step_of(number) >= skip_->step;
    if (decide_by(without_guesses(wrong_in(round, report::Phase::kInit)), round) ||
        (!is_skipped && decide_samples(number, round)) || decide_by(forward_origin(round, inner), round) ||
        decide_by(without_guesses(backward_origins(round)), round)) {
      return true;
    }
    // What follows a weight or a gradient that differs under a guess may be its consequence.
    const bool is_in_doubt =
        !wrong_in(round, report::Phase::kInit).empty() || !wrong_in(round, report::Phase::kBackward).empty();
    if (!is_in_doubt && (decide_by(wrong_updates(round), round) || decide_missed_update(round))) {
      return true;
    }
    if (is_in_doubt || !wrong_in(round, report::Phase::kUpdate).empty()) {
      give_up(obstacle_to_pass(comparison_, judged_, standard_.same_program));
      return true;
    }
    return false;
  }

  const Comparison& comparison_;
  const Standard& standard_;
  bool measured_;
  std::optional<report::Finding> skip_;
  std::vector<Judged> judged_;
  std::map<int, Round> rounds_;
  Judgement result_;
};

}  // namespace

Judgement judge(const Comparison& comparison, const Noise& noise, const Standard& standard) {
  return Judge(comparison, noise, standard).run();
}

}  // namespace rankwise::check
