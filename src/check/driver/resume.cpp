#include <fmt/format.h>

#include "base/clock.hpp"
#include "base/describe_count.hpp"
#include "base/integers.hpp"
#include "check/align/tuning.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/driver/stages.hpp"
#include "check/explain/unrestored.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

constexpr const char* kInterrupted = "interrupted";
constexpr const char* kOtherBatches = "on another number of ranks the program trains on other batches or draws";

struct Checkpoint {
  int iterations = 0;  ///< Finished before it.
  int steps = 0;
  std::string source;
};

// Whether two runs have equal bits in the weights after the step that follows the checkpoint.
bool have_same_weights(const Run& interrupted, const Run& unbroken, const Checkpoint& checkpoint) {
  return std::ranges::all_of(unbroken.ranks, [&](const RankLog& log) {
    const RankLog* other = interrupted.rank(log.rank);
    return std::ranges::all_of(log.with_role(Role::kGradient), [&](const TensorEvent* event) {
      const std::string key = std::to_string(checkpoint.iterations) + event->key.substr(event->key.find('/'));
      const TensorEvent* same = event->iteration == 0 && other != nullptr ? other->find(key) : nullptr;
      return same == nullptr || same->hash == event->hash;
    });
  });
}

bool has_other_batch_size(const Comparison& comparison) {
  const std::vector<SampleMismatch>& mismatches = comparison.sample_mismatches;
  return comparison.actual->world != comparison.reference->world && !mismatches.empty() &&
         mismatches.front().extra != mismatches.front().missing;
}

class ResumeCheck {
 public:
  explicit ResumeCheck(CheckRuns& runs) : runs_(runs), began_(base::unix_seconds()), usual_(runs.settings) {}

  report::Report run() {
    std::optional<report::Report> first_outcome;
    for (int tried = 0; tried < tuning::kCheckpointsTried; ++tried) {
      const std::optional<Checkpoint> checkpoint = interrupt();
      if (!checkpoint) {
        break;
      }
      bool is_final = true;
      report::Report report = resume_from(*checkpoint, is_final);
      if (std::exchange(lacks_whole_tensors_, false)) {
        --tried;
        continue;
      }
      if (is_final) {
        return report;
      }
      first_outcome = first_outcome.value_or(std::move(report));
      usual_.ignored_saves.push_back(checkpoint->source);
    }
    return first_outcome.value_or(inconclusive(describe_no_checkpoint()));
  }

 private:
  [[nodiscard]] std::string describe_no_checkpoint() const {
    const int steps = steps_taken(interrupted_);
    return steps == 0 ? "the program takes no training step, so there is nothing to resume"
                      : fmt::format(
                            "the program saved no checkpoint in {}; give it the option that makes it save after a "
                            "few steps, with torch.save, torch.distributed.checkpoint or safetensors",
                            base::describe_count(steps, "step"));
  }

  // Runs the program, keeping no tensors, until one step after its first checkpoint.
  std::optional<Checkpoint> interrupt() {
    RecordSettings settings = usual_;
    settings.scouting = settings.stops_after_checkpoint = true;
    settings.to_end = false;
    settings.steps = kMostSteps;
    Recording recording = runs_.runner.record(kInterrupted, runs_.options.reference, settings);
    CheckRuns::require_success(recording, Side::kReference);
    interrupted_ = std::move(recording.runs);
    const std::optional<std::string> fact = fact_of(interrupted_, facts::kCheckpoint);
    if (!fact) {
      return std::nullopt;
    }
    const int iterations = base::leading_integer(*fact);
    return Checkpoint{iterations, interrupted_.back().ranks.front().step_of(iterations),
                      fact->substr(fact->find(' ') + 1)};
  }

  // Records the unbroken run from the checkpoint on. Returns the name of the run whose files hold that checkpoint.
  const char* record_unbroken(const Checkpoint& checkpoint) {
    runs_.settings = usual_;
    runs_.settings.first_iteration = checkpoint.iterations;
    runs_.settings.first_step = checkpoint.steps;
    runs_.settings.steps = checkpoint.steps + usual_.steps;
    runs_.record_reference();
    if (runs_.reference.empty() || have_same_weights(interrupted_.back(), runs_.reference.back(), checkpoint)) {
      return kInterrupted;
    }
    // Only a run's own checkpoint has its state, and a further step might replace that checkpoint.
    runs_.settings.steps = checkpoint.steps + 1;
    runs_.record_reference();
    notes_ = {"two runs of the program differ, so only one step after the checkpoint could be compared"};
    return run_names::kReference;
  }

