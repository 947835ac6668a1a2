#include "check/trace/reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.hpp"
#include "base/json_lines.hpp"
#include "check/trace/facts.hpp"
#include "check/trace/sketch_file.hpp"
#include "check/trace/writer.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kMaxWorldSize = 1 << 20;

void add_tensor(RankLog& log, TensorEvent event) {
  const auto [place, is_new] = log.tensor_by_key.try_emplace(event.key, log.tensors.size());
  if (is_new) {
    log.tensors.push_back(std::move(event));
  } else {
    log.tensors[place->second] = std::move(event);
  }
}

// Events of an unknown kind are skipped, so that a later release may add some.
void add_event(RankLog& log, const json& event) {
  const std::string kind = event.at("event");
  if (kind == "tensor") {
    add_tensor(log, event.get<TensorEvent>());
  } else if (kind == "call") {
    log.calls.push_back(event.get<CallEvent>());
  } else if (kind == "backward") {
    log.trained_passes.insert(event.at("pass").get<int>());
    if (event.contains("source")) {
      log.backward_sources.try_emplace(event.at("round"), event["source"]);
    }
  } else if (kind == "number") {
    log.numbers.push_back(event.get<NumberEvent>());
  } else if (kind == "step") {
    log.steps.push_back(event.get<StepEvent>());
  } else if (kind == "batch") {
    log.batches.push_back(event.get<BatchEvent>());
  } else if (kind == "unchecked") {
    log.unchecked.push_back({event.at("name"), event.at("why"), event.at("trained")});
  } else if (kind == "unstepped") {
    log.unstepped[event.at("step")] = event.at("optimizers").get<std::vector<std::string>>();
  } else if (kind == "model") {
    log.model_types.push_back(event.at("type"));
  } else if (kind == "fact") {
    log.facts.try_emplace(event.at("name"), event.value("detail", ""));
  } else if (kind == "start") {
    log.rank = event.at("rank");
    log.world = event.at("world");
    log.job = event.at("job");
    log.started = event.at("time");
    if (log.rank < 0 || log.rank >= log.world || log.world > kMaxWorldSize) {
      throw base::Error(fmt::format("there is no rank {} of {}", log.rank, log.world));
    }
  } else if (kind == "end") {
    log.ended = true;
    log.stopped = event.at("stopped");
  }
}

// The next two give a text that is equal for equal data.

std::string first_training_batch(const RankLog& log) {
  std::string data;
  for (const TensorEvent* epoch : log.with_role(Role::kEpoch)) {
    for (const TensorEvent& event : log.tensors) {
      // Pickled samples follow a batch's tensors, and stand in if it has none.
      const bool is_data = event.role == Role::kBatch || (event.role == Role::kSamples && data.empty());
      data += is_data && event.name == epoch->name + "/0" ? event.hash : "";
    }
  }
  return data;
}

std::string training_inputs(const RankLog& log) {
  std::string data;
  for (const TensorEvent* event : log.data_inputs()) {
    data += event->hash;
  }
  return data;
}

double start_of(const Run& run) { return std::ranges::min_element(run.ranks, {}, &RankLog::started)->started; }

}  // namespace

const TensorEvent* RankLog::find(const std::string& key) const {
  const auto found = tensor_by_key.find(key);
  return found == tensor_by_key.end() ? nullptr : &tensors[found->second];
}

std::vector<const TensorEvent*> RankLog::with_role(Role role) const {
  std::vector<const TensorEvent*> found;
  for (const TensorEvent& event : tensors) {
    if (event.role == role) {
      found.push_back(&event);
    }
  }
  return found;
}

std::vector<const TensorEvent*> RankLog::other_draws() const {
  std::vector<const TensorEvent*> states = with_role(Role::kGeneratorState);
  if (!states.empty() && facts.contains(facts::kDrewInSetup)) {
    states.erase(states.begin());
  }
  return states;
}

