#include "record/recorder.hpp"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "record/clipping.hpp"

namespace py = pybind11;

PYBIND11_MODULE(_recorder, module) {
  using rankwise::Recorder;
  using Path = std::filesystem::path;

  module.attr("FAILED") = rankwise::kRecorderFailed;
  py::register_local_exception<rankwise::Error>(module, "Error");
  py::class_<Recorder>(module, "Recorder")
      .def(py::init<const Path&, int, int, std::vector<Path>, const std::optional<Path>&, bool>())
      .def("add_event", &Recorder::add_event)
      .def("add_tensor", &Recorder::add_tensor)
      .def("require_space", &Recorder::require_space);
  module.def("perturb", &rankwise::perturb_tensor);
  module.def("watch_clipping", &rankwise::watch_clipping);
  module.def("forget_clipping", &rankwise::forget_clipping);
  module.def("unclipped", &rankwise::unclipped);
  module.def("has_seen_clamp", &rankwise::has_seen_clamp);
  module.def("disable_clipping", &rankwise::disable_clipping);
  module.def("norm_error", [] { return rankwise::norm_rounding().error(); });
  module.def("add_norm_noise", [](std::optional<double> error) { rankwise::norm_rounding().add_noise(error); });
  module.def("load_tensor", &rankwise::load_tensor);
}
