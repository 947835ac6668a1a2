#include "check/judge/verdict.hpp"

#include <fmt/format.h>

#include "base/describe_count.hpp"
#include "check/align/tuning.hpp"
#include "check/judge/coverage.hpp"
#include "check/judge/inconclusive_reasons.hpp"
#include "check/judge/origin.hpp"
#include "check/judge/table.hpp"
#include "check/judge/unequal_reference.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// Drops pairs whose alignment is a guess, except initial weights: if those match no slice of the reference's, they are
// wrong under any alignment.
JudgedPairs without_guesses(JudgedPairs origins) {
  std::erase_if(origins, [](const JudgedPair* judged) {
    return judged->pair->alignment == Alignment::kGuessed && !judged->pair->is_initial_weight();
  });
  return origins;
}

std::vector<JudgedPair> apply_limits(const std::vector<TensorPair>& pairs, const std::vector<Limit>& limits,
                                     const JudgeOptions& options) {
  std::vector<JudgedPair> all;
  for (size_t i = 0; i < limits.size(); ++i) {
    const TensorPair& pair = pairs[i];
    JudgedPair judged{.pair = &pair, .limit = options.exact ? Limit{} : limits[i]};
    judged.ratio = options.exact && !pair.total.same_bits ? 2 : judged.limit.ratio(pair.total);
    judged.is_partial = judged.is_wrong() && pair.summed && limits[i].ratio(*pair.summed) <= 1;
    if (!pair.unclipped || !options.ignores_unclipped) {
      all.push_back(judged);
    }
  }
  return all;
}

class Judge {
 public:
  Judge(const Comparison& comparison, const Noise& noise, const JudgeOptions& options)
      : comparison_(comparison),
        options_(options),
        measured_(noise.is_measured()),
        skipped_(find_skipped_step(*comparison.reference) ? std::nullopt : find_skipped_step(*comparison.actual)),
        judged_(apply_limits(comparison.pairs, limits_of(comparison, noise), options)),
        state_(apply_limits(comparison.state,
                            options.ignores_state ? std::vector<Limit>{} : limits_of_state(comparison, noise),
                            options)),
        flow_(comparison, judged_) {
    for (const JudgedPair& judged : judged_) {
      iterations_[judged.pair->iteration].push_back(&judged);
    }
    for (const auto* mismatches : {&comparison.sample_mismatches, &comparison.evaluation_mismatches}) {
      std::ranges::for_each(*mismatches,
                            [&](const SampleMismatch& mismatch) { iterations_.try_emplace(mismatch.iteration); });
    }
  }

