#include "failure/links/analysis.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "failure/links/breakdown.hpp"
#include "failure/links/wrong_data.hpp"

namespace rankwise::failure::trials {
namespace {

using Cell = report::LinkTable::Link;

// A link is slow at this many times the latency, or this fraction of the bandwidth, of the typical one.
constexpr double kSlowLatency = 10;
constexpr double kSlowBandwidth = 0.2;

std::vector<Cell> tabulate_links(const Results& results, const WrongData& wrong, const Breakdown& breakdown) {
  std::map<Link, Cell> cells;
  for (int sender = 0; sender < results.world; ++sender) {
    for (int receiver = 0; receiver < results.world; ++receiver) {
      if (sender != receiver) {
        cells[{sender, receiver}] = {sender, receiver};
      }
    }
  }
  // Unless it is singled out, one operation that is right on a link shows that the link works.
  for (const auto& [which, result] : results.cases) {
    const std::set<Link> spoilt = result.wrong_links();
    for (const Link& link : is_plain(which) ? result.tried : std::set<Link>{}) {
      Cell::State& state = cells[link].state;
      state = state == Cell::State::kOk || !spoilt.contains(link) ? Cell::State::kOk : Cell::State::kWrong;
    }
  }
  for (const Link& link : breakdown.failed_links) {
    cells[link].state = Cell::State::kFailed;
  }
  for (const Link& link : wrong.bad_links) {
    cells[link].state = Cell::State::kWrong;
  }
  for (size_t index = 0; index < results.plan.size(); ++index) {
    for (const Link& link : results.plan[index].links) {
      const auto& outcomes = results.journals[link[0]].outcomes;
      if (const auto found = outcomes.find(index); found != outcomes.end() && found->second.latency_seconds > 0) {
        cells[link].latency_seconds = found->second.latency_seconds;
        cells[link].bytes_per_second = found->second.bytes_per_second;
      }
    }
  }
  std::vector<Cell> links;
  links.reserve(cells.size());
  for (const auto& [link, cell] : cells) {
    links.push_back(cell);
  }
  return links;
}

// Links within a host and links between hosts are each held against their own kind.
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
    // The best third, because one slow rank of three has four of the six links.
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

std::vector<report::LinkTable::Operation> tabulate_operations(const Results& results, const WrongData& wrong,
                                                              const Breakdown& breakdown) {
  std::vector<report::LinkTable::Operation> rows;
  for (auto entry = results.cases.begin(); entry != results.cases.end();) {
    const Operation operation = entry->first.operation;
    report::LinkTable::Operation row{.name = to_string(operation)};
    std::set<Case> faulty;
    std::set<Case> lacking;
    for (; entry != results.cases.end() && entry->first.operation == operation; ++entry) {
      const auto& [which, result] = *entry;
      row.right += result.right;
      if (wrong.of_backend.contains(which)) {
        faulty.insert(which);
      } else {
        row.folded += result.wrong;
      }
      if (breakdown.lacking.contains(which)) {
        lacking.insert(which);
      }
    }
    row.wrong = describe_cases(faulty, results);
    row.lacking = describe_cases(lacking, results);
    rows.push_back(std::move(row));
  }
  return rows;
}

// Empty where the usual words for a failed run say it.
std::string headline_of(const report::LinkTable& table, const WrongData& wrong, const Breakdown& breakdown) {
  if (!breakdown.findings.empty()) {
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
  if (std::ranges::none_of(wrong.of_backend, [](const Case& which) { return which.layout == Layout::kContiguous; })) {
    return fmt::format("{} is wrong for strided tensors only; contiguous tensors{} are fine", table.backend,
                       links_work ? " and all links" : "");
  }
  return fmt::format("the backend {} is wrong{}", table.backend, links_work ? "; the links are fine" : "");
}

}  // namespace

report::Report analyse(std::vector<Journal> journals, std::vector<report::Finding> of_job) {
  const Results results(std::move(journals));
  const WrongData wrong = judge_wrong_data(results);
  const Breakdown breakdown = judge_breakdown(results, std::move(of_job));

  report::Report report{.findings = breakdown.findings};
  report.findings.insert(report.findings.end(), wrong.findings.begin(), wrong.findings.end());
  int trials = 0;
  for (const auto& [which, result] : results.cases) {
    trials += which.operation == Operation::kBarrier && trials == 0 ? 0 : result.right + result.wrong;
  }
  const bool is_complete = std::ranges::all_of(results.journals, &Journal::complete);
  if (!report.findings.empty()) {
    report.verdict = report::Verdict::kFailed;
  } else if (!is_complete) {
    report.reason = "the ranks ended before the last trial";
  } else if (trials == 0) {
    report.reason = "the backend refused every operation on tensors";
    if (!breakdown.lacking.empty()) {
      report.reason += ": " + results.cases.at(*breakdown.lacking.begin()).refusals.begin()->second.begin()->second;
    }
  } else {
    report.verdict = report::Verdict::kOk;
  }
  if (results.cases.empty()) {
    return report;
  }

  report::LinkTable table{.backend = results.backend,
                          .links = tabulate_links(results, wrong, breakdown),
                          .operations = tabulate_operations(results, wrong, breakdown)};
  for (const Journal& journal : results.journals) {
    table.ranks.push_back({journal.identity.host, journal.identity.device, journal.identity.cpus});
  }
  if (const std::set<Link> slow = mark_slow_links(table); !slow.empty()) {
    report.notes.push_back("much slower than other links of their kind: " + describe_links(slow));
  }
  table.headline = report.verdict == report::Verdict::kInconclusive ? "" : headline_of(table, wrong, breakdown);
  report.subject = fmt::format("{} on {} rank{}, {} trials{}", results.backend, results.world,
                               results.world == 1 ? "" : "s", trials, is_complete ? "" : " before it stopped");
  report.link_table = std::move(table);
  return report;
}

}  // namespace rankwise::failure::trials
