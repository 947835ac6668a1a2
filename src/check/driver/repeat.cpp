#include "check/driver/repeat.hpp"

#include <cmath>

#include "check/driver/pairing.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

bool agree(const std::vector<Run>& first, const std::vector<Run>& second) {
  return Pairing(first, second).judge({}).report.verdict != report::Verdict::kMismatch;
}

// Whether `again` has the tensor of the first finding as the actual run has it.
bool repeats(const Judgement& judgement, const std::vector<Run>& actual, const std::vector<Run>& again) {
  if (judgement.first == nullptr || again.size() != actual.size()) {
    return agree(actual, again);
  }
  for (const Piece& piece : judgement.first->pieces) {
    for (const Source& term : piece.value.terms) {
      const Run& run = again[term.run - actual.data()];
      const RankLog* log = run.rank(term.log->rank);
      const TensorEvent* twin = log == nullptr ? nullptr : log->find(term.event->key);
      if (twin == nullptr || twin->hash.empty() || twin->shape != term.event->shape) {
        return false;
      }
      const tensor::Distance gap =
          twin->hash == term.event->hash ? tensor::Distance{} : tensor::distance(run.open(*twin), term.open());
      if (gap.non_finite > 0 || std::sqrt(gap.error2) > judgement.first_limit) {
        return false;
      }
    }
  }
  return true;
}

void change_cause(report::Report& report, report::Cause cause, const char* summary, const char* label = "this time") {
  report.findings.resize(1);
  report::Finding& finding = report.findings.front();
  finding.details.insert(finding.details.begin(), {label, finding.summary});
  finding.cause = cause;
  finding.summary = summary;
}

}  // namespace

void blame_unrepeatable_reference(report::Report& report) {
  change_cause(report, report::Cause::kNondeterminism, "differs from run to run of the same program");
  report.findings.front().run = "reference";
}

void blame_compiler(report::Report& report) {
  change_cause(report, report::Cause::kCompiler, "it is wrong under torch.compile, and right when nothing is compiled",
               "compiled");
  report.findings.front().details.push_back(
      {"advice", "try the backends eager and aot_eager, to find the stage of the compiler that is at fault"});
}

void ask_again(Judgement& judgement, const std::vector<Run>& actual, bool is_own_reference, const Repeat& repeat) {
  report::Report& report = judgement.report;
  const Recording first = repeat("again");
  if (first.failure) {
    report.notes.push_back("a repeat of the run failed: " + first.failure->summary);
    return;
  }
  if (repeats(judgement, actual, first.runs)) {
    // Of three runs of one program, the reference is the odd one.
    if (is_own_reference) {
      blame_unrepeatable_reference(report);
    }
    return;
  }
  const Recording second = fact_of(first.runs, "asynchronous") ? repeat("again-2") : Recording{};
  if (!second.runs.empty() && agree(first.runs, second.runs)) {
    change_cause(report, report::Cause::kRace,
                 "it changes when every collective is waited for at once: a buffer is used before wait()");
  } else {
    change_cause(report, report::Cause::kNondeterminism,
                 "differs from run to run, even when every collective is waited for at once");
  }
}

}  // namespace rankwise::check
