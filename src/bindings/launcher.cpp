// The fork server and the job runner for Python. A separate module, so that the server need not load LibTorch before a
// script has set its environment.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "base/host.hpp"
#include "failure/evidence/crash_watch.hpp"
#include "failure/run/run.hpp"
#include "process/fork_server.hpp"

namespace py = pybind11;

namespace {

using rankwise::process::JobReceiver;
using rankwise::report::Finding;
using rankwise::report::Report;
using Details = std::vector<std::pair<std::string, std::string>>;

std::optional<std::vector<py::bytes>> receive(JobReceiver& receiver) {
  const rankwise::process::Job* job = receiver.receive();
  return job == nullptr ? std::nullopt
                        : std::optional(std::vector<py::bytes>(job->command.begin(), job->command.end()));
}

// No Python runs in the supervisor, so the interpreter treats the supervisor's fork and the rank's as a single fork.
std::optional<int> fork_ranks(JobReceiver& receiver) {
  PyOS_BeforeFork();
  const std::optional<int> rank = receiver.fork_ranks();
  if (rank) {
    PyOS_AfterFork_Child();
    rankwise::failure::load_crash_handler();
  } else {
    PyOS_AfterFork_Parent();
  }
  return rank;
}

std::vector<py::bytes> environment() {
  std::vector<py::bytes> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    entries.emplace_back(*entry);
  }
  return entries;
}

// A fork server that is a fork of this interpreter.
class PythonServer {
 public:
  PythonServer(const std::string& name, const py::function& serve) {
    PyOS_BeforeFork();
    const std::shared_ptr<void> after_fork(nullptr, [](void*) { PyOS_AfterFork_Parent(); });
    server_.emplace(name, [&](int socket) {
      PyOS_AfterFork_Child();
      serve(socket);
    });
  }

  // Python's signal handlers run during the job, and an exception from a handler kills the job.
  Report run(const std::string& request, int ranks, bool watch, double timeout, double grace, int output, int errors) {
    const py::gil_scoped_release released;
    return rankwise::failure::run_job({.program = {request},
                                       .ranks = ranks,
                                       .watch = watch,
                                       .hang_seconds = timeout,
                                       .output = output,
                                       .errors = errors,
                                       .server = &server_.value(),
                                       .poll = run_signal_handlers,
                                       .limit_seconds = timeout,
                                       .grace_seconds = grace});
  }

  void close() { server_.reset(); }

 private:
  static void run_signal_handlers() {
    const py::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }

  std::optional<rankwise::process::ForkServer> server_;
};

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
  report.verdict = rankwise::report::Verdict::kFailed;
  report.peak_memory.clear();
  report.compared = report.not_compared = 0;
  return decoded(rankwise::report::render_text(report, false));
}

}  // namespace

PYBIND11_MODULE(_launcher, module) {
  module.def("environment", &environment);
  module.def("remove_openmp_registration", &rankwise::base::remove_openmp_registration);
  py::register_local_exception<rankwise::base::Error>(module, "Error");

  py::class_<JobReceiver>(module, "JobReceiver")
      .def(py::init<int>())
      .def("receive", &receive)
      .def("refuse", &JobReceiver::refuse)
      .def("fork_ranks", &fork_ranks);
  py::class_<PythonServer>(module, "ForkServer")
      .def(py::init<std::string, py::function>())
      .def("run", &PythonServer::run)
      .def("close", &PythonServer::close);

  py::class_<Finding>(module, "Finding", py::module_local())
      .def(py::init([](bool has_exited, const std::vector<int>& ranks, const std::string& summary) {
        using rankwise::report::Cause;
        return Finding{.cause = has_exited ? Cause::kExit : Cause::kUnknown, .ranks = ranks, .summary = summary};
      }))
      .def_property_readonly("cause", [](const Finding& finding) { return to_string(finding.cause); })
      .def_readonly("ranks", &Finding::ranks)
      .def_property_readonly("label",
                             [](const Finding& finding) { return rankwise::report::describe_ranks(finding.ranks); })
      .def_property_readonly("summary", [](const Finding& finding) { return decoded(finding.summary); })
      .def_property("details", &details_of, &set_details);
  py::class_<Report>(module, "Report", py::module_local())
      .def_property_readonly("is_ok",
                             [](const Report& report) { return report.verdict == rankwise::report::Verdict::kOk; })
      .def_property(
          "findings", [](const Report& report) { return report.findings; },
          [](Report& report, const std::vector<Finding>& findings) { report.findings = findings; })
      .def_readwrite("command", &Report::command)
      .def("text", &failure_text);
}
