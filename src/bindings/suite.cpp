#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "testing/multirank/disabled_list.hpp"
#include "testing/multirank/harness_job.hpp"

namespace py = pybind11;

namespace {

using rankwise::testing::DisabledEntry;

// Paths and messages need not be UTF-8.
py::str text_of(const std::string& bytes) { return py::bytes(bytes).attr("decode")("utf-8", "backslashreplace"); }

class DisabledList {
 public:
  explicit DisabledList(const std::string& file) : entries_(rankwise::testing::read_disabled_list(file)) {}

  [[nodiscard]] std::optional<py::str> reason(const std::string& test) const {
    const testing::DisabledEntry* entry = rankwise::testing::find_disabled(entries_, test);
    return entry == nullptr ? std::nullopt : std::optional(text_of(entry->reason));
  }

  [[nodiscard]] py::list unmatched(const std::vector<std::string>& tests) const {
    py::list found;
    for (const testing::DisabledEntry& entry : entries_) {
      if (std::ranges::none_of(tests,
                               [&](const std::string& test) { return rankwise::testing::covers(entry, test); })) {
        found.append(py::make_tuple(entry.line, text_of(entry.id)));
      }
    }
    return found;
  }

 private:
  std::vector<testing::DisabledEntry> entries_;
};

py::tuple conclude(rankwise::testing::HarnessJob& job, const std::vector<rankwise::testing::HarnessRank>& ranks,
                   const std::set<int>& excused, bool hung, std::vector<std::string> command) {
  rankwise::report::Report report = job.conclude(ranks, excused, hung);
  report.command = std::move(command);
  py::list findings;
  for (const rankwise::report::Finding& finding : report.findings) {
    findings.append(py::make_tuple(report::to_string(finding.cause), finding.ranks, text_of(finding.summary)));
  }
  return py::make_tuple(text_of(rankwise::report::render_text(report, false)), findings);
}

}  // namespace

PYBIND11_MODULE(_suite, module) {
  py::class_<DisabledList>(module, "DisabledList")
      .def(py::init<std::string>())
      .def("reason", &DisabledList::reason)
      .def("unmatched", &DisabledList::unmatched);
  py::class_<rankwise::testing::HarnessRank>(module, "HarnessRank")
      .def(py::init<pid_t, std::optional<int>, std::optional<double>, std::string>());
  py::class_<rankwise::testing::HarnessJob>(module, "HarnessJob")
      .def(py::init<std::string>())
      .def("poll", &rankwise::testing::HarnessJob::poll)
      .def("conclude", &conclude);
}
