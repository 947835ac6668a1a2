#include "check/record/recorder.hpp"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "check/record/clipping.hpp"

namespace py = pybind11;

PYBIND11_MODULE(_recorder, module) {
  using rankwise::check::Recorder;
  using Path = std::filesystem::path;

  module.attr("FAILED") = rankwise::check::kRecorderFailed;
  py::register_local_exception<rankwise::base::Error>(module, "Error");
  py::class_<check::Recorder>(module, "Recorder")
      .def(py::init<const Path&, int, int, std::vector<Path>, const std::optional<Path>&, bool>())
      .def("add_event", &check::Recorder::add_event)
      .def("add_tensor", &check::Recorder::add_tensor)
      .def("require_space", &check::Recorder::require_space);
  module.def("perturb", &rankwise::check::perturb_tensor);
  module.def("watch_clipping", &rankwise::check::watch_clipping);
  module.def("forget_clipping", &rankwise::check::forget_clipping);
  module.def("unclipped", &rankwise::check::unclipped);
  module.def("has_seen_clamp", &rankwise::check::has_seen_clamp);
  module.def("disable_clipping", &rankwise::check::disable_clipping);
  module.def("norm_error", [] { return rankwise::check::norm_rounding().error(); });
  module.def("add_norm_noise", [](std::optional<double> error) { rankwise::check::norm_rounding().add_noise(error); });
  module.def("load_tensor", &rankwise::check::load_tensor);
}
