#include "operators/log.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/host.hpp"
#include "base/json_lines.hpp"
#include "report/finding_json.hpp"

namespace rankwise::operators {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TracedResult, name, module, source, pass, inputs, count, non_finite, sum, magnitudes,
                                   squares, fourth_powers, unit)

void describe_briefly(const std::string& name, bool is_warning, const std::string& why, report::Finding& finding) {
  finding.operator_name = name;
  finding.cause = is_warning ? report::Cause::kNondeterminism : report::Cause::kOperator;
  finding.summary = name + (is_warning ? " gave other bits when it was repeated" : " gave a wrong result");
  finding.details.push_back({"diagnosis", "cut short: " + why});
}

LogWriter::LogWriter(const std::filesystem::path& folder)
    : stem_(folder / fmt::format("{}-{}-{:.6f}", base::host_name(), getpid(), base::unix_seconds())) {
  std::filesystem::create_directories(folder);
  file_ = base::Descriptor(::open(own_path(".jsonl").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) {
    base::throw_errno("cannot write " + stem_ + ".jsonl");
  }
}

void LogWriter::write(const char* kind, json fields) const {
  fields["kind"] = kind;
  base::write_all(file_.get(), fields.dump(-1, ' ', false, json::error_handler_t::replace) + "\n",
                  "cannot write " + stem_ + ".jsonl");
}

void LogWriter::add(const Tally& tally) const {
  const report::OperatorRow& row = tally.row;
  write("tally", {{"name", row.name},
                  {"calls", row.calls},
                  {"judged", row.judged},
                  {"wrong", row.wrong},
                  {"unrepeatable", row.unrepeatable},
                  {"worst", row.worst},
                  {"why_unchecked", tally.why_unchecked},
                  {"allowance", tally.allowance}});
}

void LogWriter::add(const Fault& fault) const {
  write("fault", {{"finding", report::json_of(fault.finding)},
                  {"is_warning", fault.is_warning},
                  {"time", fault.time},
                  {"reproducer", fault.reproducer}});
}

void LogWriter::add(const TracedResult& result) const { write("result", result); }

std::vector<ProcessLog> read_logs(const std::filesystem::path& folder) {
  std::vector<ProcessLog> logs;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    if (entry.path().extension() != ".jsonl") {
      continue;
    }
    ProcessLog& log = logs.emplace_back();
    base::read_json_lines(entry.path(), [&](const json& line) {
      if (line.at("kind") == "tally") {
        const json& worst = line.at("worst");  // JSON has null in place of infinity.
        log.tallies[line.at("name")] = {{line.at("name"), line.at("calls"), line.at("judged"), line.at("wrong"),
                                         line.at("unrepeatable"), worst.is_null() ? HUGE_VAL : worst.get<double>()},
                                        line.at("why_unchecked"),
                                        line.at("allowance")};
      } else if (line.at("kind") == "fault") {
        log.faults.push_back(
            {report::parse_finding(line.at("finding")), line.at("is_warning"), line.at("time"), line.at("reproducer")});
      } else {
        log.results.push_back(line.get<TracedResult>());
      }
    });
  }
  return logs;
}

std::vector<Fault> merge_faults(const std::vector<ProcessLog>& logs) {
  std::vector<Fault> all;
  std::ranges::for_each(logs, [&](const ProcessLog& log) { std::ranges::copy(log.faults, std::back_inserter(all)); });
  for (const ProcessLog& log : logs) {
    for (const auto& [name, tally] : log.tallies) {
      if (tally.row.wrong > 0) {
        describe_briefly(name, false, "the process ended during it",
                         all.emplace_back(Fault{.finding = {}, .time = HUGE_VAL}).finding);
      }
    }
  }
  std::ranges::stable_sort(all, {}, [](const Fault& fault) { return std::pair(fault.is_warning, fault.time); });
  std::vector<Fault> merged;
  for (Fault& fault : all) {
    const auto same = std::ranges::find(merged, fault.finding.operator_name,
                                        [](const Fault& each) { return each.finding.operator_name; });
    if (same == merged.end()) {
      merged.push_back(std::move(fault));
    } else if (same->is_warning == fault.is_warning) {
      std::vector<int>& ranks = same->finding.ranks;
      std::ranges::copy(fault.finding.ranks, std::back_inserter(ranks));
      std::ranges::sort(ranks);
      ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
    }
  }
  return merged;
}

}  // namespace rankwise::operators
