#include "check/watch/job_watch.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "base/describe_count.hpp"
#include "base/error.hpp"
#include "check/watch/step_audit.hpp"
#include "report/describe.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using Folders = failure::StepWatch::Folders;
using nlohmann::json;

constexpr const char* kSavedFile = "rank-rules.found";

struct Verdicts {
  RuleResults results;
  std::int64_t steps = 0;
};

json stored(const std::vector<report::Finding>& findings) {
  json all = json::array();
  for (const report::Finding& each : findings) {
    all.push_back({{"cause", to_string(each.cause)},
                   {"ranks", each.ranks},
                   {"step", each.step.value_or(0)},
                   {"phase", each.phase.value_or(report::Phase::kState)},
                   {"name", each.name},
                   {"summary", each.summary},
                   {"shape", each.shape ? json(*each.shape) : json()},
                   {"error", each.error ? json(*each.error) : json()},
                   {"details", json::array()}});
    std::ranges::for_each(each.details, [&](const report::Detail& detail) {
      all.back()["details"].push_back(json::array({detail.label, detail.text}));
    });
  }
  return all;
}

std::vector<report::Finding> findings_in(const json& all) {
  std::vector<report::Finding> findings;
  for (const json& each : all) {
    findings.push_back(
        {.cause = report::cause_named(each.at("cause").get<std::string>()),
         .ranks = each.at("ranks").get<std::vector<int>>(),
         .step = each.at("step").get<int>(),
         .phase = std::min(each.at("phase").get<report::Phase>(), report::Phase::kState),
         .name = each.at("name"),
         .shape = each.at("shape").is_null() ? std::nullopt : std::optional(each["shape"].get<tensor::Shape>()),
         .summary = each.at("summary")});
    if (const json error = each.value("error", json()); error.is_number()) {
      findings.back().error = error.get<double>();
    }
    std::ranges::for_each(each.at("details"),
                          [&](const json& detail) { findings.back().details.push_back({detail.at(0), detail.at(1)}); });
  }
  return findings;
}

void save(const StepAudit& audit, const Folders& folders) {
  json unchecked = json::array();
  std::ranges::for_each(audit.results().unchecked, [&](const report::Unchecked& item) {
    unchecked.push_back(json::array({item.name, item.why}));
  });
  const json content{{"faults", stored(audit.results().faults)},
                     {"warnings", stored(audit.results().warnings)},
                     {"unchecked", unchecked},
                     {"steps", audit.steps()},
                     {"folders", folders.size()}};
  base::AtomicFile file(folders.at(0) / kSavedFile);
  file.append(content.dump(-1, ' ', false, json::error_handler_t::replace));
  file.publish();
}

// What was saved counts only if it is of all these folders. Hosts that share no folder see only their own ranks.
std::optional<Verdicts> read_saved(const Folders& folders) {
  const fs::path file = folders.at(0) / kSavedFile;
  if (!fs::exists(file)) {
    return std::nullopt;
  }
  try {
    const json content = json::parse(std::ifstream(file));
    Verdicts saved{{.faults = findings_in(content.at("faults")), .warnings = findings_in(content.at("warnings"))},
                   content.at("steps")};
    std::ranges::for_each(content.at("unchecked"),
                          [&](const json& item) { saved.results.unchecked.push_back({item.at(0), item.at(1)}); });
    return content.at("folders") == folders.size() || !saved.results.faults.empty() ? std::optional(saved)
                                                                                    : std::nullopt;
  } catch (const json::exception& error) {
    throw base::Error(fmt::format("{} is damaged: {}", file.string(), error.what()));
  }
}

// A failure of the job's processes or calls stays first, since it may be what broke the rule.
void add_to(report::Report& report, const Verdicts& verdicts) {
  const RuleResults& results = verdicts.results;
  if (!results.faults.empty()) {
    report.verdict = report.findings.empty() ? report::Verdict::kMismatch : report.verdict;
    report.reason.clear();
    report.findings.push_back(results.faults.front());
  }
  std::ranges::copy(results.warnings, std::back_inserter(report.warnings));
  std::ranges::copy(results.unchecked, std::back_inserter(report.unchecked));
  if (verdicts.steps > 0) {
    report.basis = report::Basis::kRules;
    report.subject += fmt::format("{}{} held against the rules", report.subject.empty() ? "" : "; ",
                                  base::describe_count(verdicts.steps, "optimizer step"));
  }
}

