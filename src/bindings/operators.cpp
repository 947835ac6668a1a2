#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>

#include "operators/judge/interception.hpp"

namespace py = pybind11;

namespace rankwise::operators {
namespace {

report::Finding finding_at(const py::object& place) {
  using report::Phase;
  const auto phase = place.attr("phase").cast<std::string>();
  return {.ranks = place.attr("ranks").cast<std::vector<int>>(),
          .step = place.attr("step").cast<int>(),
          .phase = phase == "backward" ? Phase::kBackward : (phase == "update" ? Phase::kUpdate : Phase::kForward),
          .name = place.attr("module").cast<std::string>(),
          .source = place.attr("source").cast<std::string>()};
}

std::optional<TracedResult> result_at(const py::object& place) {
  if (place.is_none()) {
    return std::nullopt;
  }
  const auto [module, source, pass] = place.cast<std::tuple<std::string, std::string, int>>();
  return TracedResult{.module = module, .source = source, .pass = pass};
}

// `places` is the module rankwise._operators.places.
void judge(const std::string& settings, const py::object& places) {
  const py::handle held =
      py::object(places).release();  // Never freed, since operators are called until Python has ended.
  const auto ask = [held]<typename Answer>(const char* function, const Answer& read, const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    return read(held.attr(function)(arguments...));
  };
  judge_calls(
      parse_settings(settings),
      {.is_reachable =
           [] {
             return Py_IsInitialized() != 0 &&
                    (PyGILState_GetThisThreadState() != nullptr || torch::autograd::get_current_graph_task_id() != -1);
           },
       .note_node = [ask](std::uint64_t number) { ask("note_node", [](const py::object& /*none*/) {}, number); },
       .locate = [ask] { return ask("locate", finding_at); },
       .allowed_precision =
           [ask](at::Device device, const char* kind) {
             return ask(
                 "allowed_precision", [](const py::object& word) { return word.cast<std::string>(); }, device, kind);
           },
       .is_capturing =
           [ask](at::Device device) {
             return ask("is_capturing", [](const py::object& flag) { return flag.cast<bool>(); }, device);
           },
       .traced_place = [ask] { return ask("traced_place", result_at); }});
}

}  // namespace
}  // namespace rankwise::operators

PYBIND11_MODULE(_operators, module) {
  using namespace rankwise::operators;
  py::class_<Settings>(module, "Settings")
      .def(py::init(&parse_settings))
      .def_readonly("device", &Settings::device)
      .def_readonly("steps", &Settings::steps)
      .def_readonly("traced_step", &Settings::traced_step);
  module.def("judge", &judge);
  module.def("pause", &pause_judging);
  module.def("resume", &resume_judging);
  module.def("flush", &flush_tallies);
}
