#include "check/record/recorder.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.hpp"
#include "check/record/tuning.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using nlohmann::json;

// Python's fnmatch has no escapes, no "[^" and no classes such as "[:digit:]", so their characters are quoted.
std::string posix_glob_of(const std::string& python_glob) {
  std::string glob;
  for (const char letter : python_glob) {
    glob.append(std::string_view("\\^:=.").find(letter) == std::string_view::npos ? "" : "\\").push_back(letter);
  }
  return glob;
}

std::string initial_weight_key(int model, const std::string& name) { return fmt::format("initial/{}/{}", model, name); }

}  // namespace

Recorder::Recorder(RecordSettings settings, Frontend frontend)
    : is_waiting(settings.first_iteration >= 0),
      settings_(std::move(settings)),
      frontend_(std::move(frontend)),
      tensors_(settings_) {}

std::unique_ptr<Recorder> Recorder::from_environment(Frontend frontend) {
  const char* text = std::getenv(kSettingsVariable);
  return text == nullptr ? nullptr : std::make_unique<Recorder>(parse_record_settings(text), std::move(frontend));
}

// ---- Writing

template <typename Action>
auto Recorder::with_log(const Action& action) {
  try {
    if (!log_) {
      open();
    }
    return action();
  } catch (const base::Error& error) {
    frontend_.fail(error.what());
    throw;
  }
}

void Recorder::open() {
  std::tie(rank_, world_) = frontend_.rank_and_world();
  log_.emplace(settings_.out, rank_, world_);
  tensors_.open_baseline(log_->file().filename(), world_);
  for (const auto& [name, detail] : early_facts_) {
    append("fact", {{"name", name}, {"detail", detail}});
  }
}

void Recorder::append(const char* kind, json fields) {
  constexpr std::array<std::string_view, 3> kTimeless{"fact", "model", "end"};
  if (!is_looking_ahead && (!is_waiting || std::ranges::count(kTimeless, kind) > 0)) {
    fields.update({{"event", kind}, {"round", logged_iteration()}});
    with_log([&] {
      if (postponed_.empty()) {
        log_->append(fields);
      } else {
        postponed_.emplace_back([this, fields] {
          log_->append(fields);
          return false;
        });
      }
    });
  }
}

bool Recorder::append_tensor(Role role, const std::string& key, json fields, const LocalTensor& values,
                             const std::string& series) {
  constexpr std::array kScouted{Role::kInitial, Role::kGradient, Role::kUpdated,
                                Role::kKept,    Role::kInput,    Role::kBatch};
  if (is_looking_ahead || is_waiting) {
    return false;
  }
  return with_log([&] {
    if (settings_.scouting && std::ranges::count(kScouted, role) == 0) {
      return false;
    }
    fields.update({{"event", "tensor"}, {"round", logged_iteration()}});
    TensorToWrite tensor = tensors_.begin(role, key, std::move(fields), values, series);
    // Once one tensor waits on its device, so do those after it.
    const bool waits = settings_.delay != StreamDelay::kNone || tensor.hash_on_device || !postponed_.empty();
    if (!waits || !values.snapshot) {
      write_postponed();
      return write_tensor(tensor);
    }
    tensor.to_host = tensor.to_host ? values.snapshot() : nullptr;
    unread_elements_ += tensor.to_host ? values.elements : 0;
    postponed_.emplace_back([this, copy = std::move(tensor)] { return write_tensor(copy); });
    return unread_elements_ > tuning::kMaxUnreadElements && write_postponed();
  });
}

bool Recorder::write_postponed() {
  unread_elements_ = 0;
  bool has_written = false;
  for (std::function<bool()>& write : std::exchange(postponed_, {})) {
    has_written |= std::exchange(write, nullptr)();
  }
  return has_written;
}

bool Recorder::flush() {
  return settings_.delay == StreamDelay::kNone && !postponed_.empty() && with_log([&] { return write_postponed(); });
}

bool Recorder::write_tensor(const TensorToWrite& tensor) {
  const std::optional<json> event = tensors_.write(tensor);
  if (event) {
    log_->append(*event);
  }
  return event.has_value();
}

// ---- Iterations, globs and caps

void Recorder::next_iteration() {
  ++iteration_;
  counts_.clear();
}

std::filesystem::path Recorder::checkpoint_marker(int step) const {
  return settings_.out / fmt::format("checkpoint-after-step-{}", step);
}

// A rank that saves does so before its next backward pass, so every rank sees the marker when it ends that step.
bool Recorder::is_last_step() {
  return step() + 1 >= settings_.steps ||
         (settings_.stops_after_checkpoint && std::filesystem::exists(checkpoint_marker(step() - 1)));
}

bool Recorder::has_all_steps() const {
  return std::ranges::all_of(steps_, [&](const auto& entry) { return entry.second >= settings_.steps; });
}