// Polls for at most a moment, since the caller has processes to look after. Prints each finding once.
class LiveAudit {
 public:
  StepAudit audit;

  /// Returns whether there is a new finding.
  bool poll(const Folders& folders, bool prints_faults) {
    constexpr std::chrono::milliseconds kMoment{100};
    const auto start = std::chrono::steady_clock::now();
    if (start < next_) {
      return false;
    }
    while (audit.poll(folders) && std::chrono::steady_clock::now() < start + kMoment) {
    }
    next_ = start + kMoment;
    const size_t before = printed_warnings_ + printed_faults_;
    print(audit.results().warnings, "warning", printed_warnings_);
    print(prints_faults ? audit.results().faults : std::vector<report::Finding>{}, "fault", printed_faults_);
    return printed_warnings_ + printed_faults_ > before;
  }

 private:
  static void print(const std::vector<report::Finding>& findings, const char* kind, size_t& printed) {
    for (; printed < findings.size(); ++printed) {
      const std::string line = fmt::format("rankwise: {} at {}: {}", kind, report::describe_place(findings[printed]),
                                           findings[printed].summary);
      std::fputs((report::printable(line) + "\n").c_str(), stderr);
    }
  }

  std::chrono::steady_clock::time_point next_;
  size_t printed_warnings_ = 0;
  size_t printed_faults_ = 0;
};

}  // namespace

failure::StepWatch watch_whole_job() {
  const auto live = std::make_shared<LiveAudit>();
  return {.poll =
              [live](const Folders& folders) {
                live->poll(folders, false);
                return !live->audit.results().faults.empty();
              },
          .conclude =
              [live](const Folders& folders, report::Report& report) {
                live->audit.conclude(folders, report.verdict == report::Verdict::kFailed);
                add_to(report, {live->audit.results(), live->audit.steps()});
                // For `triage`. A full disk must not cost the user the report.
                try {
                  if (!report.out.empty() && live->audit.steps() > 0) {
                    save(live->audit, folders);
                  }
                } catch (const base::Error& error) {
                  report.notes.emplace_back(error.what());
                }
              }};
}

failure::StepWatch watch_and_save() {
  const auto live = std::make_shared<LiveAudit>();
  return {.poll =
              [live](const Folders& folders) {
                if (live->poll(folders, true)) {
                  save(live->audit, folders);
                }
                return false;
              },
          .conclude =
              [live](const Folders& folders, report::Report& /*report*/) {
                while (live->audit.poll(folders)) {
                }
                if (live->audit.steps() > 0) {
                  save(live->audit, folders);
                }
              }};
}

failure::StepWatch judge_saved_steps() {
  return {.conclude = [](const Folders& folders, report::Report& report) {
    StepAudit audit;
    audit.conclude(folders, report.verdict == report::Verdict::kFailed);
    Verdicts verdicts{audit.results(), audit.steps()};
    if (std::optional<Verdicts> saved = read_saved(folders)) {
      // The steps that were judged as they came were judged with those before them known.
      std::erase_if(verdicts.results.faults, [&](const report::Finding& each) {
        return each.cause != report::Cause::kNonFinite &&
               (each.step < saved->steps - 1 ||
                std::ranges::count(saved->results.warnings, each.cause, &report::Finding::cause) > 0);
      });
      saved->results.faults = saved->results.faults.empty() ? verdicts.results.faults : saved->results.faults;
      std::ranges::for_each(verdicts.results.warnings,
                            [&](const report::Finding& each) { add_first({each}, saved->results.warnings); });
      saved->steps = std::max(saved->steps, verdicts.steps);
      verdicts = *std::move(saved);
    }
    add_to(report, verdicts);
  }};
}

}  // namespace rankwise::check
