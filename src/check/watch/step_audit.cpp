#include "check/watch/step_audit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

namespace rankwise::check {
namespace {

// An optimizer may be on only some ranks, as in a pipeline. The others get this long to show that they have it too.
constexpr std::chrono::seconds kJoining{10};
constexpr size_t kMostWaitingTensors = 1 << 18;
constexpr size_t kMostOptimizers = 4096;

}  // namespace

void StepAudit::add(const WatchedRankId& id, StepRecord record) {
  if (!record.failure.empty()) {
    results_.unchecked.push_back(
        {fmt::format("the steps of rank {} from {} on", id.rank, record.step), record.failure});
  } else if (record.optimizer.empty()) {
    unfinished_.number = record.step;
    unfinished_.ranks[id.rank] = std::move(record);
  } else if (Optimizer& optimizer = optimizers_[{id.world, id.job, record.optimizer}]; record.step >= optimizer.next) {
    optimizer.world = id.world;
    optimizer.latest[id.rank] = record.step;
    WatchedStep& step = optimizer.waiting[record.step];
    step.number = record.step;
    step.ranks[id.rank] = std::move(record);
  } else {
    optimizer.latest[id.rank] = record.step;
  }
}

void StepAudit::judge(Optimizer& optimizer, bool is_last) {
  const bool has_all_ranks = std::ssize(optimizer.latest) == optimizer.world ||
                             std::chrono::steady_clock::now() > optimizer.first_seen + kJoining;
  while (!optimizer.waiting.empty() && results_.faults.empty()) {
    WatchedStep& step = optimizer.waiting.begin()->second;
    const size_t waiting = optimizer.waiting.size() * step.ranks.size() * step.ranks.begin()->second.tensors.size();
    const bool is_ready = has_all_ranks && std::ranges::min(optimizer.latest | std::views::values) >= step.number;
    if (!is_ready && !is_last && (waiting < kMostWaitingTensors || optimizer.waiting.size() < 4)) {
      return;
    }
    step.is_complete = step.ranks.size() == optimizer.latest.size();
    const std::vector<RankTensors> tensors = step.tensors();
    optimizer.non_finite.apply(step, results_);
    optimizer.copies.apply(step, tensors, results_);
    optimizer.sums.apply(step, tensors, results_);
    missed_ += step.number - optimizer.next;
    optimizer.next = step.number + 1;
    steps_ = std::max(steps_, ++optimizer.judged);
    optimizer.waiting.erase(optimizer.waiting.begin());
  }
}

bool StepAudit::poll(const Folders& folders) {
  const bool has_read =
      results_.faults.empty() &&
      reader_.read(folders, [&](const WatchedRankId& id, StepRecord record) { add(id, std::move(record)); });
  std::ranges::for_each(optimizers_, [&](auto& entry) { judge(entry.second, false); });
  // A program may make an optimizer for each task or trial.
  while (optimizers_.size() > kMostOptimizers) {
    optimizers_.erase(std::ranges::min_element(
        optimizers_, {}, [](const auto& entry) { return std::pair(entry.second.judged, entry.second.first_seen); }));
  }
  report::remove_repeats(results_.unchecked);
  std::ranges::stable_sort(results_.faults, {},
                           [](const report::Finding& each) { return std::pair(each.step, each.phase); });
  return has_read;
}

void StepAudit::conclude(const Folders& folders, bool has_failed) {
  while (poll(folders)) {
  }
  std::ranges::for_each(optimizers_, [&](auto& entry) { judge(entry.second, true); });
  for (Optimizer& optimizer : optimizers_ | std::views::values) {
    if (results_.faults.empty()) {
      optimizer.non_finite.conclude(results_);
    }
    if (results_.faults.empty() && optimizer.world > 1 && !optimizer.sums.has_checked()) {
      results_.unchecked.push_back(
          optimizer.latest.size() == 1
              ? report::Unchecked{"the copies and sums of an optimizer",
                                  "only one rank has it, or the model has been in join()"}
              : report::Unchecked{
                    "the sums of an optimizer's gradients",
                    "a pipeline, a hook or tensor parallelism hides the ranks' own, or the ranks share none"});
    }
  }
  if (const auto origin = has_failed && results_.faults.empty() ? find_first_nan(unfinished_) : std::nullopt) {
    results_.faults.push_back(*origin);
  }
  if (missed_ > 0) {
    results_.unchecked.push_back(
        {fmt::format("{} steps", missed_), "they had left the ranks' logs before they were read"});
  }
  poll({});
}

}  // namespace rankwise::check
