// A module of its own, so that the fork server need not load LibTorch before a script has set its environment.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "launch/fork_server.hpp"

namespace py = pybind11;

namespace {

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

}  // namespace

PYBIND11_MODULE(_launcher, module) {
  module.def("serve_jobs", &serve_jobs);
  module.def("environment", &environment);
}
