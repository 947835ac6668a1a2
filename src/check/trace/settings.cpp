#include "check/driver/settings.hpp"

#include <nlohmann/json.hpp>

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json path_or_null(const fs::path& path) { return path.empty() ? json() : json(path.string()); }

}  // namespace

std::string to_text(const RecordSettings& settings) {
  return json{{"out", settings.out.string()},
              {"steps", settings.steps},
              {"noise_seed", settings.noise_seed},
              {"noise_units", settings.noise_units},
              {"norm_error", settings.norm_error ? json(*settings.norm_error) : json()},
              {"baseline", path_or_null(settings.baseline)},
              {"neighbours", settings.neighbours},
              {"include", settings.include},
              {"exclude", settings.exclude},
              {"threads", settings.threads},
              {"keep_dropout", settings.keep_dropout},
              {"same_seed", settings.same_seed},
              {"synchronous", settings.synchronous},
              {"loss_factor", settings.loss_factor},
              {"loss_scale", settings.loss_scale},
              {"spawns", settings.spawns},
              {"eager", settings.eager},
              {"scouting", settings.scouting},
              {"looks_ahead", settings.looks_ahead},
              {"never_trains", settings.never_trains},
              {"unclipped_round", settings.unclipped_round},
              {"replay_file", path_or_null(settings.replay_file)}}
      .dump();
}

}  // namespace rankwise::check
