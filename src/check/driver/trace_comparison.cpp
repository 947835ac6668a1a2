#include "check/driver/trace_comparison.hpp"

#include <fmt/format.h>

#include "check/explain/findings.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

std::vector<const Run*> with_models(const std::vector<Run>& runs) {
  std::vector<const Run*> found;
  for (const Run& run : runs) {
    if (std::ranges::any_of(run.ranks,
                            [](const RankLog& log) { return !log.calls.empty() || !log.model_types.empty(); })) {
      found.push_back(&run);
    }
  }
  return found;
}

// Orders verdicts from identical to mismatch. The other passing verdicts rank alike.
auto severity(Verdict verdict) {
  return std::tuple(verdict == Verdict::kMismatch, verdict == Verdict::kInconclusive, verdict != Verdict::kIdentical);
}

bool has_recorded_clipping(const Run& run, int iteration) {
  return std::ranges::any_of(run.ranks, [&](const RankLog& log) {
    return std::ranges::any_of(
        log.tensors, [&](const TensorEvent& event) { return event.iteration == iteration && is_unclipped(event); });
  });
}

// If gradients agree after one run's clipping, the other has clipped too, even if out of the recorder's sight, as
// under torch.compile. Its clipped gradients must not be held against the first run's unclipped ones.
Judgement judge_allowing_unseen_clipping(const Comparison& comparison, const Noise& noise, JudgeOptions options) {
  Judgement judgement = judge(comparison, noise, options);
  if (judgement.is_hidden_by_clipping && has_recorded_clipping(*comparison.reference, judgement.first()->iteration) !=
                                             has_recorded_clipping(*comparison.actual, judgement.first()->iteration)) {
    options.ignores_unclipped = true;
    judgement = judge(comparison, noise, options);
    judgement.has_unseen_clipping = true;
    judgement.report.unchecked.push_back(unchecked_scale());
  }
  return judgement;
}

}  // namespace

report::Unchecked unchecked_scale() {
  return {"the scale of the gradients", "they seem to be clipped where the recorder cannot see it"};
}

TraceComparison::TraceComparison(const std::vector<Run>& reference, const std::vector<Run>& actual) {
  const std::vector<const Run*> reference_runs = with_models(reference);
  const std::vector<const Run*> actual_runs = with_models(actual);
  if (reference_runs.empty() || actual_runs.empty()) {
    unpaired_reason_ = fmt::format(
        "{} called no torch.nn.Module, so there is nothing to compare; call the model as model(x), or add a point of "
        "comparison with rankwise.mark",
        reference_runs.empty() && actual_runs.empty() ? "the program"
                                                      : (reference_runs.empty() ? "the reference" : "the actual run"));
  } else if (reference_runs.size() != actual_runs.size()) {
    unpaired_reason_ =
        fmt::format("the reference started {} groups of ranks and the actual run {}, so they cannot be paired",
                    reference_runs.size(), actual_runs.size());
  }
  for (size_t i = 0; unpaired_reason_.empty() && i < actual_runs.size(); ++i) {
    comparisons_.push_back(compare_runs(*reference_runs[i], *actual_runs[i]));
  }
  noises_.resize(comparisons_.size());
}

void TraceComparison::add_noise(const std::vector<Run>& runs, int units) {
  for (size_t i = 0; i < comparisons_.size(); ++i) {
    const Run& reference = *comparisons_[i].reference;
    for (const Run& run : runs) {
      if (run.world == reference.world && run.ranks.front().job == reference.ranks.front().job) {
        noises_[i].add(run, reference, units);
      }
    }
  }
}

