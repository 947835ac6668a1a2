#include "failure/evidence/evidence_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "base/error.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Launch = std::vector<RankRecord>;

constexpr const char* kManifest = "manifest.json";
constexpr const char* kFormat = "rankwise-evidence";
constexpr int kVersion = 1;
constexpr int kMostRanks = 1 << 20;
constexpr std::array<std::string_view, 4> kEnds{"unknown", "alive", "exited", "signalled"};
constexpr std::array<std::string_view, 5> kKinds{"own", "memory", "comparison", "lost_peer", "timeout"};

void write_json(const fs::path& path, const json& value) {
  base::AtomicFile file(path);
  file.append(value.dump(-1, ' ', false, json::error_handler_t::replace) + "\n");
  file.publish();
}

template <typename Take>
auto read_file(const fs::path& file, const Take& take) {
  std::ifstream stream(file);
  if (!stream) {
    base::throw_errno("cannot read " + file.string());
  }
  try {
    return take(json::parse(stream));
  } catch (const base::Error&) {
    throw;
  } catch (const std::exception& failure) {
    throw base::Error(fmt::format("{} is damaged: {}", file.string(), failure.what()));
  }
}

template <typename Enum, size_t Count>
Enum named(const std::array<std::string_view, Count>& names, const std::string& name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    throw std::out_of_range(fmt::format("unknown value \"{}\"", name));
  }
  return static_cast<Enum>(found - names.begin());
}

RankRecord record_from(const json& text) {
  RankRecord record{.launched = {text.at("rank"), text.at("world"), text.at("job"), text.at("host")},
                    .started = text.at("started"),
                    .seen = text.at("seen"),
                    .hung = text.at("hung"),
                    .peak_memory = text.at("peak_memory"),
                    .status = {.rank = text.at("rank"),
                               .end = named<RankStatus::End>(kEnds, text.at("end")),
                               .status = text.at("status"),
                               .killed_for_memory = text.at("killed_for_memory"),
                               .frozen = text.at("frozen"),
                               .python_stack = text.at("python_stack"),
                               .native_stack = text.at("native_stack"),
                               .last_lines = text.at("last_lines")}};
  if (const json& ended = text.at("ended"); !ended.is_null()) {
    record.status.ended = ended.get<double>();
  }
  if (const json& error = text.at("error"); !error.is_null()) {
    record.status.error = {named<RankError::Kind>(kKinds, error.at("kind")), error.at("text"), error.at("where")};
  }
  if (const auto& [rank, world, job, host] = record.launched;
      rank < 0 || rank >= (world == 0 ? kMostRanks : world) || world > kMostRanks) {
    throw std::out_of_range(fmt::format("there is no rank {} of {}", rank, world));
  }
  return record;
}

// The rank with the most records gives the number of launches. Hosts' clocks may differ, so the other ranks' records
// are matched in order first, and by start time second.
std::vector<Launch> launches_of_one_job(const std::map<int, Launch>& by_rank) {
  const Launch& most =
      std::ranges::max_element(by_rank, {}, [](const auto& entry) { return entry.second.size(); })->second;
  std::vector<Launch> launches(most.size());
  for (const auto& [rank, records] : by_rank) {
    size_t first = 0;
    for (size_t i = 0; i < records.size(); ++i) {
      const auto distance = [&, start = records[i].started](const RankRecord& other) {
        return std::abs(other.started - start);
      };
      const auto last = most.end() - static_cast<std::ptrdiff_t>(records.size() - i - 1);
      const auto nearest =
          std::ranges::min_element(most.begin() + static_cast<std::ptrdiff_t>(first), last, {}, distance);
      first = static_cast<size_t>(nearest - most.begin());
      launches[first++].push_back(records[i]);
    }
  }
  return launches;
}

}  // namespace

void write_evidence_manifest(const fs::path& folder) {
  write_json(folder / kManifest, {{"format", kFormat}, {"version", kVersion}});
}

void begin_evidence(const fs::path& folder) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure) {
    throw base::Error(fmt::format("cannot create the folder {}: {}", folder.string(), failure.message()));
  }
  // List the folder before looking for the manifest, because another rank writes the manifest before any other file.
  const auto is_temporary = [](const fs::path& file) {
    return base::AtomicFile::is_temporary(file.filename().string());
  };
  const auto other = std::find_if_not(fs::directory_iterator(folder), fs::directory_iterator(), is_temporary);
  if (other == fs::directory_iterator()) {
    write_evidence_manifest(folder);
  } else if (!is_evidence_folder(folder)) {
    throw base::Error(fmt::format("{} holds other files, such as {}; choose a new or empty folder", folder.string(),
                                  other->path().filename().string()));
  }
}

bool is_evidence_folder(const fs::path& path) {
  const fs::path file = path / kManifest;
  std::error_code absent;
  return fs::is_regular_file(file, absent) && read_file(file, [&](const json& text) {
           if (!text.contains("format") || text.at("format") != kFormat) {
             return false;
           }
           if (const int version = text.at("version"); version != kVersion) {
             throw base::Error(fmt::format("{} has version {}, and this Rankwise reads version {}", file.string(),
                                           version, kVersion));
           }
           return true;
         });
}

void write_rank_record(const RankRecord& record) {
  const RankStatus& status = record.status;
  const auto& error = status.error;
  write_json(record.folder / fmt::format("rank-{}.json", record.launched.rank),
             {{"rank", record.launched.rank},
              {"world", record.launched.world},
              {"job", record.launched.job},
              {"host", record.launched.host},
              {"started", record.started},
              {"seen", record.seen},
              {"hung", record.hung},
              {"peak_memory", record.peak_memory},
              {"end", kEnds.at(static_cast<size_t>(status.end))},
              {"status", status.status},
              {"ended", status.ended ? json(*status.ended) : json()},
              {"error", error ? json{{"kind", kKinds.at(static_cast<size_t>(error->kind))},
                                     {"text", error->text},
                                     {"where", error->where}}
                              : json()},
              {"killed_for_memory", status.killed_for_memory},
              {"frozen", status.frozen},
              {"python_stack", status.python_stack},
              {"native_stack", status.native_stack},
              {"last_lines", status.last_lines}});
}

std::vector<RankRecord> read_rank_records(const fs::path& folder) {
  std::vector<RankRecord> records;
  for (const auto& subfolder : fs::directory_iterator(folder)) {
    if (!subfolder.is_directory()) {
      continue;
    }
    for (const auto& entry : fs::directory_iterator(subfolder)) {
      if (const std::string name = entry.path().filename(); name.starts_with("rank-") && name.ends_with(".json")) {
        records.push_back(read_file(entry.path(), record_from));
        records.back().folder = subfolder;
      }
    }
  }
  return records;
}

std::vector<Launch> launches_among(std::vector<RankRecord> records) {
  std::ranges::sort(records, {}, [](const RankRecord& record) { return std::pair(record.started, -record.seen); });
  std::map<std::pair<std::string, int>, std::map<int, Launch>> jobs;
  for (RankRecord& record : records) {
    Launch& earlier = jobs[{record.launched.job, record.launched.world}][record.launched.rank];
    if (earlier.empty() || earlier.back().started != record.started) {
      earlier.push_back(std::move(record));
    }
  }
  std::vector<Launch> launches;
  for (const auto& [name, by_rank] : jobs) {
    std::ranges::move(launches_of_one_job(by_rank), std::back_inserter(launches));
  }
  std::ranges::stable_sort(launches, {}, [](const Launch& launch) { return launch.front().started; });
  return launches;
}

}  // namespace rankwise::failure
