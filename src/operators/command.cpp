#include "operators/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <string_view>

#include "base/describe_count.hpp"
#include "process/job.hpp"
#include "process/sandbox/sandbox.hpp"
#include "report/describe.hpp"

namespace rankwise::operators {
namespace {

using report::Verdict;

void add_counts(const std::vector<ProcessLog>& logs, report::Report& report) {
  std::map<std::string, report::OperatorRow> rows;
  std::map<std::string, std::set<std::string>> allowed;
  std::int64_t unsampled = 0;
  for (const ProcessLog& log : logs) {
    for (const auto& [name, tally] : log.tallies) {
      rows.try_emplace(name, report::OperatorRow{.name = name}).first->second += tally.row;
      if (!tally.why_unchecked.empty()) {
        report.unchecked.push_back({name, tally.why_unchecked});
      } else if (tally.row.wrong == 0) {
        unsampled += tally.row.calls - tally.row.judged;
      }
      if (!tally.allowance.empty()) {
        allowed[tally.allowance].insert(name);
      }
    }
  }
  report::remove_repeats(report.unchecked);
  report.compared = report.not_compared = 0;
  for (const auto& [name, row] : rows) {
    report.operators.push_back(row);
    report.compared += row.judged;
    report.not_compared += row.calls - row.judged;
  }
  std::ranges::stable_sort(report.operators, std::greater{}, [](const report::OperatorRow& row) {
    return std::tuple(row.wrong > 0, row.unrepeatable > 0, row.worst);
  });
  if (unsampled > 0) {
    report.unchecked.push_back({base::describe_count(unsampled, "further call"),
                                "earlier calls with the same shapes were judged; --every-call judges all"});
  }
  for (const auto& [precision, names] : allowed) {
    report.notes.push_back(
        fmt::format("the program allows {}, so that is the precision asked of {}", precision, fmt::join(names, ", ")));
  }
}

// The first is how init_process_group reports a missing variable, and the others end a KeyError of os.environ.
bool lacks_launcher_variable(const report::Finding& finding) {
  constexpr std::array<std::string_view, 5> kSigns{"env:// rendezvous", "RANK'", "WORLD_SIZE'", "MASTER_ADDR'",
                                                   "MASTER_PORT'"};
  return std::ranges::any_of(kSigns,
                             [&](std::string_view sign) { return finding.summary.find(sign) != std::string::npos; });
}

}  // namespace

void keep_reproducer(Fault& fault, process::Workspace& workspace, const std::string& name) {
  if (!fault.reproducer.empty() && workspace.is_kept()) {
    const std::filesystem::path folder = workspace.claim(name);
    std::filesystem::rename(fault.reproducer, folder);
    fault.finding.details.push_back({"reproducer", (folder / "reproduce.py").string()});
  }
}

void add_verdict(const std::vector<ProcessLog>& logs, const std::vector<Fault>& faults, report::Report& report) {
  const bool has_failed = report.verdict == Verdict::kFailed || report.verdict == Verdict::kMismatch;
  add_counts(logs, report);
  std::vector<report::Finding> wrong;
  for (const Fault& fault : faults) {
    (fault.is_warning ? report.warnings : wrong).push_back(fault.finding);
  }
  if (!wrong.empty()) {
    if (has_failed && !report.findings.empty()) {
      wrong.front().details.push_back({"then", "the program failed: " + report.findings.front().summary});
    }
    if (report.out.empty()) {
      wrong.front().details.push_back({"next", "add --out DIR for a script that shows the fault with PyTorch alone"});
    }
    const std::string place = report::describe_place(wrong.front());
    report.headline = fmt::format("{} is wrong{}{}", wrong.front().operator_name, place.empty() ? "" : " at ", place);
    report.verdict = Verdict::kMismatch;
    report.reason.clear();
    report.findings = std::move(wrong);
  } else if (has_failed) {
    report.notes.emplace_back(report.compared > 0 ? "every call that was judged was right" : "no call was judged");
  } else if (report.compared == 0) {
    report.verdict = Verdict::kInconclusive;
    report.reason = logs.empty() ? "no Python process of the job called an operator of PyTorch"
                                 : "no call could be held against float64 on the CPU";
  } else {
    const auto judged = std::ranges::count_if(report.operators, [](const auto& row) { return row.judged > 0; });
    report.verdict = Verdict::kOk;
    report.reason.clear();
    report.headline =
        fmt::format("{} operator{} with float64 to rounding", judged, judged == 1 ? " agrees" : "s agree");
  }
}

report::Report judge_job(failure::RunOptions job, Settings settings) {
  settings.keeps_reproducers = !job.out.empty();
  job.extension.prepare = [&](process::Workspace& workspace, process::Environment& environment) {
    settings.folder = std::filesystem::absolute(workspace.claim("operators"));
    environment[kSettingsVariable] = to_text(settings);
  };
  std::vector<ProcessLog> logs;
  job.extension.read = [&] { logs = read_logs(settings.folder); };
  job.extension.conclude = [&](process::Workspace& workspace, report::Report& report) {
    std::vector<Fault> faults = merge_faults(logs);
    for (size_t i = 0; i < faults.size(); ++i) {
      keep_reproducer(faults[i], workspace, i == 0 ? "reproducer" : fmt::format("reproducer-{}", i + 1));
    }
    if (!settings.device.empty()) {
      report.unchecked.push_back({"the kernels of other devices", "the program ran on " + settings.device});
    }
    if (job.ranks == 0 && !report.findings.empty() && lacks_launcher_variable(report.findings.front())) {
      report.findings.front().details.push_back({"next", "the program expects a launcher; add -n N to start N ranks"});
    }
    add_verdict(logs, faults, report);
    process::remove_tree(settings.folder);
  };
  return failure::run_job(job);
}

}  // namespace rankwise::operators
