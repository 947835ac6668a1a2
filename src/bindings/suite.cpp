#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "suite/disabled_list.hpp"
#include "suite/harness_job.hpp"

namespace py = pybind11;

namespace {

using rankwise::DisabledEntry;

// Paths and messages need not be UTF-8.
py::str text_of(const std::string& bytes) { return py::bytes(bytes).attr("decode")("utf-8", "backslashreplace"); }

class DisabledList {
 public:
  explicit DisabledList(const std::string& file) : entries_(rankwise::read_disabled_list(file)) {}

  [[nodiscard]] std::optional<py::str> reason(const std::string& test) const {
    const DisabledEntry* entry = rankwise::find_disabled(entries_, test);
    return entry == nullptr ? std::nullopt : std::optional(text_of(entry->reason));
  }

  [[nodiscard]] py::list unmatched(const std::vector<std::string>& tests) const {
    py::list found;
    for (const DisabledEntry& entry : entries_) {
      if (std::ranges::none_of(tests, [&](const std::string& test) { return rankwise::covers(entry, test); })) {
        found.append(py::make_tuple(entry.line, text_of(entry.id)));
      }
    }
    return found;
  }

 private:
  std::vector<DisabledEntry> entries_;
};

py::tuple conclude(rankwise::HarnessJob& job, const std::vector<rankwise::HarnessRank>& ranks,
                   const std::set<int>& excused, bool hung, std::vector<std::string> command) {
  rankwise::Report report = job.conclude(ranks, excused, hung);
  report.command = std::move(command);
  py::list findings;
  for (const rankwise::Finding& finding : report.findings) {
    findings.append(py::make_tuple(finding.cause, finding.ranks, text_of(finding.summary)));
  }
  return py::make_tuple(text_of(rankwise::render_text(report, false)), findings);
}

}  // namespace

PYBIND11_MODULE(_suite, module) {
  py::class_<DisabledList>(module, "DisabledList")
      .def(py::init<std::string>())
      .def("reason", &DisabledList::reason)
      .def("unmatched", &DisabledList::unmatched);
  py::class_<rankwise::HarnessRank>(module, "HarnessRank")
      .def(py::init<pid_t, std::optional<int>, std::optional<double>, std::string>());
  py::class_<rankwise::HarnessJob>(module, "HarnessJob")
      .def(py::init<std::string>())
      .def("poll", &rankwise::HarnessJob::poll)
      .def("conclude", &conclude);
}
