#include "testing/multirank/explanation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/json_lines.hpp"
#include "report/describe.hpp"
#include "report/finding_json.hpp"

namespace rankwise::testing {
namespace {

using nlohmann::json;
using report::Cause;
using report::Finding;

struct Evidence {
  std::string verdict;  ///< Of the second run. Empty if it gave no report.
  std::vector<Finding> findings;
  std::vector<Finding> warnings;
  std::optional<Finding> comparison;  ///< The one that failed the first run.
  std::optional<Finding> race;        ///< A comparison, in either run, whose tensors changed.
  std::int64_t judged = 0;
};

Finding finding_of(const json& note) {
  Finding finding{.cause = report::cause_named(note.at("cause").get<std::string>()),
                  .ranks = note.at("ranks"),
                  .summary = note.at("summary"),
                  .source = note.at("source")};
  for (const json& detail : note.at("details")) {
    finding.details.push_back({detail.at(0), detail.at(1)});
  }
  return finding;
}

Evidence read_evidence(const std::filesystem::path& notes, const std::filesystem::path& rerun) {
  Evidence evidence;
  if (const json report = json::parse(std::ifstream(rerun), nullptr, /*allow_exceptions=*/false); report.is_object()) {
    evidence.verdict = report.at("verdict");
    evidence.judged = report.at("compared");
    std::ranges::transform(report.at("findings"), std::back_inserter(evidence.findings), report::parse_finding);
    std::ranges::transform(report.at("warnings"), std::back_inserter(evidence.warnings), report::parse_finding);
  }
  // A test may expect comparisons to fail, so only the last of a process can have ended it.
  std::vector<std::pair<int, Finding>> last_of_process;
  const auto take = [&](const json& note) {
    const Finding finding = finding_of(note);
    if (note.at("kind") == "failure") {
      evidence.findings.push_back(finding);
    } else if (finding.cause == Cause::kRace) {
      evidence.race = evidence.race.value_or(finding);
    } else if (!note.at("is_rerun")) {
      std::erase_if(last_of_process, [&](const auto& entry) { return entry.first == note.at("pid").get<int>(); });
      last_of_process.emplace_back(note.at("pid"), finding);
    }
  };
  if (std::filesystem::exists(notes)) {
    base::read_json_lines(notes, take);
  }
  // One rank's rounding does not excuse another's fault.
  std::ranges::stable_partition(last_of_process,
                                [](const auto& entry) { return entry.second.cause != Cause::kRounding; });
  evidence.comparison = last_of_process.empty() ? std::nullopt : std::optional(last_of_process.front().second);
  return evidence;
}

Explanation conclude(const char* kind, const std::string& headline, Finding finding) {
  if (const std::string place = report::describe_place(finding); !place.empty()) {
    finding.details.insert(finding.details.begin(), {"at", place});
  }
  return {kind,
          {.verdict = report::Verdict::kFailed,
           .headline = fmt::format("{}: {}", kind, headline),
           .findings = {std::move(finding)}}};
}

// The tolerance with which the comparison would pass, as in "with atol=0.002 or rtol=0.1, the other as it is".
std::string passing_of(const Finding& comparison) {
  const auto found = std::ranges::find(comparison.details, "passes", &report::Detail::label);
  return found == comparison.details.end() ? "" : found->text;
}

}  // namespace

Explanation explain_test(const std::filesystem::path& notes, const std::filesystem::path& rerun) {
  Evidence evidence = read_evidence(notes, rerun);
  const auto find = [&](std::initializer_list<Cause> causes) {
    const auto found = std::ranges::find_first_of(evidence.findings, causes, {}, &Finding::cause);
    return found == evidence.findings.end() ? nullptr : &*found;
  };
  if (Finding* fault = find({Cause::kOperator})) {
    std::erase_if(fault->details,
                  [](const report::Detail& detail) { return detail.label == "then" || detail.label == "next"; });
    return conclude("operator", fault->operator_name + " is wrong", *fault);
  }
  if (const Finding* fault = find({Cause::kCollective, Cause::kTransport})) {
    return conclude("collective", fault->summary, *fault);
  }
  if (const Finding* race = find({Cause::kRace}); race != nullptr || evidence.race) {
    const Finding& shown = race != nullptr ? *race : *evidence.race;
    return conclude("race", shown.summary, shown);
  }
  if (const Finding* crash = find({Cause::kSignal})) {
    const bool is_at_exit = std::ranges::count(crash->details, "when", &report::Detail::label) > 0;
    return conclude("crash", crash->summary + (is_at_exit ? " at exit, after the test's body" : ""), *crash);
  }
  const std::optional<Finding>& comparison = evidence.comparison;
  const auto unrepeatable = std::ranges::find(evidence.warnings, Cause::kNondeterminism, &Finding::cause);
  const bool is_rounding = comparison && comparison->cause == Cause::kRounding;
  if (unrepeatable != evidence.warnings.end() && (!comparison || is_rounding || comparison->cause == Cause::kValues)) {
    if (comparison && !passing_of(*comparison).empty()) {
      unrepeatable->details.push_back({"passes", passing_of(*comparison)});
    }
    return conclude("operator", unrepeatable->operator_name + " gives other bits each time", *unrepeatable);
  }
  Finding rest = comparison.value_or(
      evidence.findings.empty() ? Finding{.cause = Cause::kUnknown, .summary = "no comparison of tensors failed"}
                                : evidence.findings.front());
  std::erase_if(rest.details, [](const report::Detail& detail) { return detail.label == "advice"; });
  if (evidence.verdict.empty()) {
    return conclude("unexplained", "the test could not be run again under rankwise ops", rest);
  }
  rest.details.push_back(
      {"rerun", fmt::format("the test {}; {} calls of operators were judged, and no collective was at fault",
                            evidence.verdict == "failed" ? "failed again" : "passed", evidence.judged)});
  if (is_rounding) {
    return conclude("rounding", "the comparison passes " + passing_of(rest), rest);
  }
  rest.details.push_back(
      {"next", "the fault is probably in the test or the model; rankwise check names the first tensor that is wrong"});
  return conclude("unexplained", "no operator and no collective was found wrong", rest);
}

}  // namespace rankwise::testing
