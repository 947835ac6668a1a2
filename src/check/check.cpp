#include "check/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "check/pairing.hpp"
#include "compare/threads.hpp"
#include "parity/replay.hpp"
#include "trace/writer.hpp"

namespace rankwise {
namespace {

constexpr int kNoiseRuns = 3;
constexpr int kProbingPairs = 2;
// How many times a correct program's sensitivity may be its unit roundoff before the reference is asked again.
constexpr double kSuspectSensitivity = 2e4;

// Ends a check with a report that is already decided.
struct Decided {
  Report report;
};

int cores() { return static_cast<int>(usable_processors()); }

bool is_mismatch(const Judgement& judgement) { return judgement.report.verdict == Verdict::kMismatch; }

bool begins_in(const Judgement& judgement, Phase phase) {
  return is_mismatch(judgement) && judgement.report.findings.front().phase == phase;
}

std::uintmax_t size_on_disk(const std::filesystem::path& trace) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(trace / "tensors")) {
    bytes += entry.file_size();
  }
  return bytes;
}

class Checker {
 public:
  Checker(const CheckOptions& options, Workspace& workspace, const Observer& observer)
      : options_(options),
        workspace_(workspace),
        observer_(observer),
        runner_(workspace, options.python, options.actual.command, options.hang_seconds, observer),
        settings_(options.recording) {
    settings_.threads = std::max(1, cores() / std::max({1, options.actual.ranks, options.reference.ranks}));
    settings_.neighbours = {workspace.path() / "reference", workspace.path() / "actual"};
    standard_.exact = options.exact;
    standard_.same_program = options.actual.command == options.reference.command;
  }

  Report run() {
    record_reference();
    stop_if_files_leak();
    require_space(workspace_.path(), size_on_disk(workspace_.path() / "reference"));
    record_actual();
    stop_if_files_leak();
    lower_loss_scale();
    align_initial_weights();
    join_batches();
    Judgement judgement = judge_with_noise();
    if (is_mismatch(judgement)) {
      ask_again(judgement);
    }
    Report report = std::move(judgement.report);
    if (begins_at_init(report) && fact_of(actual_, "meta_init") && !options_.sync_init) {
      report.findings.front().details.push_back(
          {"advice",
           "weights that are initialised after sharding depend on the world size; --sync-init gives the reference "
           "the ranks' weights and checks the rest"});
    }
    add_neutralised(reference_, actual_, report);
    report.neutralised.insert(report.neutralised.end(), neutralised_.begin(), neutralised_.end());
    return report;
  }

 private:
  static bool begins_at_init(const Report& report) {
    return !report.findings.empty() && report.findings.front().phase == Phase::kInit;
  }

  std::vector<Run> record(const std::string& name, bool is_reference, RecordSettings settings) {
    settings.replay_file = is_reference ? replay_file_ : "";
    Recording recording = runner_.record(name, is_reference ? options_.reference : options_.actual, settings);
    if (!recording.failure) {
      return std::move(recording.runs);
    }
    recording.failure->run = is_reference ? "reference" : "actual";
    if (is_reference && replay_.contains("batches")) {
      throw Decided{
          {.verdict = Verdict::kInconclusive,
           .reason = fmt::format("each rank reads batches of its own, and the program fails when given them "
                                 "joined ({}); take the batch size from the batch, or divide it by the world size",
                                 recording.failure->summary)}};
    }
    throw Decided{{.verdict = Verdict::kFailed, .findings = {*recording.failure}}};
  }

  void record_reference() {
    pairing_.reset();
    if (!replay_.empty()) {
      replay_file_ = workspace_.claim("replay.json");
      if (!(std::ofstream(replay_file_) << replay_.dump() << std::flush)) {
        throw_errno("cannot write " + replay_file_.string());
      }
    }
    reference_ = record("reference", true, settings_);
  }

  void record_actual() {
    pairing_.reset();
    actual_ = record("actual", false, settings_);
  }

  // Going on would compare runs that began from different files, and overwrite them with perturbed numbers.
  void stop_if_files_leak() const {
    if (const auto& file = runner_.leak()) {
      throw Decided{
          {.verdict = Verdict::kInconclusive,
           .reason = fmt::format("{} was written in a way that cannot be undone without a sandbox, so one run "
                                 "may have read another's output; switch that write off for the check, or allow "
                                 "user namespaces",
                                 file->string())}};
    }
  }

