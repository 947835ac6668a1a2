#include "check/trace/settings.hpp"

#include <nlohmann/json.hpp>

#include "base/error.hpp"

namespace rankwise::check {

using nlohmann::json;

// The fields that JSON holds as they are. The others may be null, or are stored under another name.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecordSettings, out, steps, noise_seed, noise_units, neighbours, include, exclude,
                                   threads, keep_dropout, same_seed, synchronous, loss_factor, loss_scale, spawns,
                                   eager, scouting, looks_ahead, never_trains, feeds_rules, device, cache, to_end,
                                   short_epochs, overwritten_buffers, stops_after_checkpoint, ignored_saves,
                                   first_iteration, first_step, check_began, keep_kernels, delay, delay_seconds, whole,
                                   sketches_all, compile_backend, compiled_regions, ignores_assertions, one_device,
                                   skipped_calls, loss_weights)

std::string to_text(const RecordSettings& settings) {
  const auto path_or_null = [](const std::filesystem::path& path) { return path.empty() ? json() : json(path); };
  json fields = settings;
  fields["baseline"] = path_or_null(settings.baseline);
  fields["replay_file"] = path_or_null(settings.replay_file);
  fields["norm_error"] = settings.norm_error ? json(*settings.norm_error) : json();
  fields["unclipped_round"] = settings.unclipped_iteration;
  try {
    return fields.dump();
  } catch (const json::type_error&) {
    throw base::Error("the path of the output folder, and the patterns of --include and --exclude, must be UTF-8");
  }
}

RecordSettings parse_record_settings(const std::string& text) {
  const json fields = json::parse(text);
  const auto path_or_empty = [](const json& value) { return value.is_null() ? "" : value.get<std::string>(); };
  auto settings = fields.get<RecordSettings>();
  settings.baseline = path_or_empty(fields.at("baseline"));
  settings.replay_file = path_or_empty(fields.at("replay_file"));
  if (const json& error = fields.at("norm_error"); !error.is_null()) {
    settings.norm_error = error.get<double>();
  }
  settings.unclipped_iteration = fields.at("unclipped_round");
  return settings;
}

json conditions_of(const RecordSettings& settings) {
  const json all = settings;
  json conditions;
  for (const char* name : {"to_end", "keep_dropout", "keep_kernels", "include", "exclude", "same_seed", "loss_scale",
                           "never_trains", "skipped_calls"}) {
    conditions[name] = all.at(name);
  }
  return conditions;
}

void adopt_conditions(const json& conditions, RecordSettings& settings) {
  json all = settings;
  const json own = conditions_of(settings);
  for (const auto& [name, value] : own.items()) {
    all[name] = conditions.contains(name) ? conditions[name] : value;
  }
  all.get_to(settings);
}

}  // namespace rankwise::check
