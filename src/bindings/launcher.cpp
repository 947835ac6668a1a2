// A module of its own, so that the fork server need not load LibTorch before a script has set its environment.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/prctl.h>

#include <optional>
#include <string>
#include <vector>

#include "launch/fork_server.hpp"
#include "launch/interrupt.hpp"
#include "run/run.hpp"
#include "tensor/error.hpp"
#include "tensor/host.hpp"

namespace py = pybind11;

namespace {

using rankwise::Finding;
using rankwise::Report;
using Details = std::vector<std::pair<std::string, std::string>>;

// No Python runs between the two calls, so to the interpreter the whole loop is one fork.
std::optional<std::vector<py::bytes>> serve_jobs(int socket_fd) {
  PyOS_BeforeFork();
  const auto command = rankwise::serve_jobs(socket_fd);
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

Report run_forks(const py::function& body, int ranks, bool watch, double timeout, double grace, int output,
                 int errors) {
  const rankwise::RunOptions options{.ranks = ranks,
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
    Report report = rankwise::run_job(options);
    PyOS_AfterFork_Parent();
    return report;
  } catch (...) {
    PyOS_AfterFork_Parent();
    throw;
  }
}

// What ranks print need not be UTF-8.
py::str decoded(const std::string& text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

py::list details_of(const Finding& finding) {
  py::list details;
  for (const auto& [label, text] : finding.details) {
    details.append(py::make_tuple(label, decoded(text)));
  }
  return details;
}

void set_details(Finding& finding, const Details& details) {
  finding.details.clear();
  for (const auto& [label, text] : details) {
    finding.details.push_back({label, text});
  }
}

py::str failure_text(Report report) {
  report.verdict = rankwise::Verdict::kFailed;
  report.peak_memory.clear();
  report.compared = report.not_compared = 0;
  return decoded(rankwise::render_text(report, false));
}

}  // namespace

PYBIND11_MODULE(_launcher, module) {
  module.def("serve_jobs", &serve_jobs);
  module.def("environment", &environment);
  module.def("run_forks", &run_forks);
  module.def("remove_openmp_registration", &rankwise::remove_openmp_registration);
  module.def("signal_at_parents_death", [](int number) { prctl(PR_SET_PDEATHSIG, number); });
  py::register_local_exception<rankwise::Error>(module, "Error");
  py::register_local_exception<rankwise::Interrupted>(module, "Interrupted");
  py::class_<Finding>(module, "Finding", py::module_local())
      .def(py::init([](const std::string& cause, const std::vector<int>& ranks, const std::string& summary) {
        return Finding{.cause = cause, .ranks = ranks, .summary = summary};
      }))
      .def_readonly("cause", &Finding::cause)
      .def_readonly("ranks", &Finding::ranks)
      .def_property_readonly("label", [](const Finding& finding) { return rankwise::describe_ranks(finding.ranks); })
      .def_property_readonly("summary", [](const Finding& finding) { return decoded(finding.summary); })
      .def_property("details", &details_of, &set_details);
  py::class_<Report>(module, "Report", py::module_local())
      .def_property_readonly("is_ok", [](const Report& report) { return report.verdict == rankwise::Verdict::kOk; })
      .def_property(
          "findings", [](const Report& report) { return report.findings; },
          [](Report& report, const std::vector<Finding>& findings) { report.findings = findings; })
      .def_readwrite("command", &Report::command)
      .def("text", &failure_text);
}
