#include "report/link_table.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "report/describe.hpp"
#include "report/escape.hpp"
#include "report/report.hpp"

namespace rankwise::report {
namespace {

using Link = LinkTable::Link;

constexpr size_t kMaxRanksWithFigures = 8;
constexpr size_t kMaxRanksWithMarks = 64;
constexpr size_t kTableWidth = 110;

std::string microseconds(double seconds) { return fmt::format("{:.0f}", std::max(seconds * 1e6, 1.0)); }

std::string gigabytes(double bytes) { return describe_number(bytes / 1e9); }

std::string figures_of(const Link& link) {
  if (link.state == Link::State::kWrong || link.state == Link::State::kFailed) {
    return link.state == Link::State::kWrong ? "WRONG" : "FAILED";
  }
  if (link.state == Link::State::kUntested || link.latency_seconds == 0) {
    return link.state == Link::State::kOk ? "ok" : "?";
  }
  return fmt::format("{}{}/{}", link.slow ? "*" : "", microseconds(link.latency_seconds),
                     gigabytes(link.bytes_per_second));
}

std::string mark_of(const Link& link) {
  constexpr std::array kMarks{"?", ".", "X", "F"};
  return link.slow && link.state == Link::State::kOk ? "*" : kMarks.at(static_cast<size_t>(link.state));
}

std::string aligned(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += fmt::format("  {:{}}", row[i], widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string matrix(const LinkTable& table) {
  const size_t world = table.ranks.size();
  const bool has_figures = world <= kMaxRanksWithFigures;
  std::vector<std::vector<std::string>> rows{{"rank", "host", "device", "cpus"}};
  for (size_t rank = 0; rank < world; ++rank) {
    const LinkTable::Rank& place = table.ranks[rank];
    rows.push_back({std::to_string(rank), one_line(place.host), one_line(place.device), one_line(place.cpus)});
  }
  if (world == 1) {
    return aligned(rows);
  }
  auto link = table.links.begin();
  for (size_t row = 0; row <= world; ++row) {
    std::vector<std::string> cells;
    for (size_t receiver = 0; receiver < world; ++receiver) {
      if (row == 0) {
        cells.push_back(has_figures ? fmt::format("to {}", receiver) : std::to_string(receiver % 10));
      } else {
        cells.push_back(receiver == row - 1 ? "-" : has_figures ? figures_of(*link++) : mark_of(*link++));
      }
    }
    if (!has_figures) {
      cells = {fmt::to_string(fmt::join(cells, ""))};
    }
    rows[row].insert(rows[row].end(), cells.begin(), cells.end());
  }
  return aligned(rows) +
         (has_figures ? "  Rows send. Figures are a correct link's latency in us / bandwidth in GB/s; * is slow.\n"
                      : "  Rows send, columns receive: . correct, * slow, X wrong data, F failed, ? not tested.\n");
}

std::string hosts(const LinkTable& table) {
  std::map<std::string, std::vector<int>> ranks;
  for (size_t rank = 0; rank < table.ranks.size(); ++rank) {
    ranks[table.ranks[rank].host].push_back(static_cast<int>(rank));
  }
  std::vector<std::vector<std::string>> rows;
  rows.reserve(ranks.size());
  for (const auto& [host, members] : ranks) {
    rows.push_back({one_line(host), describe_ranks(members)});
  }
  return aligned(rows) + "  --json FILE has the matrix.\n";
}

std::string ranges(const LinkTable& table) {
  std::vector<double> latencies;
  std::vector<double> bandwidths;
  for (const Link& link : table.links) {
    if (link.latency_seconds > 0) {
      latencies.push_back(link.latency_seconds);
      bandwidths.push_back(link.bytes_per_second);
    }
  }
  if (latencies.empty()) {
    return "";
  }
  const auto range = [](std::vector<double> values, auto describe, const char* unit) {
    std::ranges::sort(values);
    return fmt::format("{} to {} {} (median {})", describe(values.front()), describe(values.back()), unit,
                       describe(values[values.size() / 2]));
  };
  return fmt::format("  Latency {}; bandwidth {}.\n", range(latencies, microseconds, "us"),
                     range(bandwidths, gigabytes, "GB/s"));
}

std::string operations(const LinkTable& table) {
  std::vector<std::vector<std::string>> rows{{"operation", "right", "wrong", "lacking"}};
  const auto add = [&](size_t column, const std::vector<std::string>& items, size_t first_row, size_t width) {
    size_t row = first_row;
    for (size_t i = 0; i < items.size(); ++i) {
      row += !rows[row][column].empty() && rows[row][column].size() + items[i].size() + 2 > width ? 1 : 0;
      if (row == rows.size()) {
        rows.emplace_back(rows.front().size());
      }
      rows[row][column] += (rows[row][column].empty() ? "" : " ") + items[i] + (i + 1 < items.size() ? "," : "");
    }
  };
  for (const LinkTable::Operation& operation : table.operations) {
    const size_t row = rows.size();
    std::vector<std::string> wrong = operation.wrong;
    if (operation.over_bad_links > 0) {
      wrong.push_back(fmt::format("{} over a bad link", operation.over_bad_links));
    }
    rows.push_back({operation.name, std::to_string(operation.right), "", ""});
    add(2, wrong, row, kTableWidth / 3 + 6);
    add(3, operation.lacking, row, kTableWidth / 3);
  }
  return aligned(rows);
}

}  // namespace

const char* to_string(Link::State state) {
  constexpr std::array kNames{"untested", "ok", "wrong", "failed"};
  return kNames.at(static_cast<size_t>(state));
}

std::string render_link_table(const LinkTable& table) {
  const size_t world = table.ranks.size();
  return fmt::format("\n{}{}\n{}", world <= kMaxRanksWithMarks ? matrix(table) : hosts(table),
                     world > kMaxRanksWithFigures ? ranges(table) : "", operations(table));
}

}  // namespace rankwise::report
