#include "check/record/tensor_writer.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "base/clock.hpp"
#include "check/record/tuning.hpp"
#include "check/trace/sketch_file.hpp"
#include "check/trace/weight_change.hpp"

namespace rankwise::check {
namespace {

using nlohmann::json;

bool is_zero(const StoredValues& values) {
  if (values.sketch || !values.whole) {
    return values.sketch && values.sketch->is_zero();
  }
  const tensor::TensorView& whole = *values.whole;
  return std::ranges::all_of(std::views::iota(0L, whole.numel()), [&](std::int64_t i) { return whole.at(i) == 0; });
}

// A key as it reads back from a log, where bytes that are not UTF-8 have been replaced.
std::string as_logged(const std::string& key) {
  return json::parse(json(key).dump(-1, ' ', false, json::error_handler_t::replace));
}

std::string hash_of_text(const std::string& text) {
  return hash_of({tensor::DType::kU8, {std::ssize(text)}, reinterpret_cast<const std::byte*>(text.data())});
}

// A tensor that stays on its device is known by its digests.
std::string hash_of_digests(const tensor::Sketch& sketch, const tensor::Shape& shape) {
  std::string text = fmt::format("{}{}", tensor::code_of(sketch.dtype), json(shape).dump());
  for (const tensor::Axis axis : tensor::kAxes) {
    for (const tensor::LineSums& line : sketch.lines[axis]) {
      text.append(reinterpret_cast<const char*>(&line.digest), sizeof(line.digest));
    }
  }
  return hash_of_text(text);
}

std::string name_of_sketch(const TensorEvent& event, const SketchPlan& plan) {
  const json place = event.placement ? json(*event.placement) : json();
  const bool is_whole = plan.frame.elements == tensor::numel_of(event.placement ? event.placement->whole : event.shape);
  return hash_of_text(json{event.hash, is_whole && event.shape.size() > 1 ? json() : place, plan.sample_stride,
                           plan.has_columns, plan.is_float64}
                          .dump());
}

}  // namespace

TensorWriter::TensorWriter(const RecordSettings& settings)
    : settings_(settings),
      own_{.store = TensorStore(settings.out, {settings.neighbours.begin(), settings.neighbours.end()})},
      policy_{.least_elements = tuning::kLeastSketchedInSmallModel, .sketches_all = settings.sketches_all} {}

void TensorWriter::open_baseline(const std::filesystem::path& log_name, int world) {
  if (const auto log = settings_.baseline / log_name; !settings_.baseline.empty()) {
    baseline_ = {.store = TensorStore(settings_.baseline),
                 .world = world,
                 .ranks = {std::filesystem::exists(log) ? read_log(log) : RankLog{}}};
  }
}

void TensorWriter::note_weights(std::uintmax_t bytes) {
  weight_bytes_ += bytes;
  if (weight_bytes_ > tuning::kMaxBytesOfSmallModel) {
    policy_.least_elements = tuning::kLeastSketched;
  }
}

std::uintmax_t TensorWriter::bytes_of(Role role, const LocalTensor& values) const {
  const std::optional<SketchPlan> plan = policy_.plan(role, values.shape, values.placement);
  return !stores(role) ? 0 : (plan ? plan->bytes() : values.elements * tensor::size_of(values.dtype));
}

bool TensorWriter::is_kept_whole(const std::string& key) const {
  return std::ranges::any_of(settings_.whole, [&](const std::string& pattern) {
    return pattern == key || ::fnmatch(pattern.c_str(), key.c_str(), 0) == 0;
  });
}

bool TensorWriter::stores(Role role) const {
  return settings_.baseline.empty() && (!settings_.scouting || role == Role::kInitial);
}

TensorToWrite TensorWriter::begin(Role role, const std::string& key, json fields, const LocalTensor& values,
                                  const std::string& series) const {
  TensorToWrite tensor{.event = {.key = as_logged(key),
                                 .role = role,
                                 .model = fields.value("model", -1),
                                 .name = fields.value("name", ""),
                                 .dtype = values.dtype,
                                 .shape = values.shape,
                                 .time = base::unix_seconds(),
                                 .placement = values.placement},
                       .series = series.empty() ? key : series,
                       .fields = std::move(fields),
                       .plan = values.shape.empty() ? std::nullopt : policy_.plan(role, values.shape, values.placement),
                       .to_host = values.to_host};
  tensor.event.is_whole = !tensor.plan || (stores(role) && is_kept_whole(tensor.event.key));
  // One stage's output is the next one's input, and must have the same hash.
  const std::optional<SketchPlan> like =
      role == Role::kInput ? policy_.plan(Role::kOutput, values.shape, values.placement) : tensor.plan;
  if (!values.sketch_on_device || !like) {
    return tensor;
  }
  // Equal bits must give equal hashes wherever they lie in the whole.
  const tensor::SketchFrame own_frame = frame_of(values.shape, std::nullopt).value_or(like->frame);
  const std::function<tensor::Sketch()> sketch = values.sketch_on_device(like->frame, like->sample_stride);
  tensor.hash_on_device = [own = own_frame == like->frame ? sketch : values.sketch_on_device(own_frame, 0),
                           shape = values.shape] { return hash_of_digests(own(), shape); };
  tensor.sketch_on_device = sketch;
  tensor.to_host = tensor.event.is_whole ? tensor.to_host : nullptr;
  return tensor;
}

// Many outputs repeat an earlier one, and reading their sketch is far quicker than making it again.
tensor::Sketch TensorWriter::sketch(const TensorToWrite& tensor, const TensorEvent& event,
                                    const StoredValues& values) const {
  if (stores(event.role) && own_.store.has(event.sketch)) {
    return open_sketch(own_.store, event);
  }
  const SketchPlan& plan = tensor.plan.value();
  tensor::Sketch made = tensor.sketch_on_device
                            ? tensor.sketch_on_device()
                            : tensor::sketch_of(values.whole.value(), plan.frame, plan.sample_stride);
  made.lines.columns.resize(plan.has_columns ? made.lines.columns.size() : 0);
  if (stores(event.role)) {
    write_sketch(own_.store.file_of(event.sketch), made, plan.is_float64);
  }
  return made;
}

std::optional<json> TensorWriter::write(const TensorToWrite& tensor) {
  TensorEvent event = tensor.event;
  StoredValues values{.shape = event.shape};
  if (tensor.to_host) {
    values.whole = {tensor.to_host(), nullptr};
    event.dtype = values.whole->dtype;
    event.shape = values.shape = values.whole->shape;
  }
  event.hash = tensor.hash_on_device ? tensor.hash_on_device() : hash_of(values.whole.value());
  if (std::exchange(last_hashes_[tensor.series], event.hash) == event.hash) {
    return std::nullopt;
  }
  json fields = tensor.fields;
  fields.update({{"key", event.key}, {"role", event.role.name()}, {"time", event.time}});
  fields.update({{"dtype", tensor::code_of(event.dtype)}, {"shape", event.shape}, {"hash", event.hash}});
  if (event.placement) {
    fields["placement"] = *event.placement;
  }
  if (event.is_whole && stores(event.role)) {
    own_.store.add(event.hash, values.whole.value());
  }
  if (tensor.plan) {
    fields["sketch"] = event.sketch = name_of_sketch(event, *tensor.plan);
    fields["whole"] = event.is_whole;
    values.sketch = sketch(tensor, event, values);
  }
  if (event.role == Role::kInitial && !baseline_) {
    unmoved_weights_[{event.model, event.name}] = event;
  } else if (event.role == Role::kGradient && is_zero(values)) {
    fields["zero"] = true;
  } else if (event.role == Role::kUpdated && is_still(event, values)) {
    fields["still"] = true;
  }
  add_distance(event, values, fields);
  return fields;
}

// Whether an updated weight is still within rounding of its initial value. One that has moved is not compared again.
bool TensorWriter::is_still(const TensorEvent& weight, const StoredValues& values) {
  const auto initial = unmoved_weights_.find({weight.model, weight.name});
  if (initial == unmoved_weights_.end()) {
    return false;
  }
  const auto change =
      initial->second.shape == weight.shape ? distance_between(values, own_.values(initial->second)) : std::nullopt;
  if (change && !tuning::is_real_change(*change, weight.dtype)) {
    return true;
  }
  unmoved_weights_.erase(initial);
  return false;
}

void TensorWriter::add_distance(const TensorEvent& event, const StoredValues& values, json& fields) const {
  const TensorEvent* reference = baseline_ ? baseline_->ranks.front().find(event.key) : nullptr;
  if (reference == nullptr || reference->hash.empty() || reference->shape != event.shape) {
    return;
  }
  const auto error =
      reference->hash == event.hash ? tensor::Distance{} : distance_between(values, baseline_->values(*reference));
  if (error) {
    fields["distance"] = {{"error2", error->error2},
                          {"row_error2", error->row_error2},
                          {"drift", error->drift},
                          {"non_finite", error->non_finite}};
  }
}

}  // namespace rankwise::check
