#include "check/driver/runs.hpp"

#include <fmt/format.h>

#include <fstream>

#include "base/threads.hpp"
#include "check/align/tuning.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/replay/batch_size.hpp"
#include "check/replay/plan.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

int cores_for(int ranks) { return std::max(1, static_cast<int>(base::usable_processors()) / std::max(1, ranks)); }

int ranks_of(const Subject& subject) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(subject.command);
  return launcher ? launcher->ranks() : subject.ranks;
}

// The largest difference between a rank's rounding error in the clipping norm and the reference's. It is zero if each
// rank takes the norm of the whole gradient, however badly that rounds.
double norm_error_between(const std::vector<Run>& reference, const std::vector<Run>& actual) {
  const double of_reference = std::stod(fact_of(reference, facts::kNormError).value_or("0"));
  double largest = 0;
  for (const Run& run : actual) {
    for (const RankLog& log : run.ranks) {
      const auto of_rank = log.facts.find(facts::kNormError);
      largest =
          std::max(largest, std::abs((of_rank == log.facts.end() ? 0 : std::stod(of_rank->second)) - of_reference));
    }
  }
  return largest;
}

RecordSettings for_rules(RecordSettings settings) {
  settings.feeds_rules = true;
  return settings;
}

const char* advice_on_memory(Side side) {
  return side == Side::kReference
             ? "the reference holds the whole model and the whole batch; give it more ranks with --reference-ranks, "
               "run it on the host with --reference-device cpu, or check with a smaller batch or fewer layers"
             : "if the program fits without the check, make its batch or its sequences a little smaller; clipping by "
               "norm also needs the host's memory for a copy of each rank's gradients";
}

}  // namespace

CheckRuns::CheckRuns(const CheckOptions& given, Runner& recorder, SharedRuns* shared)
    : options(given), workspace(recorder.workspace()), runner(recorder), settings(given.recording), shared_(shared) {
  if (!options.reference_trace.empty()) {
    kept_reference = KeptReference::open(options, settings);
  }
  settings.threads = cores_for(std::max(ranks_of(options.actual), ranks_of(options.reference)));
  settings.neighbours = {reference_folder(), workspace.path() / run_names::kActual};
  judge_options.exact = options.exact;
  judge_options.same_program = !options.has_own_reference || options.actual.command == options.reference.command;
  judge_options.same_device = options.reference_device.empty() || options.reference_device == settings.device;
}

void CheckRuns::require_success(const Recording& recording, Side side) {
  if (!recording.failure) {
    return;
  }
  if (recording.inconclusive_reason) {
    throw EarlyVerdict{inconclusive(*recording.inconclusive_reason)};
  }
  report::Finding failure = *recording.failure;
  failure.run = name_of(side);
  if (failure.cause == Cause::kMemory) {
    failure.details.push_back({"advice", advice_on_memory(side)});
  }
  if (failure.cause == Cause::kHang && !failure.ranks.empty() && recording.stopped_early.empty()) {
    failure.details.push_back({"advice", "if it was only slow, raise --hang-timeout"});
  }
  throw EarlyVerdict{report::Report{.verdict = Verdict::kFailed, .findings = {failure}}};
}

Recording CheckRuns::try_reference(const std::string& name, RecordSettings changed,
                                   const std::function<bool(const std::filesystem::path&)>& is_enough) {
  changed.replay_file = changed.replay_file.empty() ? replay_file_ : changed.replay_file;
  return run_reference(name, std::move(changed), replay, is_enough);
}

Recording CheckRuns::run_reference(const std::string& name, RecordSettings changed, const nlohmann::json& taken,
                                   const std::function<bool(const std::filesystem::path&)>& is_enough) {
  changed.device = options.reference_device.empty() ? changed.device : options.reference_device;
  changed.one_device = reference_has_one_device;
  changed.loss_weights.clear();
  changed.eager |= reference_name_ == run_names::kReferenceEager;
  if (kept_reference) {
    return {.failure = report::Finding{.summary = "the reference is a kept recording"}};
  }
  nlohmann::json conditions{{kNoiseUnits, changed.noise_units}};
  if (!changed.replay_file.empty()) {
    conditions[kReplayedRanks] = actual.empty() ? 0 : actual.back().world;
    if (replay.contains(kReplayedRestarts) && !replay[kReplayedRestarts].empty()) {
      conditions[kIsRestarted] = true;
    }
  }
  Subject subject = options.reference;
  subject.command = with_batch_size(std::move(subject.command), taken);
  const auto record = [&] { return runner.record(name, subject, changed, is_enough, conditions); };
  const std::string key = to_text(changed) + (changed.baseline.empty() ? "" : reference_settings_);
  const bool is_shared = shared_ != nullptr && changed.replay_file.empty() && !changed.zoomed_step;
  Recording recording = is_shared ? shared_->recording(name, key, record) : record();
  // A recording that another layout has made does not pass through the runner.
  runner.has_seen_failed_assertion |= recording.has_failed_assertion;
  return reference_waits_.resolve(std::move(recording));
}

Recording CheckRuns::try_reference_with(const std::string& name, RecordSettings changed,
                                        const nlohmann::json& other_replay) {
  changed.replay_file = write_replay(name + ".json", other_replay);
  return run_reference(name, std::move(changed), other_replay, {});
}

std::filesystem::path CheckRuns::write_replay(const std::string& name, const nlohmann::json& content) {
  std::filesystem::path file = workspace.claim(name);
  if (!(std::ofstream(file) << content.dump() << std::flush)) {
    base::throw_errno("cannot write " + file.string());
  }
  return file;
}

Recording CheckRuns::try_actual(const std::string& name, const RecordSettings& changed) {
  return actual_waits_.resolve(runner.record(name, options.actual, changed));
}

