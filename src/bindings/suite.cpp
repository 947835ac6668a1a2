#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "testing/multirank/disabled_list.hpp"
#include "testing/multirank/explanation.hpp"
#include "testing/multirank/multiprocess_job.hpp"

namespace py = pybind11;

// The C++ side of the pytest plugin's disabled list, and of its diagnoses of failed tests.
namespace rankwise::testing {
namespace {

// Paths and messages need not be UTF-8.
py::str text_of(const std::string& bytes) { return py::bytes(bytes).attr("decode")("utf-8", "backslashreplace"); }

class DisabledList {
 public:
  explicit DisabledList(const std::string& file) : entries_(read_disabled_list(file)) {}

  [[nodiscard]] std::optional<py::str> reason(const std::string& test) const {
    const DisabledEntry* entry = find_disabled(entries_, test);
    return entry == nullptr ? std::nullopt : std::optional(text_of(entry->reason));
  }

  [[nodiscard]] py::list unmatched(const std::vector<std::string>& tests) const {
    py::list found;
    for (const DisabledEntry& entry : entries_) {
      if (std::ranges::none_of(tests, [&](const std::string& test) { return covers(entry, test); })) {
        found.append(py::make_tuple(entry.line, text_of(entry.id)));
      }
    }
    return found;
  }

 private:
  std::vector<DisabledEntry> entries_;
};

py::tuple diagnose(MultiProcessJob& job, const std::vector<MultiProcessRank>& ranks, const std::set<int>& ignored_codes,
                   bool hung, std::vector<std::string> command) {
  report::Report report = job.diagnose(ranks, ignored_codes, hung);
  report.command = std::move(command);
  py::list findings;
  for (const report::Finding& finding : report.findings) {
    findings.append(py::make_tuple(report::to_string(finding.cause), finding.ranks, text_of(finding.summary)));
  }
  return py::make_tuple(text_of(report::render_text(report, false)), findings);
}

py::tuple explain(const std::string& notes, const std::string& rerun, std::vector<std::string> command) {
  Explanation explanation = explain_test(notes, rerun);
  explanation.report.command = std::move(command);
  return py::make_tuple(explanation.kind, text_of(report::printable(explanation.report.headline)),
                        text_of(report::render_text(explanation.report, false)));
}

}  // namespace
}  // namespace rankwise::testing

PYBIND11_MODULE(_suite, module) {
  using namespace rankwise::testing;
  py::class_<DisabledList>(module, "DisabledList")
      .def(py::init<std::string>())
      .def("reason", &DisabledList::reason)
      .def("unmatched", &DisabledList::unmatched);
  py::class_<MultiProcessRank>(module, "MultiProcessRank")
      .def(py::init<pid_t, std::optional<int>, std::optional<double>, std::string>());
  py::class_<MultiProcessJob>(module, "MultiProcessJob")
      .def(py::init<std::string>())
      .def("poll", &MultiProcessJob::poll)
      .def("has_fault", &MultiProcessJob::has_fault)
      .def("diagnose", &diagnose);
  module.def("explain", &explain);
}
