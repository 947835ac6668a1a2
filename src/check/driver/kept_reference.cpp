#include "check/driver/kept_reference.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.hpp"
#include "check/driver/diff.hpp"
#include "check/driver/runs.hpp"
#include "check/trace/writer.hpp"
#include "process/sandbox/mounts.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// The noise runs of a check lie beside its reference, and those of `record` inside.
std::pair<fs::path, fs::path> folders_of_reference_and_noise(const fs::path& given) {
  const fs::path folder = fs::weakly_canonical(fs::absolute(given));
  const bool is_inside = folder.filename() == run_names::kReference && fs::exists(folder.parent_path() / "noise-1");
  const fs::path outer = is_inside ? folder.parent_path() : folder;
  for (const char* name : {run_names::kReferenceEager, run_names::kReference}) {
    if (fs::exists(outer / name / "manifest.json")) {
      return {outer / name, outer};
    }
  }
  return {folder, folder};
}

void adopt(const Manifest& manifest, const CheckOptions& options, RecordSettings& settings) {
  const std::string name = options.reference_trace;
  const json usual = conditions_of({});
  const json asked = conditions_of(settings);
  for (const auto& [key, value] : asked.items()) {
    if (value != usual.at(key) && manifest.conditions.contains(key) && manifest.conditions[key] != value) {
      throw base::Error(
          fmt::format("{} was recorded with other settings ({} is {}); leave that option out, or record it again", name,
                      key, manifest.conditions[key].dump()));
    }
  }
  if (options.has_own_steps && settings.steps != manifest.steps) {
    throw base::Error(
        fmt::format("{} was recorded for {} steps; leave out --steps, or record it again", name, manifest.steps));
  }
  if (manifest.noise_seed != 0) {
    throw base::Error(name + " is a noise run; name the reference, or the folder that holds both");
  }
  if (manifest.conditions.contains(kIsRestarted)) {
    throw base::Error(
        fmt::format("{} took the ranks' weights after each step, and suits no other run; keep the reference of a "
                    "check with fewer --steps",
                    name));
  }
  adopt_conditions(manifest.conditions, settings);
  settings.steps = manifest.steps;
}

int number_in(const Manifest& manifest, const char* key, int otherwise) {
  return manifest.conditions.contains(key) ? manifest.conditions[key].get<int>() : otherwise;
}

}  // namespace

KeptReference KeptReference::open(const CheckOptions& options, RecordSettings& settings) {
  const auto [folder, of_noise] = folders_of_reference_and_noise(options.reference_trace);
  const Manifest manifest = read_manifest(folder);
  adopt(manifest, options, settings);
  KeptReference kept{.folder = folder, .replayed_ranks = number_in(manifest, kReplayedRanks, 0)};
  const std::vector<Run> reference = read_trace(folder);
  if (const std::string reason = why_incomplete(folder, reference); !reason.empty()) {
    throw base::Error(reason);
  }
  for (const auto& entry : fs::directory_iterator(of_noise)) {
    const std::string name = entry.path().filename();
    if (entry.is_directory() && (name.starts_with("noise") || name.starts_with("probe-"))) {
      std::vector<Run> runs = read_trace(entry.path());
      require_noise_of(entry.path(), runs, folder, reference);
      kept.noise.emplace_back(std::move(runs),
                              std::max(1, std::abs(number_in(read_manifest(entry.path()), kNoiseUnits, 1))));
    }
  }
  return kept;
}

void require_apart(const CheckOptions& options) {
  if (options.reference_trace.empty() || options.out.empty()) {
    return;
  }
  const fs::path out = fs::weakly_canonical(fs::absolute(options.out));
  const fs::path kept = folders_of_reference_and_noise(options.reference_trace).second;
  if (process::is_within(kept, out) || process::is_within(out, kept)) {
    throw base::Error(fmt::format("--out {} would replace or change the reference in {}; choose another folder",
                                  options.out.string(), options.reference_trace.string()));
  }
}

}  // namespace rankwise::check