RecordSettings CheckRuns::settings_of(Side side) const {
  RecordSettings own = for_rules(settings);
  own.whole = whole.contains(side) ? whole.at(side) : std::vector<std::string>{};
  return own;
}

std::filesystem::path CheckRuns::reference_folder() const {
  return kept_reference ? kept_reference->folder : workspace.path() / run_names::kReference;
}

void CheckRuns::record_reference() {
  traces_.reset();
  if (kept_reference) {
    reference = read_trace(kept_reference->folder);
    noise_ = kept_reference->noise;
    return;
  }
  noise_.clear();
  reference_settings_ = to_text(settings);
  replay_file_ = replay.empty() ? "" : write_replay("replay.json", replay);
  Recording recording = try_reference(reference_name_, settings_of(Side::kReference));
  if (reference_waits_.is_first_wait(recording)) {
    settings.steps += tuning::kStepsAfterWait;
    recording = try_reference(reference_name_, settings_of(Side::kReference));
  }
  reference.clear();
  reference_last_line = recording.last_line;
  require_success(recording, Side::kReference);
  reference = std::move(recording.runs);
  reference_collectives = std::move(recording.collectives);
}

void CheckRuns::record_actual_as(const std::string& name) {
  traces_.reset();
  synchronous_repeat.reset();
  Recording recording = try_actual(name, settings_of(Side::kActual));
  if (actual_waits_.is_first_wait(recording)) {
    settings.steps += tuning::kStepsAfterWait;
    if (!reference.empty()) {
      record_reference();
    }
    recording = try_actual(name, settings_of(Side::kActual));
  }
  actual_last_line = recording.last_line;
  require_success(recording, Side::kActual);
  actual = std::move(recording.runs);
  actual_collectives = std::move(recording.collectives);
}

RecordSettings CheckRuns::first_steps() const {
  RecordSettings first = settings;
  first.steps = std::min(settings.steps, settings.first_step + tuning::kStepsWithoutRestart);
  first.to_end = false;
  return first;
}

const std::vector<Run>& CheckRuns::with_dropout() {
  if (!with_dropout_) {
    RecordSettings kept = for_rules(first_steps());
    kept.keep_dropout = true;
    with_dropout_ = try_actual("actual-dropout", kept).runs;
  }
  return *with_dropout_;
}

std::vector<const Run*> CheckRuns::noise_runs() const {
  std::vector<const Run*> found;
  for (const auto& [runs, units] : noise_) {
    if (units == 1 && runs.size() == 1) {
      found.push_back(runs.data());
    }
  }
  return found;
}

void CheckRuns::replace_actual(std::vector<Run> runs) {
  traces_.reset();
  noise_.clear();
  actual = std::move(runs);
}

std::vector<Run> CheckRuns::make_reference_eager() {
  RecordSettings eager = settings_of(Side::kReference);
  eager.eager = true;
  Recording recording = try_reference(run_names::kReferenceEager, eager);
  if (recording.failure) {
    return {};
  }
  traces_.reset();
  reference_name_ = run_names::kReferenceEager;
  return std::exchange(reference, std::move(recording.runs));
}

bool CheckRuns::can_add_noise(int units) const {
  const auto made =
      std::ranges::count_if(noise_, [&](const auto& noise) { return (noise.second == 1) == (units == 1); });
  return !kept_reference && made < (units == 1 ? tuning::kNoiseRuns : 2 * tuning::kProbingPairs);
}

void CheckRuns::add_noise() {
  const int seed = 1 + static_cast<int>(std::ranges::count(noise_, 1, &decltype(noise_)::value_type::second));
  add_noise(fmt::format("noise-{}", seed), seed, 1);
}

void CheckRuns::add_probes(int units) {
  const int probe = 1 + static_cast<int>(std::ranges::count(noise_, units, &decltype(noise_)::value_type::second) / 2);
  add_noise(fmt::format("probe-{}a", probe), tuning::kNoiseRuns + 1 + probe, units);
  add_noise(fmt::format("probe-{}b", probe), tuning::kNoiseRuns + 1 + probe, -units);
}

void CheckRuns::add_noise(const std::string& name, int seed, int units) {
  RecordSettings noisy = settings;
  noisy.noise_seed = seed;
  noisy.noise_units = units;
  noisy.norm_error = norm_error_between(reference, actual);
  noisy.baseline = workspace.path() / reference_name_;
  noisy.threads = cores_for(reference.front().world);
  Recording recording = try_reference(name, noisy);
  if (recording.failure && recording.failure->cause == Cause::kMemory) {
    throw EarlyVerdict{inconclusive(fmt::format("the run that measures rounding is out of memory ({}); {}",
                                                recording.failure->summary, advice_on_memory(Side::kReference)))};
  }
  if (recording.failure) {
    throw EarlyVerdict{
        inconclusive(fmt::format("the runs differ, and the program fails when its numbers are moved by a "
                                 "rounding unit, so rounding cannot be measured ({}); remove exact "
                                 "comparisons from it, or use --exact",
                                 recording.failure->summary))};
  }
  traces().add_noise(recording.runs, std::abs(units));
  noise_.emplace_back(std::move(recording.runs), std::abs(units));
}

TraceComparison& CheckRuns::traces() {
  runner.show("comparing");
  if (!traces_) {
    TraceComparison& made = traces_.emplace(reference, actual);
    std::ranges::for_each(noise_, [&](const auto& noise) { made.add_noise(noise.first, noise.second); });
  }
  return *traces_;
}

report::Report CheckRuns::judge_against_reference(const std::vector<Run>& others) const {
  TraceComparison other(reference, others);
  for (const auto& [runs, units] : noise_) {
    other.add_noise(runs, units);
  }
  return other.judge(judge_options).report;
}

}  // namespace rankwise::check
