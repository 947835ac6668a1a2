#include "report/describe.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/describe_bytes.hpp"
#include "base/describe_count.hpp"
#include "report/escape.hpp"

namespace rankwise::report {
namespace {

void append(std::string& text, std::string_view separator, std::string_view part) {
  if (!part.empty()) {
    text += text.empty() ? "" : separator;
    text += part;
  }
}

std::string join_first(const std::vector<std::string>& names, size_t count, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), count); ++i) {
    append(text, separator, one_line(names[i]));
  }
  return text;
}

std::string with_sensitivity(std::string text, const Report& report) {
  if (report.sensitivity && std::isfinite(*report.sensitivity) && *report.sensitivity > 0) {
    text += fmt::format("; a relative error of {} would have been seen", describe_number(*report.sensitivity));
  }
  return text;
}

std::string at_place(std::string_view prefix, const Finding& finding) {
  const std::string place = describe_place(finding);
  if (place.empty()) {
    return std::string(prefix);
  }
  if (finding.step || finding.phase) {
    return fmt::format("{} at {}", prefix, place);
  }
  return fmt::format("{}{} {}", prefix, place.starts_with("on rank") ? "" : ":", place);
}

std::string describe_size(double error, const std::optional<double>& noise) {
  std::string text = std::isfinite(error) ? fmt::format("error {} of the tensor's norm", describe_number(error))
                                          : "the error is NaN or infinite, or the tensor should be all zeros";
  if (noise && std::isfinite(*noise) && *noise > 0) {
    text += fmt::format("; rounding alone explains up to {}", describe_number(*noise));
  }
  return text;
}

std::string describe_memory(const std::vector<std::int64_t>& peaks) {
  constexpr size_t kMaxListed = 8;
  if (peaks.size() <= kMaxListed) {
    std::string list;
    std::ranges::for_each(peaks, [&](std::int64_t peak) { append(list, ", ", base::describe_bytes(peak)); });
    return (peaks.size() == 1 ? "peak " : "peak by rank: ") + list;
  }
  std::vector<std::int64_t> sorted = peaks;
  std::ranges::sort(sorted);
  const auto with_rank = [&](std::int64_t peak) {
    return fmt::format("{} (rank {})", base::describe_bytes(peak), std::ranges::find(peaks, peak) - peaks.begin());
  };
  return fmt::format("peak from {} to {}, median {}", with_rank(sorted.front()), with_rank(sorted.back()),
                     base::describe_bytes(sorted[sorted.size() / 2]));
}

constexpr size_t kReasonsShown = 5;

// One line for each of the first `max_reasons` reasons, with the first few names to which it applies.
std::vector<Detail> describe_unchecked(const std::vector<Unchecked>& unchecked, size_t max_reasons) {
  constexpr size_t kNamesShown = 3;
  std::vector<std::string> reasons;
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [name, why] : unchecked) {
    if (!names.contains(why)) {
      reasons.push_back(why);
    }
    names[why].push_back(name);
  }
  std::vector<Detail> lines;
  for (size_t i = 0; i < std::min(reasons.size(), max_reasons); ++i) {
    const std::vector<std::string>& all = names[reasons[i]];
    std::string text = join_first(all, kNamesShown, ", ");
    append(text, " ", all.size() > kNamesShown ? fmt::format("and {} more", all.size() - kNamesShown) : "");
    lines.push_back({"unchecked", text + ": " + reasons[i]});
  }
  if (reasons.size() > max_reasons) {
    lines.back().text += "; --json FILE lists the rest";
  }
  return lines;
}

std::string describe_healthy_job(const Report& report) {
  const size_t ranks = report.peak_memory.size();
  std::string text = base::describe_count(ranks, "rank") + " finished";
  if (report.compared > 0) {
    text += fmt::format("; {} checked", base::describe_count(report.compared, "call"));
  }
  return report.not_compared > 0 ? fmt::format("{}; {} not checked", text, report.not_compared) : text;
}

}  // namespace

std::string describe_number(double value) {
  const double magnitude = std::abs(value);
  if (magnitude == 0) {
    return "0";
  }
  if (!std::isfinite(value) || (magnitude >= 0.01 && magnitude < 10)) {
    return fmt::format("{:.2g}", value);
  }
  if (magnitude >= 10 && magnitude < 1000) {
    return fmt::format("{:.0f}", value);
  }
  const std::string text = fmt::format("{:.1e}", value);
  const size_t mark = text.find('e');
  return fmt::format("{}e{}", text.substr(0, mark), std::stoi(text.substr(mark + 1)));
}

std::string verdict_label(Verdict verdict) {
  std::string text = to_string(verdict);
  std::ranges::transform(text, text.begin(), [](char c) { return static_cast<char>(c - 'a' + 'A'); });
  return text;
}

std::string layout_name(const Report& report) {
  const std::string arguments = report.arguments.value_or("");
  return arguments.empty() ? "(no arguments)" : arguments;
}

