// The report as JUnit XML, for a CI service to show.

#include <fmt/format.h>

#include <algorithm>

#include "report/describe.hpp"
#include "report/escape.hpp"
#include "report/report.hpp"

namespace rankwise::report {
namespace {

// XML has no way to write these two characters.
std::string escape_xml(std::string text) {
  for (const std::string_view banned : {"\xEF\xBF\xBE", "\xEF\xBF\xBF"}) {
    for (size_t at = text.find(banned); at != std::string::npos; at = text.find(banned, at)) {
      text.replace(at, banned.size(), "\uFFFD");
    }
  }
  return escape_html(text);
}

std::string test_case(const Report& report, bool strict) {
  const int status = exit_status(report, strict);
  const std::string name = report.arguments.value_or(shell_command(report.command));
  const std::string text = escape_xml(render_text(report, false));
  const std::string body =
      status == 0 ? fmt::format("<system-out>{}</system-out>", text)
                  : fmt::format(R"(<{0} type="{1}" message="{2}">{3}</{0}>)", status == 1 ? "failure" : "error",
                                to_string(report.verdict), escape_xml(one_line(headline(report))), text);
  return fmt::format("  <testcase classname=\"rankwise.check\" name=\"{}\">{}</testcase>\n",
                     escape_xml(name.empty() ? "no arguments" : name), body);
}

}  // namespace

std::string render_junit(const Report& report, bool strict) {
  const std::vector<Report> cases = report.layouts.empty() ? std::vector{report} : report.layouts;
  const auto with_status = [&](int status) {
    return std::ranges::count(cases, status, [&](const Report& each) { return exit_status(each, strict); });
  };
  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"rankwise\" tests=\"{}\" failures=\"{}\" "
      "errors=\"{}\">\n",
      cases.size(), with_status(1), with_status(exit_status(Verdict::kInconclusive)));
  std::ranges::for_each(cases, [&](const Report& each) { text += test_case(each, strict); });
  return text + "</testsuite>\n";
}

}  // namespace rankwise::report
