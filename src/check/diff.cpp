#include "check/diff.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "check/pairing.hpp"
#include "parity/replay.hpp"
#include "tensor/error.hpp"
#include "trace/writer.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

// A rank whose log is missing would look like one that holds nothing, which is a finding.
std::string missing_ranks(const fs::path& folder, const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    std::vector<int> missing;
    for (int rank = 0; rank < run.world; ++rank) {
      if (run.rank(rank) == nullptr) {
        missing.push_back(rank);
      }
    }
    if (!missing.empty()) {
      return fmt::format("{} has no log of {} of {}; copy every host's recording into one folder", folder.string(),
                         describe_ranks(missing), run.world);
    }
  }
  return "";
}

std::string cut_off(const fs::path& folder, const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    if (const auto log = std::ranges::find(run.ranks, false, &RankLog::ended); log != run.ranks.end()) {
      return fmt::format("the log of rank {} in {} is cut off; the runs agree up to there", log->rank, folder.string());
    }
  }
  return "";
}

void require_noise_of(const fs::path& folder, const std::vector<Run>& noise, const fs::path& expected,
                      const std::vector<Run>& reference) {
  if (read_manifest(folder).noise_seed == 0) {
    throw Error(folder.string() + " is no noise run; record the expected run again with --noise SEED");
  }
  // Only the starting point is free of noise. A run of something else would pass for very large noise.
  const auto starts_alike = [](const Run& first, const Run& second) {
    const RankLog* twin = second.rank(first.ranks.front().rank);
    return first.world == second.world && twin != nullptr &&
           std::ranges::all_of(first.ranks.front().tensors, [&](const TensorEvent& event) {
             const TensorEvent* other = twin->find(event.key);
             const bool is_start = event.role == Role::kInitial || (event.role == Role::kInput && event.call == 0);
             return !is_start || event.model < 0 || (other == nullptr ? !twin->ended : other->hash == event.hash);
           });
  };
  if (!std::ranges::equal(noise, reference, starts_alike)) {
    throw Error(fmt::format("{} is no noise run of {}: its ranks, initial weights or first input differ",
                            folder.string(), expected.string()));
  }
}

}  // namespace

Report diff(const fs::path& expected, const fs::path& actual, const std::vector<fs::path>& noise, bool exact) {
  for (const fs::path& folder : {expected, actual}) {
    if (read_manifest(folder).noise_seed != 0) {
      throw Error(folder.string() + " is a noise run; give it with --noise");
    }
  }
  const std::vector<Run> theirs = read_trace(expected);
  const std::vector<Run> mine = read_trace(actual);
  for (const std::string& reason : {missing_ranks(expected, theirs), missing_ranks(actual, mine)}) {
    if (!reason.empty()) {
      return {.verdict = Verdict::kInconclusive, .reason = reason};
    }
  }
  Pairing pairing(theirs, mine);
  for (const fs::path& folder : noise) {
    const std::vector<Run> runs = read_trace(folder);
    require_noise_of(folder, runs, expected, theirs);
    pairing.add_noise(runs);
  }
  Standard standard{.exact = exact, .same_program = read_manifest(expected) == read_manifest(actual)};
  if (const Comparison* comparison = pairing.only()) {
    const Join join = plan_join(*comparison);
    standard.unjoinable =
        join.replay.is_null()
            ? join.obstacle
            : "each rank reads batches of its own, so the runs saw other samples; use rankwise check, "
              "which joins them, or divide the batch size by the world size";
  }
  Report report = pairing.judge(standard).report;
  for (const std::string& reason : {cut_off(expected, theirs), cut_off(actual, mine)}) {
    if (!reason.empty() && report.verdict != Verdict::kMismatch) {
      report.verdict = Verdict::kInconclusive;
      report.reason = reason;
    }
  }
  add_neutralised(theirs, mine, report);
  return report;
}

}  // namespace rankwise
