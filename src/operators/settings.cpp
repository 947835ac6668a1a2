#include "operators/settings.hpp"

#include <nlohmann/json.hpp>

namespace rankwise::operators {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Settings, folder, judges_every_call, keeps_reproducers, device, steps, traced_step)

std::string to_text(const Settings& settings) { return nlohmann::json(settings).dump(); }

Settings parse_settings(const std::string& text) { return nlohmann::json::parse(text).get<Settings>(); }

}  // namespace rankwise::operators