std::vector<const TensorEvent*> RankLog::data_inputs() const {
  std::vector<const TensorEvent*> inputs = with_role(Role::kInput);
  std::erase_if(inputs, [&](const TensorEvent* event) {
    return event->computed || (!trained_passes.empty() && !trained_passes.contains(event->call));
  });
  return inputs;
}

std::string RankLog::detail_of(const std::string& fact) const {
  const auto found = facts.find(fact);
  return found == facts.end() ? "" : found->second;
}

int RankLog::step_of(int iteration) const {
  const auto found = std::ranges::lower_bound(steps, iteration, {}, &StepEvent::iteration);
  return found != steps.end() ? found->step : (steps.empty() ? 0 : steps.back().step + 1);
}

bool Run::want_whole(const TensorEvent& event) const {
  if (!has_whole(event)) {
    wanted.push_back(&event);
  }
  return has_whole(event);
}

tensor::Tensor Run::open(const TensorEvent& event) const {
  if (!has_whole(event)) {
    throw base::Error(fmt::format("the trace has only a sketch of {}", event.key));
  }
  const fs::path file = event.is_whole ? store.file_of(event.hash) : fetched.at(event.hash);
  tensor::Tensor tensor = open_stored_tensor(file);
  if (tensor.dtype != event.dtype || tensor.shape != event.shape) {
    throw base::Error(file.string() + " does not hold the tensor that the trace describes");
  }
  return tensor;
}

StoredValues Run::values(const TensorEvent& event) const {
  StoredValues values{.shape = event.shape, .whole = has_whole(event) ? std::optional(open(event)) : std::nullopt};
  if (!event.sketch.empty()) {
    values.sketch = open_sketch(store, event);
  }
  return values;
}

const RankLog* Run::rank(int number) const {
  const auto found = std::ranges::find(ranks, number, &RankLog::rank);
  return found == ranks.end() ? nullptr : &*found;
}

std::vector<int> Run::rank_numbers() const {
  std::vector<int> numbers;
  std::ranges::transform(ranks, std::back_inserter(numbers), &RankLog::rank);
  return numbers;
}

std::optional<std::string> Run::fact(const std::string& name) const {
  for (const RankLog& log : ranks) {
    if (const auto found = log.facts.find(name); found != log.facts.end()) {
      return found->second;
    }
  }
  return std::nullopt;
}

bool Run::seeds_differ() const {
  return std::ranges::any_of(
      ranks, [&](const RankLog& log) { return log.detail_of(facts::kSeed) != ranks.front().detail_of(facts::kSeed); });
}

std::vector<int> Run::data_groups() const {
  const bool all_load =
      std::ranges::none_of(ranks, [](const RankLog& log) { return first_training_batch(log).empty(); });
  std::map<std::string, int> numbers;
  std::vector<int> groups;
  for (const RankLog& log : ranks) {
    const std::string data = all_load ? first_training_batch(log) : training_inputs(log);
    groups.push_back(numbers.try_emplace(data, static_cast<int>(numbers.size())).first->second);
  }
  return groups;
}

int Run::count_data_groups() const { return std::ranges::max(data_groups()) + 1; }

RankLog read_log(const fs::path& file) {
  RankLog log;
  base::read_json_lines(file, [&](const json& event) { add_event(log, event); });
  return log;
}

std::vector<Run> read_trace(const fs::path& folder) {
  read_manifest(folder);
  std::map<std::pair<int, int>, std::map<int, RankLog>> jobs;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() != ".jsonl" || !entry.path().filename().string().starts_with("rank-")) {
      continue;
    }
    if (RankLog log = read_log(entry.path()); log.started > 0) {
      auto& slot = jobs[{log.world, log.job}][log.rank];
      slot = std::move(log);
    }
  }
  std::vector<Run> runs;
  for (auto& [id, logs] : jobs) {
    runs.push_back({.store = TensorStore(folder), .world = id.first});
    std::ranges::move(logs | std::views::values, std::back_inserter(runs.back().ranks));
  }
  std::ranges::sort(runs, {}, start_of);
  return runs;
}

}  // namespace rankwise::check
