#include "check/trace/writer.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/clock.hpp"
#include "base/describe_bytes.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kTraceVersion = 2;
constexpr const char* kFormat = "rankwise-trace";
constexpr const char* kManifest = "manifest.json";
constexpr const char* kTemporaryPrefix = ".manifest-";

std::string line_of(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace) + "\n"; }

base::Descriptor create(const fs::path& file) {
  return base::Descriptor(::open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666));
}

// Ranks on several hosts may write the manifest at once. They write the same text, and a rename is atomic.
void write_manifest(const fs::path& folder, const Manifest& manifest) {
  const fs::path temporary = folder / fmt::format("{}{:x}", kTemporaryPrefix, std::random_device()());
  const base::Descriptor fd = create(temporary);
  if (!fd) {
    base::throw_errno("cannot write to " + folder.string());
  }
  try {
    const json text{
        {"format", kFormat},       {"version", kTraceVersion},          {"command", manifest.command},
        {"steps", manifest.steps}, {"noise_seed", manifest.noise_seed}, {"conditions", manifest.conditions}};
    base::write_all(fd.get(), line_of(text), "cannot write to " + folder.string());
    fs::rename(temporary, folder / kManifest);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

}  // namespace

void begin_trace(const fs::path& folder, const Manifest& manifest) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw base::Error(fmt::format("cannot create the folder {}: {}", folder.string(), error.message()));
  }
  // List the files before looking for the manifest: any file of another rank is then sure to have a manifest beside it.
  fs::path other;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with(kTemporaryPrefix)) {
      other = entry.path().filename();
    }
  }
  if (fs::exists(folder / kManifest)) {
    const Manifest found = read_manifest(folder);
    if (found.steps != manifest.steps || found.noise_seed != manifest.noise_seed) {
      throw base::Error(folder.string() + " already holds a recording with other settings; choose a new folder");
    }
  } else if (other.empty()) {
    write_manifest(folder, manifest);
  } else {
    throw base::Error(
        fmt::format("{} holds other files, such as {}; choose a new or empty folder", folder.string(), other.string()));
  }
  fs::create_directory(folder / "tensors");
}

Manifest read_manifest(const fs::path& folder) {
  const fs::path file = folder / kManifest;
  std::ifstream stream(file);
  if (!stream) {
    base::throw_errno(fmt::format("{} is not a recorded run: cannot read {}", folder.string(), file.string()));
  }
  try {
    const json text = json::parse(stream);
    if (text.at("format") != kFormat) {
      throw base::Error(file.string() + " is not the manifest of a Rankwise trace");
    }
    if (const int version = text.at("version"); version < 1 || version > kTraceVersion) {
      throw base::Error(fmt::format("{} has trace version {}, and this Rankwise reads up to {}; upgrade it",
                                    file.string(), version, kTraceVersion));
    }
    return {.command = text.at("command"),
            .steps = text.at("steps"),
            .noise_seed = text.at("noise_seed"),
            .conditions = text.value("conditions", json())};
  } catch (const json::exception& error) {
    throw base::Error(fmt::format("{} is not the manifest of a Rankwise trace: {}", file.string(), error.what()));
  }
}

std::string log_name(int rank, int world, int job) {
  return fmt::format("rank-{}-of-{}{}.jsonl", rank, world, job == 0 ? "" : fmt::format(".{}", job));
}

void require_space(const fs::path& folder, std::uintmax_t bytes) {
  if (const std::uintmax_t free = fs::space(folder).available; free < bytes) {
    throw base::Error(fmt::format(
        "too little disk space in {}: the recording needs about {} and {} is free; choose another --out, or record "
        "less with --steps, --include or --exclude",
        folder.string(), base::describe_bytes(bytes), base::describe_bytes(free)));
  }
}

EventLog::EventLog(const fs::path& folder, int rank, int world) {
  int job = 0;
  for (;; ++job) {
    file_ = folder / log_name(rank, world, job);
    fd_ = create(file_);
    if (fd_) {
      break;
    }
    if (errno != EEXIST) {
      base::throw_errno("cannot create " + file_.string());
    }
  }
  append({{"event", "start"}, {"rank", rank}, {"world", world}, {"job", job}, {"time", base::unix_seconds()}});
}

void EventLog::append(const json& event) {
  base::write_all(fd_.get(), line_of(event), "cannot write " + file_.string());
}

}  // namespace rankwise::check
