#include "failure/links/trials/trial_results.hpp"

#include <nlohmann/json.hpp>

#include "base/json_lines.hpp"

namespace rankwise::failure::trials {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, world, backend, host, device, cpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Damage, kind, sender, wrong, elements, first, expected, actual)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outcome, kind, error, damage, latency_seconds, bytes_per_second)

namespace {

using nlohmann::json;

std::string line_of(const json& event) { return event.dump(-1, ' ', false, json::error_handler_t::replace) + "\n"; }

}  // namespace

std::string identity_line(const Identity& identity) { return line_of({{"identity", identity}}); }

std::string begin_line(size_t trial) { return line_of({{"begin", trial}}); }

std::string outcome_line(size_t trial, const Outcome& outcome) {
  return line_of({{"trial", trial}, {"outcome", outcome}});
}

std::string end_line() { return line_of({{"end", true}}); }

std::filesystem::path journal_path(const std::filesystem::path& folder, int rank) {
  return folder / ("rank-" + std::to_string(rank) + ".jsonl");
}

Journal read_journal(const std::filesystem::path& file) {
  Journal journal;
  if (!std::filesystem::exists(file)) {
    return journal;
  }
  base::read_json_lines(file, [&](const json& event) {
    if (event.contains("identity")) {
      event.at("identity").get_to(journal.identity);
    } else if (event.contains("begin")) {
      journal.unfinished = event.at("begin").get<size_t>();
    } else if (event.contains("outcome")) {
      event.at("outcome").get_to(journal.outcomes[event.at("trial").get<size_t>()]);
      journal.unfinished.reset();
    } else if (event.contains("end")) {
      journal.complete = true;
    }
  });
  return journal;
}

}  // namespace rankwise::failure::trials