  report::Report resume_from(const Checkpoint& checkpoint, bool& is_final) {
    if (steps_taken(interrupted_) <= checkpoint.steps) {
      return inconclusive(
          fmt::format("the program saves only after its last step, at {}, so nothing follows the "
                      "checkpoint; make it save earlier or train for longer",
                      checkpoint.source));
    }
    Subject resumed = runs_.options.actual;
    resumed.files_of = record_unbroken(checkpoint);
    RecordSettings settings = usual_;
    settings.first_iteration = 0;
    settings.steps = runs_.settings.to_end && notes_.empty() ? usual_.steps : steps_taken(runs_.reference);
    settings.check_began = began_;
    settings.feeds_rules = true;
    settings.whole = runs_.whole[Side::kActual];
    Recording recording = runs_.runner.record(run_names::kActual, resumed, settings);
    try {
      CheckRuns::require_success(recording, Side::kActual);
    } catch (EarlyVerdict& failed) {
      failed.report.notes.push_back("this was the second start, " + describe(checkpoint));
      is_final = false;
      return std::move(failed.report);
    }
    runs_.replace_actual(std::move(recording.runs));
    runs_.actual_collectives = std::move(recording.collectives);
    const Comparison* comparison = runs_.comparison();
    if (comparison == nullptr || steps_taken(runs_.actual) == 0) {
      return inconclusive(fmt::format("the second start, {}, took no training step (\"{}\")", describe(checkpoint),
                                      recording.last_line));
    }
    if (!fact_of(runs_.actual, facts::kLoaded) &&
        starts_from_scratch({*comparison, interrupted_.back(), checkpoint.steps})) {
      is_final = false;
      return inconclusive(
          fmt::format("the program ignores its checkpoint: the second start, {}, loaded nothing and began "
                      "anew; give the options that make it resume with --resume-args",
                      describe(checkpoint)));
    }
    return judge_resumed(checkpoint);
  }

  static std::string describe(const Checkpoint& checkpoint) {
    return fmt::format("after the save at {} that follows step {}", checkpoint.source, checkpoint.steps - 1);
  }

  report::Report judge_resumed(const Checkpoint& checkpoint) {
    if (has_other_batch_size(*runs_.comparison())) {
      runs_.judge_options.join_failure = kOtherBatches;
    }
    Decision decision{.judgement = runs_.judge()};
    const TensorPair* first = decision.judgement.first();
    if (first == nullptr || first->iteration >= 0) {
      measure_noise(runs_, decision);
      test_buffers(runs_, decision);
    }
    // The second start may have replaced its checkpoint, so tensors can be fetched only by beginning anew.
    lacks_whole_tensors_ = runs_.whole[Side::kActual].empty() && keep_undecided_whole(runs_, decision.judgement);
    JudgeOptions without_state = runs_.judge_options;
    without_state.ignores_state = true;
    const Judgement training = runs_.traces().judge(without_state);
    const ResumedRuns resumed{*runs_.comparison(), interrupted_.back(), checkpoint.steps};
    report::Report report = decision.judgement.report;
    report.findings = is_pass(report) ? report.findings : find_unrestored(resumed, training, decision.judgement);
    report.basis = report::Basis::kReference;
    if (!report.findings.empty()) {
      report.verdict = Verdict::kMismatch;
      report.reason.clear();
    } else if (!training.why_no_reference.empty()) {
      report.verdict = Verdict::kConsistent;
      report.headline = "the weights and the state were restored; the steps after that could not be compared";
      report.reason = kOtherBatches;
      report.unchecked = {{"the steps after the checkpoint", "without --resume-ranks they are compared"}};
    } else if (auto warning = is_pass(report) ? find_late_schedule(resumed) : std::nullopt) {
      report.warnings.push_back(std::move(*warning));
    }
    count_steps_from_start(checkpoint.steps, report);
    report.subject = fmt::format(
        "{} resumed against {} without a break, {} {}", base::describe_count(runs_.actual.back().world, "rank"),
        runs_.reference.back().world,
        base::describe_count(resumed.comparison.step_of(resumed.comparison.iterations), "step"), describe(checkpoint));
    std::ranges::copy(notes_, std::back_inserter(report.notes));
    add_neutralised(runs_.reference, runs_.actual, report);
    return report;
  }

  static void count_steps_from_start(int first_step, report::Report& report) {
    for (auto* findings : {&report.findings, &report.warnings}) {
      std::ranges::for_each(*findings,
                            [&](report::Finding& finding) { finding.step = finding.step.value_or(0) + first_step; });
    }
    std::ranges::for_each(report.tensors, [&](report::TensorRow& row) { row.step += first_step; });
  }

  CheckRuns& runs_;
  double began_;
  RecordSettings usual_;
  std::vector<Run> interrupted_;
  std::vector<std::string> notes_;
  bool lacks_whole_tensors_ = false;
};

}  // namespace

CheckOptions with_resumed_run(CheckOptions options) {
  options.reference = options.actual;
  Subject& resumed = options.actual;
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(resumed.command);
  const int ranks = launcher ? launcher->ranks() : resumed.ranks;
  if (options.resume_ranks > 0 && !launcher && resumed.ranks == 0) {
    throw base::Error(
        "--resume-ranks needs -n or a launcher; give a program that starts its own ranks their number with "
        "--resume-args");
  }
  if (options.resume_ranks > 0) {
    resumed.command = launcher ? launcher->with_ranks(options.resume_ranks) : resumed.command;
    resumed.ranks = launcher ? 0 : options.resume_ranks;
  }
  std::ranges::copy(options.resume_arguments, std::back_inserter(resumed.command));
  // The same ranks can repeat their masks, and should.
  options.recording.keep_dropout |= options.resume_ranks == 0 || options.resume_ranks == ranks;
  return options;
}

report::Report check_resuming(CheckRuns& runs) {
  const std::optional<std::string> reason = runs.runner.keep_files();
  return reason ? inconclusive(*reason) : ResumeCheck(runs).run();
}

}  // namespace rankwise::check