bool Recorder::selects(const std::string& name, const std::vector<std::string>& aliases) const {
  const auto matches = [&](const std::string& pattern) {
    const std::string glob = frontend_.is_python ? posix_glob_of(pattern) : pattern;
    return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0 || ::fnmatch((glob + ".*").c_str(), name.c_str(), 0) == 0;
  };
  const bool is_included = settings_.include.empty() || std::ranges::any_of(settings_.include, matches);
  return (is_included && std::ranges::none_of(settings_.exclude, matches)) ||
         std::ranges::any_of(aliases, [&](const std::string& alias) { return selects(alias); });
}

bool Recorder::selects_outputs(const ActiveCall& call) const {
  return call.parent < 0 || call.mark || selects(call.name);
}

int Recorder::count(Counter counter, std::int64_t owner, const std::string& name) {
  return ++counts_[{counter, owner, name}];
}

bool Recorder::admit_pass(std::int64_t owner, const std::string& name, bool training) {
  const int limit = training ? tuning::kMaxRecordedPasses : settings_.steps - settings_.first_step;
  if (is_waiting) {
    return false;
  }
  if (count(training ? Counter::kTraining : Counter::kEvaluation, owner, name) <= limit) {
    return true;
  }
  // Python reports dropped passes but not dropped marks. C++ reports both, but not dropped evaluations.
  if (frontend_.is_python ? owner >= 0 : training) {
    note_fact(training ? facts::kPassesLeftOut : facts::kEvaluationsLeftOut,
              frontend_.is_python ? std::to_string(limit) : "");
  }
  return false;
}

bool Recorder::admit_batch() {
  const int limit = std::max(tuning::kMaxBatches, tuning::kMaxRecordedPasses * settings_.steps);
  batches_ = std::min(batches_, limit) + 1;
  return batches_ <= limit;
}

bool Recorder::stops_at_pass(std::int64_t owner, bool has_trained) {
  const int passes = count(Counter::kPass, owner);
  if (const int limit = std::max(tuning::kMaxIdlePasses, settings_.steps); passes > limit) {
    note_fact(has_trained ? facts::kIdle : facts::kLongInference, std::to_string(limit));
    return true;
  }
  // The first passes may be an evaluation before training, unless the reference ran to its end without a step.
  return settings_.never_trains && passes > settings_.steps;
}

bool Recorder::stops_looking_ahead(std::int64_t owner, bool training) {
  return training ? count(Counter::kTraining, owner) > tuning::kMaxRecordedPasses
                  : count(Counter::kEvaluation, owner) > tuning::kMaxIdlePasses;
}

void Recorder::expect_weights(const std::vector<LocalTensor>& trained, const std::vector<LocalTensor>& frozen) {
  std::uintmax_t bytes = 0;
  for (const auto* weights : {&trained, &frozen}) {
    for (const LocalTensor& weight : *weights) {
      tensors_.note_weights((weight.placement ? tensor::numel_of(weight.placement->whole) : weight.elements) *
                            tensor::size_of(weight.dtype));
    }
  }
  std::ranges::for_each(frozen, [&](const LocalTensor& weight) { bytes += tensors_.bytes_of(Role::kInitial, weight); });
  for (const LocalTensor& weight : trained) {
    bytes += tensors_.bytes_of(Role::kInitial, weight);
    bytes_of_step_ += tensors_.bytes_of(Role::kGradient, weight) + tensors_.bytes_of(Role::kUpdated, weight);
  }
  require_space_for_steps(bytes);
}

// How many steps a program takes to its end is not known.
void Recorder::require_space_for_steps(std::uintmax_t other_bytes) {
  const int steps = settings_.to_end ? 1 : settings_.steps - settings_.first_step;
  with_log([&] { require_space(settings_.out, other_bytes + (bytes_of_step_ * steps)); });
}

// ---- Observations

std::string Recorder::key_of(std::string_view kind, int model, const std::string& name) const {
  return fmt::format("{}/{}/{}/{}", logged_iteration(), kind, model, name);
}

void Recorder::record_model(int model, const std::string& type) { append("model", {{"id", model}, {"type", type}}); }

ActiveCall Recorder::begin_call(int model, const std::string& name, const ActiveCall* parent) {
  const int id = calls_++;
  return {{.id = id,
           .parent = parent == nullptr ? -1 : parent->id,
           .pass = parent == nullptr ? id : parent->pass,
           .model = model,
           .name = name,
           .mark = model < 0},
          fmt::format("{}#{}", key_of("call", model, name), count(Counter::kCall, model, name) - 1)};
}