  Pairing& pairing() {
    observer_.progress("comparing");
    return pairing_ ? *pairing_ : pairing_.emplace(reference_, actual_);
  }

  // A rank's gradient is larger than the whole batch's, so it overflows at a scale that the reference survives.
  void lower_loss_scale() {
    for (const auto& scale : {fact_of(reference_, "overflow"), fact_of(actual_, "overflow")}) {
      if (scale) {
        const double safe = std::stod(*scale) / 8;
        settings_.loss_scale = settings_.loss_scale == 0 ? safe : std::min(safe, settings_.loss_scale);
      }
    }
    if (settings_.loss_scale > 0) {
      neutralised_.push_back(
          fmt::format("the GradScaler began at {}, so that neither run skips a step", settings_.loss_scale));
      record_reference();
      record_actual();
    }
  }

  // Weights that differ because no seed was set are no fault, as long as the ranks agree on the copies they share.
  void align_initial_weights() {
    Judgement judgement = pairing().judge({});
    const auto differs_harmlessly = [&] {
      return begins_in(judgement, Phase::kInit) &&
             std::ranges::count(judgement.report.findings, "replicas", &Finding::cause) == 0;
    };
    if (differs_harmlessly() && fact_of(actual_, "unseeded") && !options_.sync_init) {
      settings_.same_seed = true;
      neutralised_.emplace_back("every rank drew its weights from the same seed");
      if (options_.reference.ranks != 1) {
        record_reference();
      }
      record_actual();
    } else if (options_.sync_init && begins_in(judgement, Phase::kInit) && pairing().only() != nullptr) {
      const Comparison& comparison = *pairing().only();
      standard_.guessed_layout = std::ranges::any_of(comparison.targets, &Target::guessed);
      replay_["weights"] = assemble_weights(comparison, workspace_.claim("weights"));
      neutralised_.emplace_back("the reference began from the ranks' weights (--sync-init)");
      record_reference();
    }
  }

  void join_batches() {
    const Comparison* comparison = pairing().only();
    if (comparison == nullptr || begins_in(pairing().judge({}), Phase::kInit)) {
      return;
    }
    const Join join = plan_join(*comparison);
    standard_.unjoinable = join.obstacle;
    if (!join.replay.is_null()) {
      replay_.update(join.replay);
      neutralised_.emplace_back("each rank reads batches of its own, so the reference ran on them joined");
      record_reference();
    }
  }

  void add_noise(const std::string& name, int seed, int units) {
    RecordSettings settings = settings_;
    settings.noise_seed = seed;
    settings.noise_units = units;
    settings.baseline = workspace_.path() / "reference";
    settings.threads = std::max(1, cores() / std::max(1, reference_.front().world));
    settings.replay_file = replay_file_;
    const Recording recording = runner_.record(name, options_.reference, settings);
    if (recording.failure) {
      throw Decided{{.verdict = Verdict::kInconclusive,
                     .reason = fmt::format("the runs differ, and the program fails when its numbers are moved by a "
                                           "rounding unit, so rounding cannot be measured ({}); remove exact "
                                           "comparisons from it, or use --exact",
                                           recording.failure->summary)}};
    }
    pairing().add_noise(recording.runs, std::abs(units));
  }

  Judgement judge_with_noise() {
    Judgement judgement = pairing().judge(standard_);
    const Report& report = judgement.report;
    const bool needs_no_noise = begins_in(judgement, Phase::kInit) || report.verdict == Verdict::kIdentical ||
                                (begins_in(judgement, Phase::kInput) && report.findings.front().step == 0);
    if (options_.exact || needs_no_noise || report.compared == 0) {
      return judgement;
    }
    int seed = 0;
    while (++seed <= kNoiseRuns) {
      add_noise(fmt::format("noise-{}", seed), seed, 1);
    }
    judgement = pairing().judge(standard_);
    // A ReLU or a router on its edge flips in one of two runs that are pushed opposite ways.
    const DType precision = precision_of(reference_.front());
    for (int pair = 1; pair <= kProbingPairs && may_be_a_flip(judgement); ++pair) {
      add_noise(fmt::format("probe-{}a", pair), seed + pair, probing_units(precision));
      add_noise(fmt::format("probe-{}b", pair), seed + pair, -probing_units(precision));
      judgement = pairing().judge(standard_);
    }
    const bool is_coarse = report.verdict == Verdict::kInconclusive ||
                           report.sensitivity.value_or(0) > kSuspectSensitivity * unit_roundoff(precision);
    return !is_mismatch(judgement) && is_coarse ? unrepeatable_reference().value_or(judgement) : judgement;
  }

