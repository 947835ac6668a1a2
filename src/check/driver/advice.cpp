#include <fmt/format.h>

#include "base/lowercase.hpp"
#include "check/driver/stages.hpp"
#include "check/judge/inconclusive_reasons.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

bool asks_for_accelerator(const std::string& text) {
  const std::string lower = base::lowercase(text);
  constexpr std::array kWords{"cuda", "gpu", "nccl", "nvidia", "xpu"};
  return std::ranges::any_of(kWords, [&](const char* word) { return lower.find(word) != lower.npos; });
}

}  // namespace

void remove_advice(report::Finding& finding) {
  std::erase_if(finding.details, [](const report::Detail& detail) { return detail.label == "advice"; });
}

void add_advice(const CheckRuns& runs, report::Report& report) {
  // Only PyTorch's draws are known to be draws. Weights from NumPy's look like any other values.
  const auto has_own_values = [&] {
    return report.findings.front().step == 0 && std::ranges::all_of(report.findings, [](const report::Finding& each) {
             return each.cause == Cause::kValues;
           });
  };
  if (begins_in_init(report) && (fact_of(runs.actual, facts::kMetaInit) || has_own_values()) &&
      !runs.options.sync_init && !runs.actual_collectives.fault && report.basis != report::Basis::kRules) {
    report.findings.front().details.push_back(
        {"advice",
         "if these weights are meant to depend on the world size, --sync-init gives the reference the ranks' "
         "and checks the rest"});
  }
  for (report::Finding& finding : report.findings) {
    if (const auto variable = fact_of(runs.actual, facts::kVariableOf + finding.name)) {
      finding.details.insert(finding.details.begin(), {"variable", *variable + ", which belongs to no module"});
    }
  }
  constexpr double kCoarse = 0.2;
  if (is_pass(report) && report.sensitivity.value_or(0) > kCoarse) {
    const tensor::DType precision =
        runs.reference.empty() ? tensor::DType::kBF16 : precision_of(runs.reference.front());
    report.notes.push_back("only gross faults could show; " + advice_for_coarse_check(precision));
  }
  if (const auto setting = fact_of(runs.actual, facts::kScaleAdvice)) {
    for (auto* findings : {&report.findings, &report.warnings}) {
      if (!findings->empty() &&
          (findings->front().phase == Phase::kBackward || findings->front().phase == Phase::kLoss) &&
          (findings->front().cause == Cause::kScale || findings->front().cause == Cause::kValues ||
           findings->front().cause == Cause::kWeighting)) {
        remove_advice(findings->front());
        findings->front().details.push_back({"advice", *setting});
      }
    }
  }
}

void advise_on_early_end(const CheckRuns& runs, report::Report& report) {
  constexpr const char* kOffer = "if this machine lacks the GPUs that it needs, --device cpu runs it without them";
  const bool may_offer = runs.settings.device.empty();
  if (report.verdict == Verdict::kFailed && runs.actual.empty()) {
    report::Finding& failure = report.findings.front();
    if (may_offer && failure.cause != Cause::kMemory && runs.reference.empty() &&
        !failure.summary.starts_with("TypeError") && asks_for_accelerator(failure.summary + runs.reference_last_line)) {
      failure.details.push_back({"advice", kOffer});
    }
  } else if (report.verdict == Verdict::kInconclusive && runs.actual.empty() && !runs.actual_last_line.empty()) {
    report.reason =
        fmt::format("the program left without calling a model, and its last line was \"{}\"; {}", runs.actual_last_line,
                    may_offer && asks_for_accelerator(runs.actual_last_line)
                        ? kOffer
                        : "if it has no torch.nn.Module, add a point of comparison with rankwise.mark");
  }
}

}  // namespace rankwise::check
