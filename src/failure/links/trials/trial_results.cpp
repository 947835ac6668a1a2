#include "failure/links/trials/trial_results.hpp"

#include <nlohmann/json.hpp>

#include "base/json_lines.hpp"

namespace rankwise::failure {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankIdentity, world, backend, host, device, cpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Damage, kind, sender, wrong, elements, first, expected, actual)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrialOutcome, kind, error, damage, latency_seconds, bytes_per_second)

namespace {

using nlohmann::json;

std::string line_of(const json& event) { return event.dump(-1, ' ', false, json::error_handler_t::replace) + "\n"; }

}  // namespace

std::string identity_line(const RankIdentity& identity) { return line_of({{"identity", identity}}); }

std::string begin_line(size_t trial) { return line_of({{"begin", trial}}); }

std::string outcome_line(size_t trial, const TrialOutcome& outcome) {
  return line_of({{"trial", trial}, {"outcome", outcome}});
}

std::string end_line() { return line_of({{"end", true}}); }

std::filesystem::path results_path(const std::filesystem::path& folder, int rank) {
  return folder / ("rank-" + std::to_string(rank) + ".jsonl");
}

RankResults read_results(const std::filesystem::path& file) {
  RankResults of_rank;
  if (!std::filesystem::exists(file)) {
    return of_rank;
  }
  base::read_json_lines(file, [&](const json& event) {
    if (event.contains("identity")) {
      event.at("identity").get_to(of_rank.identity);
    } else if (event.contains("begin")) {
      of_rank.unfinished = event.at("begin").get<size_t>();
    } else if (event.contains("outcome")) {
      event.at("outcome").get_to(of_rank.outcomes[event.at("trial").get<size_t>()]);
      of_rank.unfinished.reset();
    } else if (event.contains("end")) {
      of_rank.complete = true;
    }
  });
  return of_rank;
}

}  // namespace rankwise::failure
