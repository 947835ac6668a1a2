#include "check/driver/watched.hpp"

#include <algorithm>

namespace rankwise::check {
namespace {

void adopt_cause(const report::Finding& fault, report::Finding& finding) {
  // The advice belonged to the cause that is being replaced.
  std::erase_if(finding.details, [](const report::Detail& detail) { return detail.label == "advice"; });
  finding.details.insert(finding.details.end(), fault.details.begin(), fault.details.end());
  finding.cause = fault.cause;
  finding.summary = fault.summary;
  finding.links = fault.links;
  finding.ranks = fault.ranks;
}

}  // namespace

bool explains(const Watched& watched, const Judgement& judgement) {
  if (!watched.fault || watched.fault->finding.cause == Cause::kRace || !is_mismatch(judgement.report)) {
    return false;
  }
  if (judgement.first() == nullptr) {
    return true;
  }
  return std::ranges::any_of(judgement.first()->shards, [&](const Shard& shard) {
    return std::ranges::any_of(shard.value.terms,
                               [&](const RecordedTensor& term) { return term.event->time >= watched.fault->time; });
  });
}

void add_watched(const Watched& watched, Side side, Judgement& judgement) {
  report::Report& report = judgement.report;
  if (!watched.fault) {
    return;
  }
  report::Finding fault = watched.fault->finding;
  fault.run = name_of(side);
  if (!is_mismatch(report)) {
    report.verdict = Verdict::kFailed;
    report.reason.clear();
    report.findings = {fault};
  } else if (side == Side::kActual && (explains(watched, judgement) || report.findings.front().cause == fault.cause)) {
    adopt_cause(fault, report.findings.front());
  } else {
    report.findings.push_back(fault);
  }
}

}  // namespace rankwise::check
