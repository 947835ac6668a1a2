#include "check/driver/watched.hpp"

#include <algorithm>

namespace rankwise::check {
namespace {

void adopt_cause(const report::Finding& fault, report::Finding& finding) {
  // What the values look like is no longer the cause, and neither is the advice that went with it.
  std::erase_if(finding.details, [](const report::Detail& detail) { return detail.label == "advice"; });
  finding.details.insert(finding.details.end(), fault.details.begin(), fault.details.end());
  finding.cause = fault.cause;
  finding.summary = fault.summary;
  finding.links = fault.links;
  finding.ranks = fault.ranks;
}

}  // namespace

bool explains(const Watched& watched, const Judgement& judgement) {
  if (!watched.fault || watched.fault->finding.cause == report::Cause::kRace ||
      judgement.report.verdict != report::Verdict::kMismatch) {
    return false;
  }
  if (judgement.first == nullptr) {
    return true;
  }
  return std::ranges::any_of(judgement.first->pieces, [&](const Piece& piece) {
    return std::ranges::any_of(piece.value.terms,
                               [&](const Source& term) { return term.event->time >= watched.fault->time; });
  });
}

void add_watched(const Watched& watched, const std::string& run, Judgement& judgement) {
  report::Report& report = judgement.report;
  if (!watched.fault) {
    return;
  }
  report::Finding fault = watched.fault->finding;
  fault.run = run;
  if (report.verdict != report::Verdict::kMismatch) {
    report.verdict = report::Verdict::kFailed;
    report.reason.clear();
    report.findings = {fault};
  } else if (run == "actual" && (explains(watched, judgement) || report.findings.front().cause == fault.cause)) {
    adopt_cause(fault, report.findings.front());
  } else {
    report.findings.push_back(fault);
  }
}

}  // namespace rankwise::check