Judgement TraceComparison::judge(const JudgeOptions& options) const {
  Judgement worst{.report = inconclusive(unpaired_reason_)};
  std::int64_t compared = 0;
  std::int64_t not_compared = 0;
  std::vector<report::Unchecked> unchecked;
  for (size_t i = 0; i < comparisons_.size(); ++i) {
    comparisons_[i].reference->wanted.clear();
    comparisons_[i].actual->wanted.clear();
    Judgement judgement = judge_allowing_unseen_clipping(comparisons_[i], noises_[i], options);
    compared += judgement.report.compared;
    not_compared += judgement.report.not_compared;
    std::ranges::copy(judgement.report.unchecked, std::back_inserter(unchecked));
    if (i == 0 || severity(judgement.report.verdict) > severity(worst.report.verdict)) {
      explain(comparisons_[i], judgement);
      worst = std::move(judgement);
    }
  }
  worst.report.compared = compared;
  worst.report.not_compared = not_compared;
  report::remove_repeats(worst.report.unchecked = std::move(unchecked));
  return worst;
}

std::vector<RecordedTensor> TraceComparison::unaligned() const {
  std::vector<RecordedTensor> all;
  std::ranges::for_each(comparisons_,
                        [&](const Comparison& each) { std::ranges::copy(each.unaligned, std::back_inserter(all)); });
  return all;
}

std::optional<std::string> fact_of(const std::vector<Run>& runs, const std::string& name) {
  for (const Run& run : runs) {
    if (auto detail = run.fact(name)) {
      return detail;
    }
  }
  return std::nullopt;
}

bool is_repeat(const std::vector<Run>& reference, const std::vector<Run>& actual, const JudgeOptions& options) {
  return options.same_program && options.same_device && !actual.empty() &&
         std::ranges::equal(reference, actual, {}, &Run::world, &Run::world);
}

void add_basis(const std::vector<Run>& reference, const std::vector<Run>& actual, const JudgeOptions& options,
               report::Report& report) {
  if (!report.basis) {
    report.basis = is_repeat(reference, actual, options) ? report::Basis::kRepeat : report::Basis::kReference;
  }
  if (report.basis == report::Basis::kRepeat && is_pass(report)) {
    const int world = std::ranges::max_element(actual, {}, &Run::world)->world;
    report.headline = fmt::format("the run was only repeated, {}; {} ranks were not compared with one",
                                  report.verdict == Verdict::kIdentical ? "with the same bits" : "and differs little",
                                  world > 1 ? std::to_string(world) : "several");
    if (const auto advice = fact_of(actual, facts::kRanksAdvice)) {
      report.notes.push_back(*advice);
    }
  }
}

void add_neutralised(const std::vector<Run>& reference, const std::vector<Run>& actual, report::Report& report) {
  for (const auto& [fact, text] :
       {std::pair(facts::kDropout, "dropout was off in both runs (--keep-dropout leaves it on)"),
        {facts::kKernels, "kernel settings in both runs (--keep-kernels leaves them)"},
        {facts::kUnseeded, "the program sets no seed, so it was given one"},
        {facts::kOneRank, "on one rank, every degree of the program's mesh was taken as 1"},
        {facts::kDevices, "Lightning took one device for each rank"},
        {facts::kLearningRate, "the reference took the ranks' learning rates"}}) {
    if (const auto detail = fact_of(reference, fact) ? fact_of(reference, fact) : fact_of(actual, fact)) {
      report.neutralised.push_back(detail->empty() ? text : fmt::format("{}: {}", text, *detail));
    }
  }
}

void replace_cause(report::Report& report, Cause cause, const char* summary, const char* label) {
  report.findings.resize(1);
  report::Finding& finding = report.findings.front();
  finding.details.insert(finding.details.begin(), {label, finding.summary});
  finding.cause = cause;
  finding.summary = summary;
}

void blame_compiler(report::Report& report, Side side) {
  replace_cause(report, Cause::kCompiler, "it is wrong under torch.compile, and right when nothing is compiled",
                "compiled");
  report.findings.front().run = name_of(side);
  report.findings.front().details.push_back(
      {"advice", "try the backends eager and aot_eager, to find the stage of the compiler that is at fault"});
}

}  // namespace rankwise::check