void Recorder::end_call(const ActiveCall& call, const std::string& type, const std::set<int>& sources, bool grad) {
  json fields{{"id", call.id},     {"parent", call.parent}, {"pass", call.pass},  {"model", call.model},
              {"name", call.name}, {"type", type},          {"sources", sources}, {"grad", grad}};
  // A flag that the frontend cannot observe is left out, so that the reader applies its default.
  if (!frontend_.is_python) {
    fields.update({{"staged", call.staged}, {"mark", call.mark}});
  } else if (call.mark) {
    fields.update({{"random", call.random}, {"follows_draw", call.follows_draw}, {"mark", true}});
  } else {
    fields.update({{"random", call.random}, {"follows_draw", call.follows_draw}, {"criterion", call.criterion}});
    fields.update({{"batch_statistics", call.batch_statistics}, {"returns_input", call.returns_input}});
    fields["evaluates"] = call.evaluates;
  }
  append("call", std::move(fields));
  if (call.parent < 0 && !call.mark) {
    flush();
    if (const std::uintmax_t bytes = std::exchange(bytes_of_pass_, 0);
        grad && !std::exchange(has_seen_training_pass_, true)) {
      bytes_of_step_ += bytes;
      require_space_for_steps(0);
    }
  }
}

void Recorder::record_activation(Role role, const ActiveCall& call, const std::string& slot, const LocalTensor& values,
                                 bool computed) {
  if (!has_seen_training_pass_) {
    bytes_of_pass_ +=
        tensors_.bytes_of(role, values) + (computed ? tensors_.bytes_of(Role::kOutputGradient, values) : 0);
  }
  append_tensor(role, fmt::format("{}/{}/{}", call.key, role.name(), slot),
                {{"model", call.model}, {"name", call.name}, {"call", call.id}, {"slot", slot}, {"computed", computed}},
                values);
}

void Recorder::record_backward(const ActiveCall& call, const std::string& source) {
  if (call.parent < 0) {
    append("backward", source.empty() ? json{{"pass", call.id}} : json{{"pass", call.id}, {"source", source}});
  }
}

void Recorder::record_output_gradient(const ActiveCall& call, const std::string& slot, const LocalTensor& values,
                                      bool is_in_loss) {
  if (settings_.noise_seed == 0) {
    const json fields = is_in_loss ? json{{"name", call.name}, {"held", true}} : json{{"name", call.name}};
    append_tensor(Role::kOutputGradient, fmt::format("{}/output/{}/gradient", call.key, slot), fields, values);
  }
}

void Recorder::record_initial_weight(int model, const std::string& name, const std::vector<std::string>& aliases,
                                     const LocalTensor& values, const std::string& origin) {
  json fields{{"model", model}, {"name", name}, {"aliases", aliases}};
  if (!origin.empty()) {
    fields["origin"] = origin;
  }
  append_tensor(Role::kInitial, initial_weight_key(model, name), std::move(fields), values);
}

std::string Recorder::replay_key(int model, const std::string& name) const {
  return fmt::format("{}/{}", rank_, initial_weight_key(model, name));
}

std::string Recorder::replay_key_of_buffer(int model, const std::string& name, const std::string& slot) const {
  return fmt::format("{}/{}/{}", rank_, key_of(Role(Role::kBuffer).name(), model, name), slot);
}

void Recorder::record_gradient(int model, const std::string& name, bool held, bool unclipped,
                               const std::optional<LocalTensor>& values) {
  const std::string key = key_of(unclipped ? "unclipped" : "gradient", model, name);
  if (values) {
    append_tensor(Role::kGradient, key, {{"model", model}, {"name", name}, {"held", held}}, *values);
  } else {
    append("tensor", {{"key", key}, {"role", "gradient"}, {"model", model}, {"name", name}, {"held", held}});
  }
}

void Recorder::record_frozen(int model, const std::string& name) {
  if (logged_once_.insert({"frozen", std::to_string(model), name}).second) {
    const std::string key = key_of("frozen", model, name);
    append("tensor", {{"key", key}, {"role", "gradient"}, {"model", model}, {"name", name}, {"held", true}});
  }
}

bool Recorder::record_state(Role role, int model, const std::string& name, bool held, const LocalTensor& values) {
  return append_tensor(role, key_of(role.name(), model, name), {{"model", model}, {"name", name}, {"held", held}},
                       values);
}

void Recorder::record_lasting(Role role, int model, const std::string& name, const std::string& slot, bool held,
                              const LocalTensor& values) {
  append_tensor(role, fmt::format("{}/{}", key_of(role.name(), model, name), slot),
                {{"model", model}, {"name", name}, {"slot", slot}, {"held", held}}, values,
                fmt::format("{}/{}/{}/{}", role.name(), model, name, slot));
}

void Recorder::record_saved(const SavedFile& file, const std::string& entry, const LocalTensor& values) {
  append_tensor(Role::kSaved, fmt::format("saved/{}/{}", file.number, entry),
                {{"name", entry},
                 {"slot", file.path},
                 {"origin", file.source},
                 {"call", file.finished_iterations - std::max(0, settings_.first_iteration)}},
                values);
}

