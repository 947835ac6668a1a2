#include "parity/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "parity/cause.hpp"
#include "parity/excuses.hpp"
#include "parity/findings.hpp"
#include "parity/sign_flips.hpp"

namespace rankwise {
namespace {

// Beyond this, a gradient that is half of what it should be would pass.
constexpr double kCoarsest = 0.5;

std::string count_of(std::int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

Round wrong_in(const Round& round, Phase phase) {
  Round wrong;
  std::ranges::copy_if(round, std::back_inserter(wrong),
                       [&](const Judged* judged) { return judged->target->phase == phase && judged->is_wrong(); });
  return wrong;
}

class Judge {
 public:
  Judge(const Comparison& comparison, const Noise& noise, const Standard& standard)
      : comparison_(comparison), standard_(standard), measured_(noise.is_measured()) {
    const std::vector<Limit> limits = noise.limits(comparison);
    for (size_t i = 0; i < limits.size(); ++i) {
      const Target& target = comparison.targets[i];
      Judged judged{.target = &target, .limit = standard.exact ? Limit{} : limits[i]};
      judged.ratio = standard.exact && !target.total.same_bits ? 2 : judged.limit.ratio(target);
      judged.is_partial = judged.is_wrong() && target.summed && limits[i].ratio(*target.summed) <= 1;
      judged_.push_back(judged);
    }
    for (const Judged& judged : judged_) {
      rounds_[judged.target->phase == Phase::kInit ? -1 : judged.target->round].push_back(&judged);
    }
    for (const SampleGap& gap : comparison.gaps) {
      rounds_.try_emplace(gap.round);
    }
  }

  Judgement run() {
    Report& report = result_.report;
    report.subject = subject();
    report.sensitivity = sensitivity();
    const bool decided =
        std::ranges::any_of(rounds_, [&](const auto& round) { return decide(round.first, round.second); });
    tabulate();
    if (decided) {
      return std::move(result_);
    }
    report.reason = obstacle();
    if (!report.reason.empty()) {
      report.verdict = Verdict::kInconclusive;
    } else if (comparison_.same_bits() || standard_.exact) {
      report.verdict = Verdict::kIdentical;
      report.sensitivity = 0;
    } else if (report.sensitivity.value_or(0) >= kCoarsest) {
      report.verdict = Verdict::kInconclusive;
      report.reason = fmt::format(
          "rounding alone moves the results so much that an error of {:.2g} of their size could pass; check in float32",
          report.sensitivity.value_or(0));
    } else {
      report.verdict = measured_ ? Verdict::kRounding : Verdict::kClose;
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::string subject() const {
    int steps = 0;
    for (const Target& target : comparison_.targets) {
      steps = std::max(steps, target.step + 1);
    }
    const std::vector<StepEvent>& taken = comparison_.reference->ranks.front().steps;
    const char* unit = !taken.empty() && taken.front().kind == "backward" ? "backward pass" : "optimizer step";
    return fmt::format("{} against {}, {}", count_of(comparison_.actual->world, "rank"),
                       count_of(comparison_.reference->world, "rank"),
                       count_of(steps, comparison_.forward_only ? "model call" : unit));
  }

  [[nodiscard]] std::optional<double> sensitivity() const {
    for (const Phase phase : {Phase::kBackward, Phase::kForward}) {
      std::vector<double> limits;
      for (const Judged& judged : judged_) {
        const Target& target = *judged.target;
        if (target.phase == phase && target.decisive && target.total.expected2 > 0 &&
            is_floating(target.expected.dtype())) {
          limits.push_back(relative(judged.limit.whole, target));
        }
      }
      if (!limits.empty()) {
        std::ranges::sort(limits);
        return limits[limits.size() / 2];
      }
    }
    return std::nullopt;
  }

  // An activation that differs and has been found harmless was not the same thing in both runs.
  void tabulate() {
    Report& report = result_.report;
    report.not_compared = comparison_.not_compared;
    for (const Judged& judged : judged_) {
      const Target& target = *judged.target;
      const bool follows =
          report.verdict == Verdict::kMismatch && (result_.first == nullptr || &target >= result_.first);
      const bool wrong = judged.is_wrong() && (!judged.is_partial || &target == result_.first);
      if (wrong && target.call != nullptr && !(follows && target.certain)) {
        ++report.not_compared;
        continue;
      }
      ++report.compared;
      report.consequences += wrong && report.verdict == Verdict::kMismatch ? 1 : 0;
      const Distance& distance = judged.is_partial && !wrong ? target.summed.value_or(target.total) : target.total;
      report.tensors.push_back(
          {.step = target.step,
           .phase = target.phase,
           .name = display_name(target),
           .shape = target.expected.shape,
           .error = distance.non_finite > 0 ? HUGE_VAL : relative(std::sqrt(distance.error2), target),
           .noise = relative(judged.limit.noise, target),
           .limit = relative(judged.limit.whole, target),
           .wrong = wrong});
    }
    report.consequences = std::max<std::int64_t>(0, report.consequences - std::ssize(report.findings));
  }

  void blame(const Round& origins) {
    result_.report.verdict = Verdict::kMismatch;
    result_.report.findings = describe_origins(comparison_, origins);
    result_.first = origins.front()->target;
    result_.first_limit = origins.front()->limit.whole;
  }

  // Copies of a weight or a gradient must agree whatever keeps the reference from being comparable.
  void give_up(std::string reason) {
    for (const Judged& judged : judged_) {
      if (judged.target->call == nullptr && judged.is_wrong() && copies_disagree(*judged.target, judged.limit)) {
        blame({&judged});
        result_.report.notes.push_back("the values could not be held against the reference: " + reason);
        return;
      }
    }
    result_.report.verdict = Verdict::kInconclusive;
    result_.report.reason = std::move(reason);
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
        result_.report.verdict = Verdict::kMismatch;
        result_.report.findings = {describe_gap(comparison_, gap)};
      }
      return true;
    }
    return false;
  }

  // The round's gradients are right by now, and so is an update that differs only as far as they allow.
  Round wrong_updates(const Round& round) {
    for (const Judged* judged : wrong_in(round, Phase::kUpdate)) {
      const Target& target = *judged->target;
      if (standard_.exact || target.total.non_finite > 0 || copies_disagree(target, judged->limit) ||
          error_beside_sign_flips(comparison_, target) > judged->limit.row) {
        break;
      }
      judged_[judged - judged_.data()].ratio = 1;
    }
    return wrong_in(round, Phase::kUpdate);
  }

  bool decide(int number, const Round& round) {
    if (decide_samples(number, round)) {
      return true;
    }
    Round origins = wrong_in(round, Phase::kInit);
    origins = origins.empty() ? forward_origin(round) : origins;
    origins = origins.empty() ? backward_origins(round) : origins;
    origins = origins.empty() ? wrong_updates(round) : origins;
    if (origins.empty()) {
      return false;
    }
    const Target& first = *origins.front()->target;
    if (auto excuse = excuse_target(comparison_, first, round)) {
      give_up(*excuse);
    } else if (!standard_.unjoinable.empty() && first.phase != Phase::kInit) {
      give_up(standard_.unjoinable);
    } else if (standard_.guessed_layout) {
      give_up(
          "the shards are plain tensors with initial values of their own, so which rank holds which part is a "
          "guess; draw each whole weight from one seed on every rank, then keep this rank's part");
    } else {
      blame(origins);
    }
    return true;
  }

  // What keeps the lack of a finding from being a pass.
  [[nodiscard]] std::string obstacle() const {
    for (const auto& [run, name] :
         {std::pair(comparison_.reference, "reference"), {comparison_.actual, "actual run"}}) {
      if (const auto passes = run->fact("idle")) {
        return fmt::format("the {} made {} model calls without finishing a step, and was stopped", name, *passes);
      }
    }
    if (const auto& obstacles = comparison_.obstacles; !obstacles.empty()) {
      return obstacles.front() +
             (obstacles.size() > 1 ? fmt::format(", and {} more like it", obstacles.size() - 1) : "");
    }
    const int theirs = finished_rounds(*comparison_.reference);
    const int mine = finished_rounds(*comparison_.actual);
    if (theirs != mine && standard_.same_program) {
      return fmt::format(
          "the reference took {} and the ranks took {}; they agree so far, so choose --steps that both reach",
          count_of(theirs, "step"), mine);
    }
    bool has_result = false;
    for (const Judged& judged : judged_) {
      const Target& target = *judged.target;
      const bool is_result = target.phase == Phase::kBackward || (target.phase == Phase::kForward && target.decisive);
      if (target.total.expected_non_finite > 0 && target.phase == Phase::kBackward) {
        return fmt::format("the gradient of {} is NaN or infinite at step {} in both runs; mend that first",
                           target.name, target.step);
      }
      has_result |= is_result && target.total.expected_non_finite < target.total.count &&
                    (!judged.is_wrong() || judged.is_partial) &&
                    (target.phase == Phase::kBackward || comparison_.forward_only) && target.covered;
    }
    return has_result ? ""
                      : "no gradient and no whole model output could be compared; check that --include and --exclude "
                        "leave some, or add a point of comparison with rankwise.mark";
  }

  const Comparison& comparison_;
  const Standard& standard_;
  bool measured_;
  std::vector<Judged> judged_;
  std::map<int, Round> rounds_;
  Judgement result_;
};

}  // namespace

Judgement judge(const Comparison& comparison, const Noise& noise, const Standard& standard) {
  return Judge(comparison, noise, standard).run();
}

}  // namespace rankwise
