#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "base/describe_count.hpp"
#include "report/describe.hpp"
#include "report/escape.hpp"
#include "report/report.hpp"

// The report as text for a terminal.
namespace rankwise::report {
namespace {

constexpr size_t kWidth = 110;
constexpr size_t kMinLabelWidth = 9;
constexpr size_t kMaxLabelWidth = 20;
constexpr size_t kMaxFurtherFindings = 4;

size_t columns_of(std::string_view text) {
  return static_cast<size_t>(
      std::ranges::count_if(text, [](char c) { return (static_cast<unsigned char>(c) & 0xC0U) != 0x80; }));
}

/// The space at which to break `line` so that it fits in `width` columns, or the line's size if there is no need. A
/// long word stays whole, so that paths can be copied.
size_t break_point(std::string_view line, size_t width) {
  size_t best = line.size();
  size_t columns = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == ' ' && i > 0 && line[i - 1] != ' ') {
      best = i;
    }
    columns += columns_of(line.substr(i, 1));
    if (columns > width && best < line.size()) {
      return best;
    }
  }
  return line.size();
}

/// Wraps `text`, which begins at column `start`. Its own line breaks and indentation are kept, for tracebacks.
std::string wrapped(const std::string& text, size_t start, size_t indent) {
  const std::string safe = printable(text);
  std::string_view rest(safe.data(), safe.find_last_not_of(" \n") + 1);
  std::string result;
  for (size_t column = start; !rest.empty(); column = indent) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    while (!line.empty()) {
      const size_t cut = break_point(line, kWidth - column);
      result.append(result.empty() ? 0 : indent, ' ').append(line.substr(0, cut));
      line.remove_prefix(std::min(line.find_first_not_of(' ', cut), line.size()));
      result += line.empty() ? "" : "\n";
      column = indent;
    }
    result += rest.empty() ? "" : "\n";
  }
  return result;
}

/// `line` cut between words so that it fits beside a label of the usual width.
std::string shortened(const std::string& line) {
  constexpr size_t kTextWidth = kWidth - kMinLabelWidth - 3;
  const size_t cut = break_point(line, kTextWidth - 4);
  return columns_of(line) <= kTextWidth || cut == line.size() ? line : line.substr(0, cut) + " ...";
}

std::string styled(std::string_view text, std::string_view style, bool colour) {
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", style, text) : std::string(text);
}

std::string_view style_of(Verdict verdict) {
  if (verdict == Verdict::kInconclusive || verdict == Verdict::kConsistent) {
    return "1;33";
  }
  return exit_status(verdict) == 0 ? "1;32" : "1;31";
}

std::vector<Detail> finding_lines(const Report& report) {
  if (report.findings.empty()) {
    return {};
  }
  const Finding& first = report.findings.front();
  std::vector<Detail> lines = finding_details(first);
  const bool in_headline = exit_status(report.verdict) == 1;
  if (const std::string place = describe_place(first); !in_headline && !place.empty()) {
    lines.insert(lines.begin(), {"at", place});
  }
  const size_t further = report.findings.size() - 1;
  for (size_t i = 1; i <= std::min(further, kMaxFurtherFindings); ++i) {
    const Finding& finding = report.findings[i];
    const std::string place = describe_place(finding);
    const std::string line = fmt::format("{}{}{}{}", finding.run == "reference" ? "in the reference run, " : "", place,
                                         place.empty() ? "" : ": ", one_line(describe_cause(finding)));
    lines.push_back({"and", shortened(line)});
  }
  if (further > kMaxFurtherFindings) {
    const size_t hidden = further - kMaxFurtherFindings;
    lines.push_back({"and", base::describe_count(hidden, "more finding") + "; --json FILE lists all"});
  }
  return lines;
}