// One read over the cap is logged without values, which tells that the line's reads are incomplete.
void Recorder::record_number(const NumberEvent& number) {
  const int reads = count(Counter::kNumber, number.column, number.source);
  if (reads <= tuning::kMaxReads + 1 && !settings_.scouting) {
    append("number", {{"source", number.source},
                      {"column", number.column},
                      {"values", reads <= tuning::kMaxReads ? number.values : std::vector<double>{}},
                      {"reduced", number.reduced}});
  }
}

void Recorder::note_checkpoint(int finished_iterations, const std::string& source) {
  if (settings_.stops_after_checkpoint && finished_iterations > 0 &&
      std::ranges::count(settings_.ignored_saves, source) == 0) {
    note_fact(facts::kCheckpoint, fmt::format("{} {}", finished_iterations, source));
    const std::ofstream created(checkpoint_marker(step()));
  }
}

void Recorder::record_step(const std::string& kind, const std::optional<std::vector<double>>& learning_rates, int model,
                           const decltype(StepEvent::hyperparameters)& hyperparameters) {
  json fields{{"step", steps_[model] - settings_.first_step}, {"kind", kind}};
  if (learning_rates) {
    fields["learning_rates"] = *learning_rates;
  }
  if (!hyperparameters.empty()) {
    fields["hyperparameters"] = hyperparameters;
  }
  append("step", std::move(fields));
  flush();
}

void Recorder::record_unstepped(const std::vector<std::string>& optimizers) {
  append("unstepped", {{"optimizers", optimizers}, {"step", step() - settings_.first_step}});
}

void Recorder::record_for_rules(Role role, int model, const std::string& name, int call, const std::string& slot,
                                const LocalTensor& values) {
  append_tensor(role, fmt::format("{}/{}", role.name(), tensors_for_rules_++),
                {{"model", model}, {"name", name}, {"call", call}, {"slot", slot}}, values);
}

void Recorder::record_batch_tensor(const std::string& batch, const std::string& slot, const LocalTensor& values) {
  append_tensor(Role::kBatch, fmt::format("batch/{}/{}", batch, slot), {{"name", batch}, {"slot", slot}}, values);
}

void Recorder::record_batch(const BatchEvent& batch) {
  json fields{{"id", batch.id}, {"rows", batch.rows}, {"random", batch.random}, {"opaque", batch.opaque}};
  fields.update({{"lists", batch.lists}, {"length", batch.length}, {"workers", batch.workers}});
  fields["shuffles"] = batch.shuffles;
  if (const auto& sampler = batch.sampler) {
    fields["sampler"] = {{"replicas", sampler->replicas}, {"rank", sampler->rank}, {"seed", sampler->seed}};
  }
  append("batch", std::move(fields));
}

void Recorder::record_epoch_end(const std::string& batch) { append("batch", {{"id", batch}, {"rows", 0}}); }

void Recorder::note_fact(const std::string& name, const std::string& detail) {
  if (!logged_once_.insert(std::vector<std::string>{"fact", name}).second) {
    return;
  }
  if (name == facts::kDataParallel) {
    tensors_.note_own_samples();
  }
  if (frontend_.is_python && !log_) {
    early_facts_.emplace_back(name, detail);
  } else {
    append("fact", {{"name", name}, {"detail", detail}});
  }
}

void Recorder::note_unchecked(const std::string& name, const std::string& reason, bool trained) {
  if (logged_once_.insert({"unchecked", name, reason}).second) {
    append("unchecked", {{"name", name}, {"why", reason}, {"trained", trained}});
  }
}

void Recorder::end(bool stopped) {
  if (!std::exchange(has_ended_, true) && log_) {
    with_log([&] { write_postponed(); });
    append("end", {{"stopped", stopped}});
  }
}

void Recorder::request_job_end() const {
  if (settings_.spawns) {
    const std::ofstream created(settings_.out / "evidence" / "end");
  }
}

// ---- Noise

std::uint64_t Recorder::seed_of(const std::string& key) const {
  const std::string text = fmt::format("{}/{}", iteration_, key);
  return XXH3_64bits_withSeed(text.data(), text.size(), static_cast<XXH64_hash_t>(settings_.noise_seed));
}

std::uint64_t Recorder::output_seed(const ActiveCall& call, const std::string& slot, bool of_gradient) const {
  return seed_of(fmt::format("{}/{}/{}{}", call.model, call.name, slot, of_gradient ? "/gradient" : ""));
}

std::uint64_t Recorder::gradient_seed(int model, const std::string& name, bool unclipped,
                                      std::optional<std::int64_t> block) const {
  return seed_of(key_of(unclipped ? "unclipped" : "gradient", model, name) + (block ? fmt::format("#{}", *block) : ""));
}

}  // namespace rankwise::check
