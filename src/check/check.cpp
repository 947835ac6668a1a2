#include "check/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "check/pairing.hpp"
#include "check/repeat.hpp"
#include "compare/threads.hpp"
#include "launch/program.hpp"
#include "parity/replay.hpp"
#include "trace/writer.hpp"

namespace rankwise {
namespace {

constexpr int kNoiseRuns = 3;
constexpr int kProbingPairs = 2;
// How many times a correct program's sensitivity may be its unit roundoff before the reference is asked again.
constexpr double kSuspectSensitivity = 2e4;

// Ends a check with a report that is already decided.
struct Decided : std::exception {
  explicit Decided(Report decided) : report(std::move(decided)) {}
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
  Checker(const CheckOptions& options, Workspace& workspace, const Progress& progress)
      : options_(options),
        workspace_(workspace),
        progress_(progress),
        runner_(workspace, options.python, options.actual.command, options.hang_seconds, progress),
        settings_(options.recording) {
    settings_.threads = std::max(1, cores() / std::max({1, options.actual.ranks, options.reference.ranks}));
    settings_.neighbours = {workspace.path() / "reference", workspace.path() / "actual"};
    standard_.exact = options.exact;
    standard_.same_program = options.actual.command == options.reference.command;
  }

  Report run() {
    Report report;
    try {
      report = compare();
    } catch (Decided& decided) {
      report = std::move(decided.report);
    }
    std::ranges::copy(runner_.notes(), std::back_inserter(report.notes));
    return report;
  }

  Report compare() {
    if (const auto obstacle = runner_.obstacle()) {
      return {.verdict = Verdict::kInconclusive, .reason = *obstacle};
    }
    record_reference();
    require_space(workspace_.path(), size_on_disk(workspace_.path() / "reference"));
    record_actual();
    lower_loss_scale();
    share_seed();
    sync_initial_weights();
    join_batches();
    Judgement judgement = judge_with_noise();
    if (is_mismatch(judgement) && !explains(actual_calls_, judgement)) {
      RecordSettings waiting = settings_;
      waiting.synchronous = true;
      ask_again(judgement, actual_, standard_.same_program && options_.actual.ranks == options_.reference.ranks,
                [&](const std::string& name) { return runner_.record(name, options_.actual, waiting); });
    }
    // The same fault in both runs is told once.
    add_watched(actual_calls_.fault ? actual_calls_ : reference_calls_, actual_calls_.fault ? "actual" : "reference",
                judgement);
    Report& report = judgement.report;
    std::ranges::copy(actual_calls_.notes, std::back_inserter(report.notes));
    if (begins_in(judgement, Phase::kInit) && fact_of(actual_, "meta_init") && !options_.sync_init &&
        !actual_calls_.fault) {
      report.findings.front().details.push_back(
          {"advice",
           "weights that are initialised after sharding depend on the world size; --sync-init gives the reference "
           "the ranks' weights and checks the rest"});
    }
    if (options_.actual.ranks == 0 && !actual_.empty() && actual_.back().world > 1 &&
        actual_.back().ranks.front().stopped) {
      report.notes.emplace_back(
          "the program was ended with this group of ranks; any that it starts later went unchecked");
    }
    add_neutralised(reference_, actual_, report);
    report.neutralised.insert(report.neutralised.end(), neutralised_.begin(), neutralised_.end());
    return report;
  }