// The operators with a fault or a warning, and one line for all the others. Empty if there are none.
std::string render_operators(const std::vector<OperatorRow>& rows) {
  constexpr size_t kMostRows = 10;
  const auto count = static_cast<size_t>(
      std::ranges::count_if(rows, [](const OperatorRow& row) { return row.wrong + row.unrepeatable > 0; }));
  if (count == 0) {
    return "";
  }
  size_t width = 20;
  std::for_each_n(rows.begin(), count, [&](const OperatorRow& row) { width = std::max(width, row.name.size()); });
  const auto line = [&](const std::string& name, const auto&... cells) {
    return fmt::format("  {:<{}} {:>9} {:>7} {:>6} {:>13} {:>14}\n", name, width, cells...);
  };
  std::string table = "\n" + line("operator", "calls", "judged", "wrong", "unrepeatable", "error / limit");
  OperatorRow rest;
  for (size_t i = 0; i < rows.size(); ++i) {
    const OperatorRow& row = rows[i];
    if (i < std::min(count, kMostRows)) {
      table += line(one_line(row.name), row.calls, row.judged, row.wrong, row.unrepeatable, describe_number(row.worst));
    } else {
      rest += row;
    }
  }
  const size_t others = rows.size() - std::min(count, kMostRows);
  return others == 0 ? table
                     : table + line(fmt::format("{} more", others), rest.calls, rest.judged, rest.wrong,
                                    rest.unrepeatable, describe_number(rest.worst));
}

// A line for each layout, and then the whole report of those that have something to say.
std::string render_layouts(const Report& report, bool colour) {
  const auto name_of = [](const Report& each) { return one_line(layout_name(each)); };
  // Longer arguments get a line of their own.
  constexpr size_t kWidestName = 32;
  const auto is_long = [&](const Report& each) { return columns_of(name_of(each)) > kWidestName; };
  size_t width = 0;
  for (const Report& each : report.layouts) {
    width = std::max(width, is_long(each) ? 0 : columns_of(name_of(each)));
  }
  std::string table = fmt::format("{:<{}}  {:<12}  {}\n", "layout", std::max<size_t>(width, 6), "verdict", "result");
  std::string details;
  Report passes;  // What the layouts that get no report of their own leave unchecked.
  for (const Report& each : report.layouts) {
    const std::string warnings =
        each.warnings.empty() ? "" : base::describe_count(each.warnings.size(), "warning") + "; ";
    table += is_long(each) ? name_of(each) + "\n" : "";
    table += fmt::format("{:<{}}  {}  {}\n", is_long(each) ? "" : name_of(each), std::max<size_t>(width, 6),
                         styled(fmt::format("{:<12}", verdict_label(each.verdict)), style_of(each.verdict), colour),
                         shortened(one_line(warnings + headline(each))));
    if (exit_status(each, /*strict=*/true) != 0) {
      details += fmt::format("\n{}:\n{}", name_of(each), render_text(each, colour));
    } else {
      std::ranges::copy(each.unchecked, std::back_inserter(passes.unchecked));
    }
  }
  remove_repeats(passes.unchecked);
  for (const auto& [label, text] : context_details(passes)) {
    table += fmt::format("{} {}\n", styled(label, "2", colour), wrapped(text, label.size() + 1, label.size() + 1));
  }
  return table + details;
}

}  // namespace

std::string render_text(const Report& report, bool colour) {
  if (!report.layouts.empty()) {
    return render_layouts(report, colour);
  }
  std::vector<Detail> lines = finding_lines(report);
  const std::vector<Detail> context = context_details(report);
  lines.insert(lines.end(), context.begin(), context.end());

  size_t label_width = kMinLabelWidth;
  for (Detail& line : lines) {
    line.label = one_line(line.label);
    label_width = std::max(label_width, std::min(columns_of(line.label), kMaxLabelWidth));
  }
  const size_t indent = label_width + 3;
  const auto labelled = [&](std::string_view label, const std::string& text) {
    const std::string padding(label_width - std::min(columns_of(label), label_width), ' ');
    return fmt::format("  {}{} {}\n", styled(label, "2", colour), padding, text);
  };

  const std::string verdict = verdict_label(report.verdict);
  const size_t start = verdict.size() + 2;
  std::string text = fmt::format("{}  {}\n", styled(verdict, style_of(report.verdict), colour),
                                 wrapped(headline(report), start, start));
  for (const Detail& line : lines) {
    text += labelled(line.label, wrapped(line.text, indent, indent));
  }
  const bool is_healthy_job = report.verdict == Verdict::kOk && !report.peak_memory.empty();
  if (!report.command.empty() && !is_healthy_job) {
    text += labelled("again", shell_command(report.command));
  }
  return text + (report.link_table ? render_link_table(*report.link_table) : render_operators(report.operators));
}

}  // namespace rankwise::report