  static bool may_be_a_flip(const Judgement& judgement) {
    if (!is_mismatch(judgement) || judgement.first == nullptr) {
      return false;
    }
    const Finding& first = judgement.report.findings.front();
    return first.cause == "values" || first.cause == "shard" || first.error.value_or(0) < 1e-4;
  }

  // Noise runs cannot tell rounding from a reference that differs by itself.
  std::optional<Judgement> unrepeatable_reference() {
    const std::vector<Run> again = record("reference-again", true, settings_);
    Judgement judgement = Pairing(reference_, again).judge({});
    if (!is_mismatch(judgement)) {
      return std::nullopt;
    }
    judgement.first = nullptr;
    judgement.report.findings.resize(1);
    Finding& first = judgement.report.findings.front();
    first.run = "reference";
    first.cause = "nondeterminism";
    first.summary = "differs from run to run of the same program";
    return judgement;
  }

  // Whether `again` has the tensor of the first finding as the actual run has it.
  [[nodiscard]] bool repeats(const Judgement& judgement, const std::vector<Run>& again) const {
    if (judgement.first == nullptr || again.size() != actual_.size()) {
      return !begins_in(Pairing(actual_, again).judge({}), Phase::kInput);
    }
    for (const Piece& piece : judgement.first->pieces) {
      for (const Source& term : piece.value.terms) {
        const Run& run = again[term.run - actual_.data()];
        const RankLog* log = run.rank(term.log->rank);
        const TensorEvent* twin = log == nullptr ? nullptr : log->find(term.event->key);
        if (twin == nullptr || twin->hash.empty() || twin->shape != term.event->shape) {
          return false;
        }
        const Distance gap = twin->hash == term.event->hash ? Distance{} : distance(run.open(*twin), term.open());
        if (gap.non_finite > 0 || std::sqrt(gap.error2) > judgement.first_limit) {
          return false;
        }
      }
    }
    return true;
  }

  // The repeat waits for every collective at once, which changes nothing unless the program has a race.
  void ask_again(Judgement& judgement) {
    RecordSettings settings = settings_;
    settings.synchronous = true;
    const Recording first = runner_.record("again", options_.actual, settings);
    Finding& finding = judgement.report.findings.front();
    if (first.failure) {
      judgement.report.notes.push_back("a repeat of the run failed: " + first.failure->summary);
      return;
    }
    if (repeats(judgement, first.runs)) {
      // With one program on both sides, a difference that the actual run repeats is the reference's own.
      if (standard_.same_program && options_.actual.ranks == options_.reference.ranks) {
        finding.run = "reference";
        finding.cause = "nondeterminism";
        finding.summary = "differs from run to run of the same program";
      }
      return;
    }
    const Recording second = runner_.record("again-2", options_.actual, settings);
    const bool is_steady =
        !second.failure && Pairing(first.runs, second.runs).judge({}).report.verdict != Verdict::kMismatch;
    finding.details.insert(finding.details.begin(), {"this time", finding.summary});
    if (is_steady && fact_of(first.runs, "asynchronous")) {
      finding.cause = "race";
      finding.summary = "it changes when every collective is waited for at once: a buffer is used before wait()";
    } else {
      finding.cause = "nondeterminism";
      finding.summary = "differs from run to run, even when every collective is waited for at once";
    }
    judgement.report.findings.resize(1);
  }

  const CheckOptions& options_;
  Workspace& workspace_;
  const Observer& observer_;
  Runner runner_;
  RecordSettings settings_;
  Standard standard_;
  nlohmann::json replay_ = nlohmann::json::object();
  std::filesystem::path replay_file_;
  std::vector<std::string> neutralised_;
  std::vector<Run> reference_;
  std::vector<Run> actual_;
  std::optional<Pairing> pairing_;
};

}  // namespace

Report check(const CheckOptions& options, const Observer& observer) {
  require_program(options.actual.command);
  require_program(options.reference.command);
  Workspace workspace(options.out);
  Report report;
  try {
    report = Checker(options, workspace, observer).run();
  } catch (Decided& decided) {
    report = std::move(decided.report);
  }
  report.out = workspace.is_kept() ? options.out.string() : "";
  return report;
}

}  // namespace rankwise
