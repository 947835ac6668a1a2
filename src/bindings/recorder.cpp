// rankwise._linked._recorder, whose types are in _recorder.pyi.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "check/record/aten_tensors.hpp"
#include "check/record/clipping.hpp"
#include "check/record/draws.hpp"
#include "check/record/kept_reads.hpp"
#include "check/record/step_recorder.hpp"
#include "check/record/streams.hpp"
#include "check/replay/joined_tensor.hpp"
#include "check/replay/replay.hpp"

namespace py = pybind11;

namespace rankwise::check {
namespace {

// The fields of rankwise._record.layout.Placement, in order.
using PlacementFields = std::tuple<tensor::Shape, std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>, bool,
                                   std::vector<int>, double>;

std::optional<Placement> placement_of(const std::optional<PlacementFields>& fields) {
  if (!fields) {
    return std::nullopt;
  }
  const auto& [whole, held, flat, summed_over, weight] = *fields;
  Placement placement{.whole = whole, .flat = flat, .summed_over = summed_over, .weight = weight};
  std::ranges::transform(held, std::back_inserter(placement.held), ranges_of);
  return placement;
}

LocalTensor placed_tensor(const at::Tensor& data, const std::optional<PlacementFields>& fields) {
  return local_tensor(data, placement_of(fields));
}

void bind_step_recorder(py::module_& module) {
  using Fields = std::optional<PlacementFields>;
  py::enum_<Reduction>(module, "Reduction")
      .value("UNKNOWN", Reduction::kUnknown)
      .value("SUM", Reduction::kSum)
      .value("BY_HOOK", Reduction::kByHook)
      .value("LEFT_OUT", Reduction::kLeftOut);
  py::class_<StepRecorder::Declared>(module, "Declared").def(py::init<std::string, int, Reduction>());
  py::class_<StepRecorder>(module, "StepRecorder")
      .def(py::init<const std::filesystem::path&, int, int>())
      .def("add_input", &StepRecorder::add_input)
      .def("add_output", &StepRecorder::add_output)
      .def("begin_backward", &StepRecorder::begin_backward)
      .def("clear_gradient", &StepRecorder::clear_gradient)
      .def("add_before", [](StepRecorder& self, const std::string& key, const at::Tensor& data,
                            const Fields& place) { self.add_before(key, data, placement_of(place)); })
      .def("add_own", &StepRecorder::add_own)
      .def("add_reduced", [](StepRecorder& self, const std::string& key, const at::Tensor& data,
                             const Fields& place) { self.add_reduced(key, data, placement_of(place)); })
      .def("add_tensor",
           [](StepRecorder& self, const std::string& key, const std::string& name, const at::Tensor& data,
              const Fields& place, const StepRecorder::Declared& declared) {
             self.add_tensor(key, name, data, placement_of(place), declared);
           })
      .def("add_gradient", [](StepRecorder& self, const at::Tensor& data,
                              const Fields& place) { self.add_gradient(data, placement_of(place)); })
      .def("add_state", &StepRecorder::add_state)
      .def("end_step", [](StepRecorder& self, const std::string& optimizer, std::int64_t step,
                          const std::vector<double>& rates, const std::string& failure) {
        self.end_step({.optimizer = optimizer, .step = step, .learning_rates = rates, .failure = failure});
      });
}

void bind_values(py::module_& module) {
  py::class_<RecordSettings>(module, "Settings")
      .def(py::init(&parse_record_settings))
      .def_readonly("steps", &RecordSettings::steps)
      .def_readonly("noise_seed", &RecordSettings::noise_seed)
      .def_readonly("noise_units", &RecordSettings::noise_units)
      .def_readonly("norm_error", &RecordSettings::norm_error)
      .def_readonly("threads", &RecordSettings::threads)
      .def_readonly("keep_dropout", &RecordSettings::keep_dropout)
      .def_readonly("keep_kernels", &RecordSettings::keep_kernels)
      .def_property_readonly("delays_streams",
                             [](const RecordSettings& self) { return self.delay != StreamDelay::kNone; })
      .def_readonly("same_seed", &RecordSettings::same_seed)
      .def_readonly("skipped_calls", &RecordSettings::skipped_calls)
      .def_readonly("spawns", &RecordSettings::spawns)
      .def_readonly("one_device", &RecordSettings::one_device)
      .def_readonly("synchronous", &RecordSettings::synchronous)
      .def_readonly("loss_factor", &RecordSettings::loss_factor)
      .def_readonly("loss_weights", &RecordSettings::loss_weights)
      .def_readonly("loss_scale", &RecordSettings::loss_scale)
      .def_readonly("eager", &RecordSettings::eager)
      .def_readonly("compile_backend", &RecordSettings::compile_backend)
      .def_readonly("compiled_regions", &RecordSettings::compiled_regions)
      .def_readonly("scouting", &RecordSettings::scouting)
      .def_readonly("looks_ahead", &RecordSettings::looks_ahead)
      .def_readonly("feeds_rules", &RecordSettings::feeds_rules)
      .def_readonly("device", &RecordSettings::device)
      .def_readonly("cache", &RecordSettings::cache)
      .def_readonly("to_end", &RecordSettings::to_end)
      .def_readonly("short_epochs", &RecordSettings::short_epochs)
      .def_readonly("overwritten_buffers", &RecordSettings::overwritten_buffers)
      .def_readonly("stops_after_checkpoint", &RecordSettings::stops_after_checkpoint)
      .def_readonly("first_iteration", &RecordSettings::first_iteration)
      .def_readonly("check_began", &RecordSettings::check_began)
      .def_property_readonly("replay_file", [](const RecordSettings& self) { return self.replay_file.string(); });
  py::class_<ActiveCall>(module, "Call")
      .def_readonly("id", &ActiveCall::id)
      .def_readonly("pass_id", &ActiveCall::pass)
      .def_readonly("model", &ActiveCall::model)
      .def_readonly("name", &ActiveCall::name)
      .def_readwrite("has_children", &ActiveCall::has_children)
      .def_readwrite("random", &ActiveCall::random)
      .def_readwrite("follows_draw", &ActiveCall::follows_draw)
      .def_readwrite("batch_statistics", &ActiveCall::batch_statistics)
      .def_readwrite("returns_input", &ActiveCall::returns_input)
      .def_readwrite("evaluates", &ActiveCall::evaluates)
      .def_readwrite("criterion", &ActiveCall::criterion);
  py::class_<LocalTensor>(module, "LocalTensor")
      .def(py::init(&placed_tensor), py::arg("data"), py::arg("placement") = py::none());
  py::class_<BatchEvent::Sampler>(module, "Sampler").def(py::init<int, int, std::int64_t>());
  py::class_<SavedFile>(module, "SavedFile").def(py::init<int, std::string, std::string, int>());
  py::class_<Role>(module, "Role").def(py::init(&Role::named));
  py::implicitly_convertible<py::str, Role>();
}

void bind_recorder(py::module_& module) {
  py::class_<Recorder>(module, "Recorder")
      .def(py::init([](const RecordSettings& settings, decltype(Frontend::rank_and_world) rank_and_world,
                       decltype(Frontend::fail) fail) {
        return std::make_unique<Recorder>(settings, Frontend{true, std::move(rank_and_world), std::move(fail)});
      }))
      .def_readwrite("is_looking_ahead", &Recorder::is_looking_ahead)
      .def_readwrite("is_waiting", &Recorder::is_waiting)
      .def_property_readonly("rank", &Recorder::rank)
      .def_property_readonly("world", &Recorder::world)
      .def_property_readonly("is_open", &Recorder::is_open)
      .def_property_readonly("has_ended", &Recorder::has_ended)
      .def_property_readonly("iteration", &Recorder::iteration)
      .def_property_readonly("is_unclipped_iteration", &Recorder::is_unclipped_iteration)
      .def_property_readonly("step", &Recorder::step)
      .def_property_readonly("is_last_step", &Recorder::is_last_step)
      .def("next_iteration", &Recorder::next_iteration)
      .def("next_step", [](Recorder& self) { self.next_step(); })
      .def("selects", &Recorder::selects)
      .def("selects_outputs", &Recorder::selects_outputs)
      .def("admit_pass", &Recorder::admit_pass)
      .def("admit_batch", &Recorder::admit_batch)
      .def("stops_at_pass", &Recorder::stops_at_pass)
      .def("stops_looking_ahead", &Recorder::stops_looking_ahead)
      .def("expect_weights", &Recorder::expect_weights)
      .def("flush", &Recorder::flush)
      .def("record_model", &Recorder::record_model)
      .def("begin_call", &Recorder::begin_call)
      .def("end_call", &Recorder::end_call)
      .def("record_activation", &Recorder::record_activation)
      .def("record_backward", &Recorder::record_backward)
      .def("record_output_gradient", &Recorder::record_output_gradient)
      .def("record_initial_weight", &Recorder::record_initial_weight, py::arg("model"), py::arg("name"),
           py::arg("aliases"), py::arg("values"), py::arg("origin") = "")
      .def("record_for_rules", &Recorder::record_for_rules)
      .def("replay_key", &Recorder::replay_key)
      .def("replay_key_of_buffer", &Recorder::replay_key_of_buffer)
      .def("record_gradient", &Recorder::record_gradient)
      .def("record_frozen", &Recorder::record_frozen)
      .def("record_state", &Recorder::record_state)
      .def("record_lasting", &Recorder::record_lasting)
      .def("record_saved", &Recorder::record_saved)
      .def("record_number",
           [](Recorder& self, const std::string& source, int column, const std::vector<double>& values, bool reduced) {
             self.record_number({.source = source, .column = column, .values = values, .reduced = reduced});
           })
      .def("note_checkpoint", &Recorder::note_checkpoint)
      .def(
          "record_step",
          [](Recorder& self, const std::string& kind, const std::optional<std::vector<double>>& rates,
             const decltype(StepEvent::hyperparameters)& others) {
            self.record_step(kind, rates, Recorder::kAllModels, others);
          },
          py::arg("kind"), py::arg("rates"), py::arg("others") = decltype(StepEvent::hyperparameters){})
      .def("record_unstepped", &Recorder::record_unstepped)
      .def("record_batch_tensor", &Recorder::record_batch_tensor)
      .def("record_batch",
           [](Recorder& self, const std::string& id, std::int64_t rows, bool random,
              const decltype(BatchEvent::lists)& lists, bool opaque, std::optional<BatchEvent::Sampler> sampler,
              std::int64_t length, int workers, bool shuffles) {
             self.record_batch({.id = id,
                                .rows = rows,
                                .random = random,
                                .lists = lists,
                                .opaque = opaque,
                                .sampler = sampler,
                                .length = length,
                                .workers = workers,
                                .shuffles = shuffles});
           })
      .def("record_epoch_end", &Recorder::record_epoch_end)
      .def("note_fact", &Recorder::note_fact, py::arg("name"), py::arg("detail") = "")
      .def("note_unchecked", &Recorder::note_unchecked)
      .def("end", &Recorder::end)
      .def("request_job_end", &Recorder::request_job_end)
      .def("output_seed", &Recorder::output_seed)
      .def("gradient_seed", &Recorder::gradient_seed);
}

void bind_replay(py::module_& module) {
  py::class_<Replay>(module, "Replay")
      .def(py::init<const std::filesystem::path&>())
      .def("begin_pass",
           [](Replay& self, int iteration, int model, const std::string& name, bool grad,
              const std::map<std::string, LocalTensor>& inputs) {
             std::map<std::string, tensor::TensorView> views;
             for (const auto& [slot, input] : inputs) {
               views[slot] = input.to_host();
             }
             self.begin_pass({.iteration = iteration, .model = model, .name = name, .grad = grad}, views);
           })
      .def("normalisation_groups", &Replay::normalisation_groups)
      .def("draw",
           [](Replay& self, const std::string& site, const LocalTensor& own, bool is_in_pass, bool may_grow, int rank) {
             const ReplayedDraw draw =
                 is_in_pass ? self.draw_in_pass(site, own.to_host()) : self.draw(site, own.to_host(), may_grow, rank);
             return std::tuple(draw.values ? std::optional(to_aten(*draw.values)) : std::nullopt, draw.is_proved,
                               draw.facts);
           });
  module.def("overlay", [](const LocalTensor& base, const std::vector<std::filesystem::path>& files, bool is_left) {
    std::vector<tensor::Tensor> parts;
    std::ranges::transform(files, std::back_inserter(parts), open_stored_tensor);
    const std::optional<Overlay> joined = overlay(base.to_host(), parts, is_left);
    return joined ? std::optional(std::pair(to_aten(joined->values), joined->changed)) : std::nullopt;
  });
}

}  // namespace

PYBIND11_MODULE(_recorder, module) {
  module.attr("FAILED") = kRecorderFailed;
  py::register_local_exception<base::Error>(module, "Error");
  bind_values(module);
  bind_recorder(module);
  bind_replay(module);
  bind_step_recorder(module);
  module.def("watch_draws", &watch_draws);
  module.def("track_origins", &track_origins);
  module.def("label_for_reads", &label_for_reads);
  module.def("watch_reads", &watch_reads);
  module.def("watch_streams", &watch_streams);
  module.def("delay_streams", [](const RecordSettings& settings, StreamSleep sleep) {
    delay_streams(settings.delay, settings.delay_seconds, std::move(sleep));
  });
  module.def("stop_following_streams", [] { delay_streams(StreamDelay::kNone, 0, nullptr); });
  module.def("origin_of", &origin_of);
  module.def("is_unwritten", &is_unwritten);
  module.def("own_gradient_stride", &own_gradient_stride);
  module.def("bytes_of", [](const at::Tensor& data) {
    const at::Tensor dense = data.detach().cpu().resolve_conj().resolve_neg().contiguous();
    return py::bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  });
  module.def("load_tensor", &load_tensor);
  module.def("perturb", [](const at::Tensor& data, const std::string& precision, std::uint64_t seed, int units) {
    perturb_tensor(data, tensor::dtype_from_code(precision), seed, units);
  });
  module.def("watch_clipping", &watch_clipping);
  module.def("forget_clipping", &forget_clipping);
  module.def("unclipped", &unclipped);
  module.def("has_seen_clamp", &has_seen_clamp);
  module.def("disable_clipping", &disable_clipping);
  module.def("norm_error", [] { return norm_rounding().error(); });
  module.def("add_norm_noise", [](std::optional<double> error) { norm_rounding().add_noise(error); });
}

}  // namespace rankwise::check