  Judgement run() {
    result_.comparison = &comparison_;
    report::Report& report = result_.report;
    const Sensitivity sensitivity = sensitivity_of(judged_);
    report.subject = subject();
    report.sensitivity = result_.typical_sensitivity = sensitivity.typical;
    report.unchecked = unchecked_features(comparison_);
    const std::optional<std::string> reason = reason_for_unequal_models(*comparison_.actual);
    if (reason && !comparison_.layout.paired) {
      report.verdict = Verdict::kInconclusive;
      report.reason = *reason;
      return std::move(result_);
    }
    const bool decided = std::ranges::any_of(
        iterations_, [&](const auto& iteration) { return decide_iteration(iteration.first, iteration.second); });
    const bool has_skipped = decide_skipped_step();
    const bool is_in_state = !has_skipped && decide_state(decided);
    tabulate(comparison_, {judged_, state_, excused_state_}, result_);
    if (!decided && !has_skipped && !is_in_state) {
      decide_pass(sensitivity);
    }
    const auto is_near_miss = [&](const JudgedPair& judged) {
      return judged.is_wrong() && judged.ratio < tuning::kNearMiss && !judged.is_partial &&
             (result_.first() == nullptr || judged.pair->iteration <= result_.first()->iteration);
    };
    result_.has_near_miss = std::ranges::any_of(judged_, is_near_miss) || std::ranges::any_of(state_, is_near_miss);
    report::remove_repeats(report.unchecked);
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::string subject() const {
    int steps = 0;
    for (const TensorPair& pair : comparison_.pairs) {
      steps = std::max(steps, pair.iteration < comparison_.iterations ? pair.step + 1 : 0);
    }
    const std::vector<StepEvent>& taken = comparison_.reference->ranks.front().steps;
    const std::string kind = taken.empty() ? step_kinds::kOptimizer : taken.front().kind;
    const char* unit =
        kind == step_kinds::kBackward ? "backward pass" : (kind == step_kinds::kCall ? "update" : "optimizer step");
    return fmt::format("{} against {}, {}", base::describe_count(comparison_.actual->world, "rank"),
                       base::describe_count(comparison_.reference->world, "rank"),
                       base::describe_count(steps, comparison_.forward_only ? "model call" : unit));
  }

  void decide_pass(const Sensitivity& sensitivity) {
    report::Report& report = result_.report;
    report.reason = reason_against_pass(comparison_, judged_, options_.same_program);
    if (report.reason.empty() && undecided_update_ != nullptr) {
      report.reason = fmt::format(
          "the update of {} differs a little at step {}, and its sketch cannot tell that from an optimizer's steps on "
          "gradients that are near zero",
          undecided_update_->name, undecided_update_->step);
    }
    const bool same_bits =
        std::ranges::all_of(state_,
                            [&](const JudgedPair& judged) {
                              return judged.pair->total.same_bits || excused_state_.contains(&judged);
                            }) &&
        std::ranges::all_of(judged_, [](const JudgedPair& judged) {
          const TensorPair& pair = *judged.pair;
          return pair.total.same_bits || (pair.summed && pair.summed->error2 == 0) ||
                 (judged.is_wrong() && (pair.per_batch || pair.alignment == Alignment::kGuessed));
        });
    if (!report.reason.empty()) {
      report.verdict = Verdict::kInconclusive;
    } else if (same_bits || options_.exact) {
      report.verdict = Verdict::kIdentical;
      report.sensitivity = 0;
    } else if (sensitivity.typical.value_or(0) >= tuning::kMaxSensitivity) {
      report.verdict = Verdict::kInconclusive;
      report.reason =
          fmt::format("rounding alone moves the results so much that an error of {:.2g} of their size could pass; {}",
                      *sensitivity.typical, advice_for_coarse_check(precision_of(*comparison_.reference)));
    } else {
      report.verdict = measured_ ? Verdict::kRounding : Verdict::kClose;
      report.sensitivity = sensitivity.largest;
      std::ranges::copy(sensitivity.outliers, std::back_inserter(report.unchecked));
      find_harmless_error();
    }
  }

  void find_harmless_error() {
    const auto first = std::ranges::find_if(judged_, [&](const JudgedPair& judged) {
      return flow_.is_right_elsewhere(judged) && !judged.is_partial && !judged.pair->is_ambiguous;
    });
    if (first != judged_.end() && options_.same_program) {
      result_.harmless_error = *first;
    }
  }

  // The iteration and the phase of the fault that has been found so far.
  [[nodiscard]] std::optional<std::pair<int, Phase>> place_of_fault() const {
    if (!is_mismatch(result_.report)) {
      return std::nullopt;
    }
    if (const auto* samples = std::get_if<SampleMismatch>(&result_.fault)) {
      return std::pair(samples->iteration, Phase::kInput);
    }
    const auto* rate = std::get_if<OtherRate>(&result_.fault);
    return rate != nullptr ? std::pair(rate->iteration, Phase::kUpdate)
                           : std::pair(result_.first()->iteration, result_.first()->phase);
  }

  void decide_rates() {
    const auto place = place_of_fault();
    const bool is_in_update = place && place->second == Phase::kUpdate;
    std::optional<OtherRate> rate =
        is_in_update ? find_other_rate(comparison_, tuning::kFineRateTolerance) : std::nullopt;
    if (!rate || rate->iteration != place->first) {
      rate = options_.same_program ? find_other_rate(comparison_, tuning::kRateTolerance) : std::nullopt;
    }
    if (rate && (!place || std::pair(rate->iteration, Phase::kUpdate) <= *place)) {
      set_fault(*rate);
    }
  }

  // State that is wrong comes before whatever the next step makes of it.
  bool decide_state(bool is_decided) {
    const bool has_reference = !is_decided || (is_mismatch(result_.report) && result_.why_no_reference.empty());
    if (options_.ignores_state) {
      return false;
    }
    if (has_reference) {
      decide_rates();
    }
    const auto place = place_of_fault();
    StateJudgement state = judge_state(comparison_, state_,
                                       {.fault_iteration = place ? std::optional(place->first) : std::nullopt,
                                        .origin = result_.origins.empty() ? nullptr : result_.origins.data(),
                                        .has_reference = has_reference,
                                        .same_program = options_.same_program,
                                        .is_read = options_.is_buffer_read});
    excused_state_ = std::move(state.excused);
    result_.untested_buffers = std::move(state.untested_buffers);
    std::vector<SavedGap> gaps = comparison_.saved_gaps;
    std::erase_if(gaps, [&](const SavedGap& gap) {
      const TensorPair* first = state.origins.empty() ? nullptr : state.origins[0]->pair;
      return !has_reference || (place && gap.iteration >= place->first) ||
             gap.iteration != comparison_.saved_gaps[0].iteration ||
             (first != nullptr && std::pair(first->iteration, first->phase) < std::pair(gap.iteration, Phase::kSave));
    });
    if (!gaps.empty() || !state.origins.empty()) {
      gaps.empty() ? set_fault(WrongValues{}, state.origins) : set_fault(std::move(gaps));
      result_.why_no_reference.clear();
      result_.report.reason.clear();
    }
    return is_mismatch(result_.report);
  }

  void set_fault(Fault fault, const JudgedPairs& origins = {}) {
    result_.report.verdict = Verdict::kMismatch;
    result_.fault = std::move(fault);
    result_.is_hidden_by_clipping = result_.begins_in_clipping = false;
    result_.origins.clear();
    std::ranges::for_each(origins, [&](const JudgedPair* origin) { result_.origins.push_back(*origin); });
  }

  // Sets the verdict to inconclusive, unless the ranks' copies of a weight or a gradient disagree: that is a fault even
  // when the reference is not comparable.
  void set_inconclusive(std::string reason) {
    for (const JudgedPair& judged : judged_) {
      const TensorPair& pair = *judged.pair;
      if (pair.call == nullptr && !pair.unclipped && judged.is_wrong() && judged.copies_disagree()) {
        set_fault(result_.why_no_reference.empty() ? Fault{WrongValues{}} : UnequalCopies{}, {&judged});
        result_.report.notes.push_back("the values could not be held against the reference: " + reason);
        return;
      }
    }
    result_.report.verdict = Verdict::kInconclusive;
    result_.report.reason = std::move(reason);
  }

  void set_without_reference(std::string reason) {
    result_.why_no_reference = reason;
    set_inconclusive(std::move(reason));
  }

  bool decide_samples(int number, const JudgedPairs& iteration) {
    for (const SampleMismatch& mismatch : comparison_.sample_mismatches) {
      // A recording of inference may end before ranks that take smaller batches have seen everything.
      const bool is_cut_short = comparison_.forward_only &&
                                (mismatch.missing == 0 || (mismatch.extra == 0 && mismatch.repeating_ranks.empty()));
      if (mismatch.iteration != number || (gradients_are_multiples(iteration) && !mismatch.is_only_duplication()) ||
          is_cut_short || comparison_.has_fact(facts::kPassesLeftOut)) {
        continue;
      }
      if (!options_.join_failure.empty()) {
        set_without_reference(options_.join_failure);
      } else if (auto reason = reason_for_samples(comparison_, mismatch, options_.may_mix_samples)) {
        set_without_reference(*reason);
      } else {
        set_fault(mismatch);
      }
      result_.has_other_samples = !result_.why_no_reference.empty() && number == 0;
      return true;
    }
    const auto mismatch = std::ranges::find(comparison_.evaluation_mismatches, number, &SampleMismatch::iteration);
    if (mismatch == comparison_.evaluation_mismatches.end() || !options_.join_failure.empty()) {
      return false;
    }
    set_fault(*mismatch);
    return true;
  }

  // The iteration's gradients are right at this point, so an update that differs only by flipped signs is right too.
  JudgedPairs wrong_updates(const JudgedPairs& iteration) {
    for (const JudgedPair* judged : wrong_in(iteration, Phase::kUpdate)) {
      const TensorPair& pair = *judged->pair;
      if (options_.exact || pair.total.non_finite > 0 || judged->copies_disagree()) {
        break;
      }
      const bool is_sketched = !TensorSum{.terms = pair.terms()}.has_whole();
      if (is_sketched && !may_be_sign_flips(comparison_, pair)) {
        break;
      }
      const std::optional<double> error = error_without_sign_flips(comparison_, pair);
      if (error ? *error > judged->limit.row : !may_be_sign_flips(comparison_, pair)) {
        break;
      }
      if (!error && undecided_update_ == nullptr) {
        undecided_update_ = &pair;
      }
      judged_[judged - judged_.data()].ratio = 1;
    }
    return without_guesses(wrong_in(iteration, Phase::kUpdate));
  }

  bool decide_missed_update(const JudgedPairs& iteration) {
    for (const JudgedPair* judged : iteration) {
      const TensorPair& pair = *judged->pair;
      const std::vector<int> ranks =
          pair.phase == Phase::kUpdate ? ranks_that_missed_update(comparison_, pair) : std::vector<int>{};
      if (!ranks.empty()) {
        set_fault(MissedUpdate{ranks}, {judged});
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] bool has_fault_before_backward_of(int step) const {
    if (const auto* samples = std::get_if<SampleMismatch>(&result_.fault)) {
      return comparison_.step_of(samples->iteration) <= step;
    }
    const TensorPair* first = result_.first();
    return first != nullptr && std::pair(first->step, first->phase) < std::pair(step, Phase::kBackward);
  }

  // From a skipped step on, a rank's iterations are not the reference's. Only an earlier fault can still be trusted.
  bool decide_skipped_step() {
    if (!skipped_ || has_fault_before_backward_of(skipped_->step)) {
      return false;
    }
    set_fault(*skipped_);
    result_.report.reason.clear();
    result_.why_no_reference.clear();
    result_.report.notes.clear();
    return true;
  }

  bool decide_origins(const JudgedPairs& origins, const JudgedPairs& iteration) {
    if (origins.empty()) {
      return false;
    }
    const TensorPair& first = *origins.front()->pair;
    if (auto reason = reason_for_difference(comparison_, *origins.front(), iteration, options_.may_mix_samples)) {
      set_without_reference(*reason);
    } else if (!options_.join_failure.empty() && !first.is_initial_weight()) {
      set_without_reference(options_.join_failure);
    } else if (options_.guessed_layout && first.iteration == 0 && first.phase <= Phase::kForward && !first.summed) {
      // Right outputs, or partial sums that add up to them, prove the layout.
      set_without_reference(
          "the shards are plain tensors with initial values of their own, so which rank holds which part is a "
          "guess; draw each whole weight from one seed on every rank, then keep this rank's part");
    } else if (const auto loss =
                   first.phase == Phase::kBackward ? find_wrong_auxiliary_loss(iteration) : std::nullopt) {
      set_fault(*loss, {&loss->judged});
    } else {
      set_fault(WrongValues{}, origins);
      result_.is_hidden_by_clipping =
          first.unclipped &&
          std::ranges::all_of(wrong_in(iteration, Phase::kBackward), [](auto* j) { return j->pair->unclipped; });
      result_.begins_in_clipping = first.phase == Phase::kBackward && !first.unclipped && !options_.ignores_unclipped &&
                                   std::ranges::any_of(comparison_.pairs, [&](const TensorPair& pair) {
                                     return pair.unclipped && pair.iteration == first.iteration &&
                                            pair.model == first.model && pair.name == first.name;
                                   });
    }
    return true;
  }

  // The decide_ functions return whether they have set the verdict. They are tried in order of execution.
  bool decide_iteration(int number, const JudgedPairs& iteration) {
    const InnerFaults inner = options_.exact          ? InnerFaults::kAlways
                              : options_.same_program ? InnerFaults::kUnlessCleared
                                                      : InnerFaults::kNever;
    const bool is_skipped = skipped_ && comparison_.step_of(number) >= skipped_->step;
    if (decide_origins(without_guesses(wrong_in(iteration, Phase::kInit)), iteration) ||
        (!is_skipped && decide_samples(number, iteration)) ||
        decide_origins(forward_origin(iteration, inner, flow_), iteration) ||
        decide_origins(without_guesses(backward_origins(iteration)), iteration)) {
      return true;
    }
    // What follows a weight or a gradient that differs under a guess may be its consequence.
    const bool is_in_doubt =
        !wrong_in(iteration, Phase::kInit).empty() || !wrong_in(iteration, Phase::kBackward).empty();
    if (!is_in_doubt && (decide_origins(wrong_updates(iteration), iteration) || decide_missed_update(iteration))) {
      return true;
    }
    if (is_in_doubt || !wrong_in(iteration, Phase::kUpdate).empty()) {
      set_inconclusive(reason_against_pass(comparison_, judged_, options_.same_program));
      return true;
    }
    return false;
  }

  const Comparison& comparison_;
  const JudgeOptions& options_;
  bool measured_;
  std::optional<SkippedStep> skipped_;
  std::vector<JudgedPair> judged_;
  std::vector<JudgedPair> state_;
  std::map<const JudgedPair*, const char*> excused_state_;
  const TensorPair* undecided_update_ = nullptr;  // The first whose error sketches cannot tell from flipped signs.
  ErrorFlow flow_;
  std::map<int, JudgedPairs> iterations_;
  Judgement result_;
};

}  // namespace

Judgement judge(const Comparison& comparison, const Noise& noise, const JudgeOptions& options) {
  return Judge(comparison, noise, options).run();
}

}  // namespace rankwise::check
