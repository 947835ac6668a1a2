#include "record/recorder.hpp"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

namespace py = pybind11;

PYBIND11_MODULE(_recorder, module) {
  using rankwise::Recorder;
  using Path = std::filesystem::path;

  module.attr("FAILED") = rankwise::kRecorderFailed;
  py::register_local_exception<rankwise::Error>(module, "Error");
  py::class_<Recorder>(module, "Recorder")
      .def(py::init<const Path&, int, int, std::vector<Path>, const std::optional<Path>&>())
      .def("add_event", &Recorder::add_event)
      .def("add_tensor", &Recorder::add_tensor)
      .def("require_space", &Recorder::require_space);
  module.def("perturb", &rankwise::perturb_tensor);
  module.def("load_tensor", &rankwise::load_tensor);
}
