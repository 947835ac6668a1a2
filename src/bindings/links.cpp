#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "failure/links/probe/probe.hpp"

namespace py = pybind11;

namespace {

bool run_trials(c10d::Store& store, const py::function& new_group, int rank, int world, const std::string& backend,
                const std::string& device, const std::string& folder, bool collect, double timeout_seconds) {
  py::list groups;
  const py::gil_scoped_release release;
  return rankwise::failure::run_trials({rank, world, backend, c10::Device(device), folder, collect, timeout_seconds},
                                       store, [&]() -> c10d::ProcessGroup& {
                                         const py::gil_scoped_acquire acquire;
                                         const py::object group = new_group();
                                         groups.append(group);
                                         return group.cast<c10d::ProcessGroup&>();
                                       });
}

}  // namespace

PYBIND11_MODULE(_links, module) { module.def("run_trials", &run_trials); }
