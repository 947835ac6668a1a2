#include "failure/links/analysis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "base/describe_count.hpp"

namespace rankwise::failure {
namespace {

using Cell = report::LinkTable::Link;

// A link is slow at this many times the latency, or this fraction of the bandwidth, of the typical one.
constexpr double kSlowLatency = 10;
constexpr double kSlowBandwidth = 0.2;

std::vector<Cell> tabulate_links(const AllResults& results, const WrongData& wrong, const FailedCalls& failed) {
  std::map<Link, Cell> cells;
  for (int sender = 0; sender < results.world; ++sender) {
    for (int receiver = 0; receiver < results.world; ++receiver) {
      if (sender != receiver) {
        cells[{sender, receiver}] = {sender, receiver};
      }
    }
  }
  // One operation that is right on a link shows that the link works, unless the link is found bad below.
  for (const auto& [which, result] : results.cases) {
    const std::set<Link> wrong_links = result.wrong_links();
    for (const Link& link : is_basic_case(which) ? result.tried : std::set<Link>{}) {
      Cell::State& state = cells[link].state;
      state = state == Cell::State::kOk || !wrong_links.contains(link) ? Cell::State::kOk : Cell::State::kWrong;
    }
  }
  for (const Link& link : failed.failed_links) {
    cells[link].state = Cell::State::kFailed;
  }
  for (const Link& link : wrong.bad_links) {
    cells[link].state = Cell::State::kWrong;
  }
  for (size_t index = 0; index < results.trial_list.size(); ++index) {
    for (const Link& link : results.trial_list[index].links) {
      const auto& outcomes = results.by_rank[link[0]].outcomes;
      if (const auto found = outcomes.find(index); found != outcomes.end() && found->second.latency_seconds > 0) {
        cells[link].latency_seconds = found->second.latency_seconds;
        cells[link].bytes_per_second = found->second.bytes_per_second;
      }
    }
  }
  return {std::views::values(cells).begin(), std::views::values(cells).end()};
}

// Links within a host are compared with each other, and so are links between hosts.
std::set<Link> mark_slow_links(report::LinkTable& table) {
  std::set<Link> slow;
  for (const bool within_host : {true, false}) {
    std::vector<Cell*> timed;
    for (Cell& cell : table.links) {
      if (cell.latency_seconds > 0 &&
          (table.ranks[cell.sender].host == table.ranks[cell.receiver].host) == within_host) {
        timed.push_back(&cell);
      }
    }
    if (timed.empty()) {
      continue;
    }
    // The typical link is taken from the best third, because one slow rank of three is on four of the six links.
    const size_t typical = (timed.size() - 1) / 3;
    std::ranges::sort(timed, {}, &Cell::latency_seconds);
    const double latency = timed[typical]->latency_seconds;
    std::ranges::sort(timed, std::greater(), &Cell::bytes_per_second);
    const double bandwidth = timed[typical]->bytes_per_second;
    for (Cell* cell : timed) {
      cell->slow =
          cell->latency_seconds > kSlowLatency * latency || cell->bytes_per_second < kSlowBandwidth * bandwidth;
      if (cell->slow) {
        slow.insert({cell->sender, cell->receiver});
      }
    }
  }
  return slow;
}

std::vector<report::LinkTable::Operation> tabulate_operations(const AllResults& results, const WrongData& wrong,
                                                              const FailedCalls& failed) {
  std::vector<report::LinkTable::Operation> rows;
  for (auto entry = results.cases.begin(); entry != results.cases.end();) {
    const TrialOperation operation = entry->first.operation;
    report::LinkTable::Operation row{.name = to_string(operation)};
    std::set<TrialCase> faulty;
    std::set<TrialCase> lacking;
    for (; entry != results.cases.end() && entry->first.operation == operation; ++entry) {
      const auto& [which, result] = *entry;
      row.right += result.right;
      if (wrong.of_backend.contains(which)) {
        faulty.insert(which);
      } else {
        row.over_bad_links += result.wrong;
      }
      if (failed.lacking.contains(which)) {
        lacking.insert(which);
      }
    }
    row.wrong = describe_cases(faulty, results);
    row.lacking = describe_cases(lacking, results);
    rows.push_back(std::move(row));
  }
  return rows;
}

// Empty if the usual headline for a failed run applies.
std::string headline_of(const report::LinkTable& table, const WrongData& wrong, const FailedCalls& failed) {
  if (!failed.findings.empty()) {
    return "";
  }
  if (!wrong.bad_links.empty()) {
    return fmt::format("wrong data on the link{} from rank {}", wrong.bad_links.size() == 1 ? "" : "s",
                       describe_links(wrong.bad_links));
  }
  const bool links_work = !table.links.empty() && std::ranges::all_of(table.links, [](const Cell& cell) {
    return cell.state == Cell::State::kOk;
  });
  if (wrong.of_backend.empty()) {
    return fmt::format("every operation that {} has is right{}", table.backend, links_work ? ", on every link" : "");
  }
  if (std::ranges::none_of(wrong.of_backend,
                           [](const TrialCase& which) { return which.layout == TrialLayout::kContiguous; })) {
    return fmt::format("{} is wrong for strided tensors only; contiguous tensors{} are fine", table.backend,
                       links_work ? " and all links" : "");
  }
  return fmt::format("the backend {} is wrong{}", table.backend, links_work ? "; the links are fine" : "");
}

}  // namespace

report::Report analyse_links(std::vector<RankResults> by_rank, std::vector<report::Finding> of_job) {
  const AllResults results(std::move(by_rank));
  const WrongData wrong = judge_wrong_data(results);
  const FailedCalls failed = judge_failed_calls(results, std::move(of_job));

  report::Report report{.findings = failed.findings, .notes = wrong.notes};
  report.findings.insert(report.findings.end(), wrong.findings.begin(), wrong.findings.end());
  int trials = 0;
  for (const auto& [which, result] : results.cases) {
    trials += which.operation == TrialOperation::kBarrier && trials == 0 ? 0 : result.right + result.wrong;
  }
  const bool is_complete = std::ranges::all_of(results.by_rank, &RankResults::complete);
  if (!report.findings.empty()) {
    report.verdict = report::Verdict::kFailed;
  } else if (!is_complete) {
    report.reason = "the ranks ended before the last trial";
  } else if (trials == 0) {
    report.reason = "the backend refused every operation on tensors";
    if (!failed.lacking.empty()) {
      report.reason += ": " + results.cases.at(*failed.lacking.begin()).refusals.begin()->second.begin()->second;
    }
  } else {
    report.verdict = report::Verdict::kOk;
  }
  if (results.cases.empty()) {
    return report;
  }

  report::LinkTable table{.backend = results.backend,
                          .links = tabulate_links(results, wrong, failed),
                          .operations = tabulate_operations(results, wrong, failed)};
  for (const RankResults& of_rank : results.by_rank) {
    table.ranks.push_back({of_rank.identity.host, of_rank.identity.device, of_rank.identity.cpus});
  }
  if (const std::set<Link> slow = mark_slow_links(table); !slow.empty()) {
    report.notes.push_back("much slower than other links of their kind: " + describe_links(slow));
  }
  if (std::ranges::any_of(table.ranks, [](const auto& rank) { return rank.device.ends_with(kSharedDevice); })) {
    report.notes.emplace_back(
        "ranks shared a device, so the data went through the host and no link between devices was tested");
  }
  if (leaves_strides_to_user(results.backend)) {
    report.notes.push_back(results.backend + " sends memory as it lies, so give send and recv contiguous tensors");
  }
  table.headline = report.verdict == report::Verdict::kInconclusive ? "" : headline_of(table, wrong, failed);
  report.subject = fmt::format("{} on {}, {} trials{}", results.backend, base::describe_count(results.world, "rank"),
                               trials, is_complete ? "" : " before it stopped");
  report.link_table = std::move(table);
  return report;
}

}  // namespace rankwise::failure
