#include "failure/evidence/evidence_folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "base/descriptor.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Launch = std::vector<RankRecord>;

constexpr const char* kManifest = "manifest.json";
constexpr const char* kFormat = "rankwise-evidence";
constexpr const char* kDraft = ".draft-";
constexpr int kVersion = 1;
constexpr int kMostRanks = 1 << 20;
constexpr std::array<std::string_view, 4> kEnds{"unknown", "alive", "exited", "signalled"};
constexpr std::array<std::string_view, 5> kKinds{"own", "memory", "comparison", "lost_peer", "timeout"};

void replace_file(const fs::path& file, const json& value) {
  const fs::path draft = file.parent_path() / fmt::format("{}{:x}", kDraft, std::random_device()());
  const std::string what = "cannot write " + file.string();
  const base::Descriptor fd(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd) {
    base::throw_errno(what);
  }
  try {
    base::write_all(fd.get(), value.dump(-1, ' ', false, json::error_handler_t::replace) + "\n", what);
    fs::rename(draft, file);
  } catch (...) {
    ::unlink(draft.c_str());
    throw;
  }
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
                    .story = {.rank = text.at("rank"),
                              .end = named<RankStatus::End>(kEnds, text.at("end")),
                              .status = text.at("status"),
                              .killed_for_memory = text.at("killed_for_memory"),
                              .frozen = text.at("frozen"),
                              .python_stack = text.at("python_stack"),
                              .native_stack = text.at("native_stack"),
                              .last_lines = text.at("last_lines")}};
  if (const json& ended = text.at("ended"); !ended.is_null()) {
    record.story.ended = ended.get<double>();
  }
  if (const json& error = text.at("error"); !error.is_null()) {
    record.story.error = {named<RankError::Kind>(kKinds, error.at("kind")), error.at("text"), error.at("where")};
  }
  if (const auto& [rank, world, job, host] = record.launched; rank < 0 || rank >= world || world > kMostRanks) {
    throw std::out_of_range(fmt::format("there is no rank {} of {}", rank, world));
  }
  return record;
}

// The rank that ran most often tells how many launches there were. Hosts' clocks may differ, so order counts first.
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
  replace_file(folder / kManifest, {{"format", kFormat}, {"version", kVersion}});
}

void begin_evidence(const fs::path& folder) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure) {
    throw base::Error(fmt::format("cannot create the folder {}: {}", folder.string(), failure.message()));
  }
  // Listed before the manifest is looked for: another rank writes it before anything else.
  std::string other;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (const std::string name = entry.path().filename(); !name.starts_with(kDraft)) {
      other = name;
      break;
    }
  }
  if (other.empty()) {
    write_evidence_manifest(folder);
  } else if (!is_evidence_folder(folder)) {
    throw base::Error(
        fmt::format("{} holds other files, such as {}; choose a new or empty folder", folder.string(), other));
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
  const RankStatus& story = record.story;
  const auto& error = story.error;
  replace_file(record.folder / fmt::format("rank-{}.json", record.launched.rank),
               {{"rank", record.launched.rank},
                {"world", record.launched.world},
                {"job", record.launched.job},
                {"host", record.launched.host},
                {"started", record.started},
                {"seen", record.seen},
                {"hung", record.hung},
                {"peak_memory", record.peak_memory},
                {"end", kEnds.at(static_cast<size_t>(story.end))},
                {"status", story.status},
                {"ended", story.ended ? json(*story.ended) : json()},
                {"error", error ? json{{"kind", kKinds.at(static_cast<size_t>(error->kind))},
                                       {"text", error->text},
                                       {"where", error->where}}
                                : json()},
                {"killed_for_memory", story.killed_for_memory},
                {"frozen", story.frozen},
                {"python_stack", story.python_stack},
                {"native_stack", story.native_stack},
                {"last_lines", story.last_lines}});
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
