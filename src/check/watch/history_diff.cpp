#include "check/watch/history_diff.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "base/error.hpp"
#include "check/steps/step_log.hpp"
#include "failure/evidence/evidence_folder.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using report::Phase;

std::map<WatchedRankId, fs::path> histories_in(const fs::path& folder) {
  std::map<WatchedRankId, fs::path> files;
  const auto launches = failure::launches_among(failure::read_rank_records(folder));
  for (const failure::RankRecord& record : launches.empty() ? std::vector<failure::RankRecord>{} : launches.back()) {
    for (const auto& entry : fs::directory_iterator(record.folder)) {
      if (const auto id =
              entry.path().extension() == kHistoryExtension ? WatchedRankId::of(entry.path()) : std::nullopt) {
        files[*id] = entry.path();
      }
    }
  }
  if (files.empty()) {
    throw base::Error(folder.string() + " has no optimizer step; record a Python program that trains, with --watch");
  }
  return files;
}

struct Difference {
  std::int64_t step = 0;
  std::int64_t last_equal = -1;
  Phase phase = Phase::kInit;
  size_t position = 0;  ///< In the step.
  std::string name;
  bool is_absent = false;

  [[nodiscard]] auto order() const { return std::tuple(step, phase, position); }
};

struct RankComparison {
  std::optional<Difference> first;
  std::int64_t tensors = 0;
  std::int64_t steps = 0;
  std::int64_t last_step = -1;
  bool has_equal_ends = false;
};

std::optional<Difference> first_in_step(const History& expected, const HistoryStep& usual, const History& actual,
                                        const HistoryStep& step) {
  for (size_t i = 0; i < std::max(usual.names.size(), step.names.size()); ++i) {
    const HistoryName* own = i < step.names.size() ? &actual.names[step.names[i]] : nullptr;
    const HistoryName* other = i < usual.names.size() ? &expected.names[usual.names[i]] : nullptr;
    const bool is_absent = own == nullptr || other == nullptr || *own != *other;
    if (is_absent || step.digests[i] != usual.digests[i]) {
      const HistoryName& name = other == nullptr || (own != nullptr && own->first < other->first) ? *own : *other;
      return Difference{
          .step = step.step, .phase = name.first, .position = i, .name = name.second, .is_absent = is_absent};
    }
  }
  return std::nullopt;
}

RankComparison compare_rank(const History& expected, const History& actual) {
  std::map<std::pair<std::string_view, std::int64_t>, const HistoryStep*> by_step;
  std::ranges::for_each(expected.steps, [&](const HistoryStep& step) { by_step[{step.optimizer, step.step}] = &step; });
  RankComparison result{.has_equal_ends = expected.steps.size() == actual.steps.size()};
  for (auto step = actual.steps.begin(); step != actual.steps.end() && !result.first; ++step) {
    if (const auto usual = by_step.find({step->optimizer, step->step}); usual != by_step.end()) {
      if (result.first = first_in_step(expected, *usual->second, actual, *step); result.first) {
        result.first->last_equal = result.last_step;
      }
      result.tensors += std::ssize(step->names);
      result.steps += step->step > result.last_step ? 1 : 0;
      result.last_step = std::max(result.last_step, step->step);
    }
  }
  return result;
}

report::Finding describe(const Difference& first, std::vector<int> ranks) {
  // A weight is read as a step begins, so the last one's update, or what followed it, has made it.
  const bool is_update = first.phase == Phase::kInit && first.step > 0;
  report::Finding finding{.cause = report::Cause::kBits,
                          .ranks = std::move(ranks),
                          .step = static_cast<int>(first.step),
                          .phase = is_update ? Phase::kUpdate : first.phase,
                          .name = first.name,
                          .summary = first.is_absent ? "only one of the jobs has it at this point"
                                                     : (is_update ? "it has other bits as this step begins"
                                                                  : "it has other bits, and all before it are equal")};
  if (first.last_equal + 1 < first.step) {
    finding.details.push_back(
        {"since", fmt::format("step {} is the last one before it that both histories keep", first.last_equal)});
  }
  finding.details.push_back(
      {"advice", "the histories hold no values; to tell rounding from a fault, record these steps without --watch"});
  return finding;
}

}  // namespace

report::Report diff_histories(const fs::path& expected, const fs::path& actual) {
  const std::map<WatchedRankId, fs::path> usual = histories_in(expected);
  const std::map<WatchedRankId, fs::path> own = histories_in(actual);
  report::Report report{.basis = report::Basis::kRepeat};
  if (!std::ranges::equal(usual | std::views::keys, own | std::views::keys)) {
    report.reason = fmt::format(
        "the jobs have steps of {} and of {} ranks; watched jobs can be compared only in one layout, and rankwise "
        "check compares others",
        usual.size(), own.size());
    return report;
  }
  std::map<WatchedRankId, RankComparison> ranks;
  std::optional<std::pair<int, Difference>> first;
  for (const auto& [id, file] : own) {
    const RankComparison& rank = ranks[id] = compare_rank(read_history(usual.at(id)), read_history(file));
    report.compared += rank.tensors;
    if (rank.first &&
        (!first || std::pair(id.job, rank.first->order()) < std::pair(first->first, first->second.order()))) {
      first = {id.job, *rank.first};
    }
  }
  const RankComparison least = std::ranges::min(ranks | std::views::values, {}, &RankComparison::steps);
  report.subject =
      fmt::format("{} ranks of two watched jobs, {} steps up to step {}", own.size(), least.steps, least.last_step);
  if (first) {
    std::vector<int> differing;
    for (const auto& [id, rank] : ranks) {
      if (id.job == first->first && rank.first && rank.first->order() == first->second.order()) {
        differing.push_back(id.rank);
      }
    }
    report.verdict = report::Verdict::kMismatch;
    report.findings = {describe(first->second, differing)};
  } else if (least.steps == 0) {
    report.reason = "the jobs have no step in common: their optimizers hold other parameters";
  } else if (std::ssize(own) < own.begin()->first.world) {
    report.reason =
        fmt::format("only {} of {} ranks have a history, and those agree; copy every host's evidence into one folder",
                    own.size(), own.begin()->first.world);
  } else {
    report.verdict = report::Verdict::kIdentical;
    const bool has_equal_ends = std::ranges::all_of(ranks | std::views::values, &RankComparison::has_equal_ends);
    report.unchecked.push_back({has_equal_ends ? "the last update" : fmt::format("all after step {}", least.last_step),
                                has_equal_ends ? "weights are read as a step begins" : "one job is shorter"});
  }
  return report;
}

}  // namespace rankwise::check