 private:
  std::vector<Run> record(const std::string& name, bool is_reference, RecordSettings settings) {
    settings.replay_file = is_reference ? replay_file_ : "";
    Recording recording = runner_.record(name, is_reference ? options_.reference : options_.actual, settings);
    if (!recording.failure) {
      (is_reference ? reference_calls_ : actual_calls_) = std::move(recording.watched);
      return std::move(recording.runs);
    }
    if (recording.excuse) {
      throw Decided{Report{.verdict = Verdict::kInconclusive, .reason = *recording.excuse}};
    }
    recording.failure->run = is_reference ? "reference" : "actual";
    if (is_reference && replay_.contains("batches")) {
      throw Decided{Report{
          .verdict = Verdict::kInconclusive,
          .reason = fmt::format("each rank reads batches of its own, and the program fails when given them "
                                "joined ({}); take the batch size from the batch, or divide it by the world size",
                                recording.failure->summary)}};
    }
    throw Decided{Report{.verdict = Verdict::kFailed, .findings = {*recording.failure}}};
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

  Pairing& pairing() {
    progress_("comparing");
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

  // Weights or data that differ because no seed was set are no fault, as long as the ranks agree on shared weights.
  void share_seed() {
    const Comparison* comparison = pairing().only();
    if (comparison == nullptr || !fact_of(actual_, "unseeded")) {
      return;
    }
    const Judgement judgement = pairing().judge({});
    const bool weights_differ = begins_in(judgement, Phase::kInit) && !options_.sync_init;
    const bool has_own_data = !comparison->gaps.empty();
    const bool slices_own_data = has_own_data && comparison->gaps[0].foreign > 0 &&
                                 comparison->gaps[0].foreign <= comparison->gaps[0].unseen &&
                                 plan_join(*comparison).replay.is_null();
    if ((!weights_differ && !slices_own_data) ||
        (weights_differ && std::ranges::count(judgement.report.findings, "replicas", &Finding::cause) > 0)) {
      return;
    }
    settings_.same_seed = true;
    neutralised_.emplace_back("every rank had the same seed until the model was first called");
    if (options_.reference.ranks != 1) {
      record_reference();
    }
    record_actual();
    // Ranks that now have equal data would pass with no reduction at all.
    comparison = pairing().only();
    if (has_own_data && comparison != nullptr && !comparison->batch_is_split && fact_of(actual_, "data_parallel") &&
        std::ranges::all_of(comparison->gaps, &SampleGap::is_only_waste)) {
      throw Decided{
          Report{.verdict = Verdict::kInconclusive,
                 .reason = "with no seed, each rank draws weights and data of its own; call torch.manual_seed "
                           "with one seed before the model is built, and split the data with a DistributedSampler"}};
    }
  }

  void sync_initial_weights() {
    if (options_.sync_init && begins_in(pairing().judge({}), Phase::kInit) && pairing().only() != nullptr) {
      const Comparison& comparison = *pairing().only();
      standard_.guessed_layout = std::ranges::any_of(comparison.targets, &Target::guessed);
      replay_["weights"] = assemble_weights(comparison, workspace_.claim("weights"));
      neutralised_.emplace_back("the reference began from the ranks' weights (--sync-init)");
      record_reference();
    }
  }

  void join_batches() {
    const Comparison* comparison = pairing().only();
    if (comparison == nullptr) {
      return;
    }
    const Join join = plan_join(*comparison);
    standard_.unjoinable = join.obstacle;
    if (!join.replay.is_null() && !begins_in(pairing().judge({}), Phase::kInit)) {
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
      throw Decided{
          Report{.verdict = Verdict::kInconclusive,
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
    // A few numbers, or an error near the limit, fit a pattern by chance.
    const bool is_slight = numel_of(judgement.first->expected.shape) <= 16 || first.error.value_or(0) < 1e-4;
    return first.cause == "values" || first.cause == "shard" || is_slight;
  }

  // Noise runs cannot tell rounding from a reference that differs by itself.
  std::optional<Judgement> unrepeatable_reference() {
    const std::vector<Run> again = record("reference-again", true, settings_);
    Judgement judgement = Pairing(reference_, again).judge({});
    if (!is_mismatch(judgement)) {
      return std::nullopt;
    }
    judgement.first = nullptr;
    blame_unrepeatable_reference(judgement.report);
    return judgement;
  }

  const CheckOptions& options_;
  Workspace& workspace_;
  const Progress& progress_;
  Runner runner_;
  RecordSettings settings_;
  Standard standard_;
  nlohmann::json replay_ = nlohmann::json::object();
  std::filesystem::path replay_file_;
  std::vector<std::string> neutralised_;
  std::vector<Run> reference_;
  std::vector<Run> actual_;
  Watched reference_calls_;
  Watched actual_calls_;
  std::optional<Pairing> pairing_;
};

}  // namespace

Report check(const CheckOptions& options, const Progress& progress) {
  require_program(options.actual.command);
  require_program(options.reference.command);
  Workspace workspace(options.out);
  Report report = Checker(options, workspace, progress).run();
  report.out = workspace.is_kept() ? options.out.string() : "";
  report.logs_removed = !workspace.is_kept();
  return report;
}

}  // namespace rankwise