std::string headline(const Report& report) {
  if (!report.headline.empty()) {
    return report.headline;
  }
  if (report.link_table && !report.link_table->headline.empty()) {
    return report.link_table->headline;
  }
  const Finding* first = report.findings.empty() ? nullptr : &report.findings.front();
  switch (report.verdict) {
    case Verdict::kIdentical:
      return "every compared tensor has the same bits";
    case Verdict::kRounding:
      return with_sensitivity("the runs differ by rounding only", report);
    case Verdict::kClose:
      return with_sensitivity("within tolerance, with no noise measured", report);
    case Verdict::kMismatch:
      return first != nullptr ? at_place("first wrong", *first) : "the runs differ";
    case Verdict::kOk:
      return report.peak_memory.empty() ? "nothing went wrong" : describe_healthy_job(report);
    case Verdict::kFailed:
      if (first == nullptr) {
        return "the run failed";
      }
      if (!first->test.empty()) {
        return describe_place(*first);
      }
      return at_place(first->run == "reference" ? "the reference run failed" : "the run failed", *first);
    case Verdict::kConsistent:
      return "no reference could be made, and the ranks agree with each other";
    case Verdict::kInconclusive:
      break;
  }
  return report.reason.empty() ? "the evidence cannot decide" : report.reason;
}

std::string describe_place(const Finding& finding) {
  std::string tensor = finding.name.empty() && finding.shape ? "the tensor" : one_line(finding.name);
  append(tensor, " ", finding.shape ? describe_shape(*finding.shape) : "");
  append(tensor, " of ", one_line(finding.model));

  std::string text = finding.step ? fmt::format("step {}", *finding.step) : "";
  append(text, ", ", finding.phase ? to_string(*finding.phase) : "");
  append(text, ": ", tensor);
  append(text, ", ", one_line(finding.test));
  append(text, ", ", finding.ranks.empty() ? "" : "on " + describe_ranks(finding.ranks));
  return text;
}

std::string describe_cause(const Finding& finding) {
  std::string text(to_string(finding.cause));
  append(text, ": ", finding.summary);
  return text;
}

std::vector<Detail> finding_details(const Finding& finding) {
  std::vector<Detail> lines{{"cause", describe_cause(finding)}};
  if (!finding.operator_name.empty() && finding.summary.find(finding.operator_name) == std::string::npos) {
    lines.push_back({"operator", one_line(finding.operator_name)});
  }
  if (!finding.source.empty()) {
    lines.push_back({"line", one_line(finding.source)});
  }
  lines.insert(lines.end(), finding.details.begin(), finding.details.end());
  if (finding.error && std::ranges::find(lines, "size", &Detail::label) == lines.end()) {
    lines.push_back({"size", describe_size(*finding.error, finding.noise)});
  }
  if (!finding.alike.empty()) {
    constexpr size_t kMaxNamed = 3;
    std::string names = join_first(finding.alike, kMaxNamed, "\n");
    if (finding.alike.size() > kMaxNamed) {
      names += fmt::format("\nand {} more tests", finding.alike.size() - kMaxNamed);
    }
    lines.push_back({"same in", names});
  }
  if (!finding.log_file.empty()) {
    lines.push_back({"seen at", fmt::format("{}:{}", one_line(finding.log_file), finding.log_line)});
  }
  return lines;
}

std::vector<Detail> context_details(const Report& report) {
  std::vector<Detail> lines;
  if (report.verdict == Verdict::kConsistent) {
    lines.push_back({"why", report.reason});
  }
  for (const Finding& warning : report.warnings) {
    std::string text = describe_place(warning);
    append(text, ": ", describe_cause(warning));
    lines.push_back({"warning", text});
    if (!warning.operator_name.empty() && !warning.source.empty()) {
      lines.push_back({"line", one_line(warning.source)});
    }
    lines.insert(lines.end(), warning.details.begin(), warning.details.end());
  }
  std::string counts;
  if (report.consequences > 0) {
    counts = fmt::format("{} later {} as a consequence", report.consequences,
                         report.consequences == 1 ? "tensor differs" : "tensors differ");
  }
  if (report.compared > 0 || report.not_compared > 0) {
    append(counts, "; ", fmt::format("{} compared, {} not compared", report.compared, report.not_compared));
  }
  if (!report.operators.empty()) {
    lines.push_back({"calls", fmt::format("{} judged, {} not judged", report.compared, report.not_compared)});
  } else if (!report.peak_memory.empty()) {
    lines.push_back({"memory", describe_memory(report.peak_memory)});
  } else if (!counts.empty()) {
    lines.push_back({report.findings.empty() ? "tensors" : "also", counts});
  }
  // Beside a finding, the unchecked items matter less and get a single line.
  std::ranges::copy(describe_unchecked(report.unchecked, report.findings.empty() ? kReasonsShown : 1),
                    std::back_inserter(lines));
  if (!report.subject.empty()) {
    lines.push_back({"subject", report.subject});
  }
  for (const std::string& difference : report.neutralised) {
    lines.push_back({"removed", difference});
  }
  for (const std::string& note : report.notes) {
    lines.push_back({"note", note});
  }
  if (!report.out.empty()) {
    lines.push_back({"logs", one_line(report.out)});
  } else if (report.logs_removed && exit_status(report.verdict) != 0) {
    lines.push_back({"logs", fmt::format("not kept; add --out DIR to keep the logs and {}",
                                         report.peak_memory.empty() ? "traces" : "evidence")});
  }
  return lines;
}

}  // namespace rankwise::report
