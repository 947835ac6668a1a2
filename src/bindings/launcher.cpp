// A module of its own, so that the fork server need not load LibTorch before a script has set its environment.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/prctl.h>

#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/host.hpp"
#include "failure/run/run.hpp"
#include "process/fork_server.hpp"
#include "process/interrupt.hpp"

namespace py = pybind11;

namespace {

using rankwise::report::Finding;
using rankwise::report::Report;
using Details = std::vector<std::pair<std::string, std::string>>;

// No Python runs between the two calls, so to the interpreter the whole loop is one fork.
std::optional<std::vector<py::bytes>> serve_jobs(int socket_fd) {
  PyOS_BeforeFork();
  const auto command = rankwise::process::serve_jobs(socket_fd);
  if (!command) {
    PyOS_AfterFork_Parent();
    return std::nullopt;
  }
  PyOS_AfterFork_Child();
  return std::vector<py::bytes>(command->begin(), command->end());
}

// os.environ is a copy made at start-up, and the launcher has changed the real one since.
std::vector<py::bytes> environment() {
  std::vector<py::bytes> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    entries.emplace_back(*entry);
  }
  return entries;
}

report::Report run_forks(const py::function& body, int ranks, bool watch, double timeout, double grace, int output,
                         int errors) {
  const rankwise::failure::RunOptions options{.ranks = ranks,
                                              .watch = watch,
                                              .hang_seconds = timeout,
                                              .output = output,
                                              .errors = errors,
                                              .body =
                                                  [&](int rank) {
                                                    PyOS_AfterFork_Child();
                                                    return body(rank).cast<int>();
                                                  },
                                              .limit_seconds = timeout,
                                              .grace_seconds = grace};
  PyOS_BeforeFork();
  try {
    report::Report report = rankwise::failure::run_job(options);
    PyOS_AfterFork_Parent();
    return report;
  } catch (...) {
    PyOS_AfterFork_Parent();
    throw;
  }
}

// What ranks print need not be UTF-8.
py::str decoded(const std::string& text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

py::list details_of(const report::Finding& finding) {
  py::list details;
  for (const auto& [label, text] : finding.details) {
    details.append(py::make_tuple(label, decoded(text)));
  }
  return details;
}

void set_details(report::Finding& finding, const Details& details) {
  finding.details.clear();
  for (const auto& [label, text] : details) {
    finding.details.push_back({label, text});
  }
}

py::str failure_text(report::Report report) {
  report.verdict = rankwise::report::Verdict::kFailed;
  report.peak_memory.clear();
  report.compared = report.not_compared = 0;
  return decoded(rankwise::report::render_text(report, false));
}

}  // namespace

PYBIND11_MODULE(_launcher, module) {
  module.def("serve_jobs", &serve_jobs);
  module.def("environment", &environment);
  module.def("run_forks", &run_forks);
  module.def("remove_openmp_registration", &rankwise::base::remove_openmp_registration);
  module.def("signal_at_parents_death", [](int number) { prctl(PR_SET_PDEATHSIG, number); });
  py::register_local_exception<rankwise::base::Error>(module, "Error");
  py::register_local_exception<rankwise::process::Interrupted>(module, "Interrupted");
  py::class_<report::Finding>(module, "Finding", py::module_local())
      .def(py::init([](report::Cause cause, const std::vector<int>& ranks, const std::string& summary) {
        return report::Finding{.cause = cause, .ranks = ranks, .summary = summary};
      }))
      .def_readonly("cause", &report::Finding::cause)
      .def_readonly("ranks", &report::Finding::ranks)
      .def_property_readonly(
          "label", [](const report::Finding& finding) { return rankwise::report::describe_ranks(finding.ranks); })
      .def_property_readonly("summary", [](const report::Finding& finding) { return decoded(finding.summary); })
      .def_property("details", &details_of, &set_details);
  py::class_<report::Report>(module, "Report", py::module_local())
      .def_property_readonly(
          "is_ok", [](const report::Report& report) { return report.verdict == rankwise::report::Verdict::kOk; })
      .def_property(
          "findings", [](const report::Report& report) { return report.findings; },
          [](report::Report& report, const std::vector<report::Finding>& findings) { report.findings = findings; })
      .def_readwrite("command", &report::Report::command)
      .def("text", &failure_text);
}
