#include <utility>

#include "check/align/tuning.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

report::Finding repeated_order(const Run& run, const RankLog& log, int iteration, std::string name,
                               const char* advice) {
  return {.cause = Cause::kData,
          .ranks = run.rank_numbers(),
          .step = log.step_of(iteration),
          .phase = Phase::kInput,
          .name = std::move(name),
          .summary = "it shuffles, but an epoch has the order of the last",
          .details = {{"advice", advice}}};
}

std::optional<report::Finding> find_in_loaders(const Run& run, const RankLog& log) {
  // The program's own line for each site that is trained on. A site may lie in a framework's wrapper.
  std::map<std::string, std::string> trained{
      {log.detail_of(facts::kFixedShuffle), log.detail_of(facts::kFixedShuffle)}};
  const auto site_of = [](const std::string& id) { return id.substr(0, id.rfind('#')); };
  for (const TensorEvent* epoch : log.with_role(Role::kEpoch)) {
    trained[site_of(epoch->name)] = epoch->slot.empty() ? site_of(epoch->name) : epoch->slot;
  }
  std::map<std::string, std::string> contents;
  for (const TensorEvent* event : log.with_role(Role::kBatch)) {
    contents[event->name] += event->hash;
  }
  // By site: the first batch of the last epoch, and whether that epoch was read to its end.
  std::map<std::string, std::pair<const BatchEvent*, bool>> last;
  for (const BatchEvent& batch : log.batches) {
    auto& [first, has_ended] = last[site_of(batch.id)];
    if (batch.rows == 0 || !batch.id.ends_with("/0")) {
      has_ended |= batch.rows == 0 || batch.id.ends_with("/" + std::to_string(batch.length - 1));
      continue;
    }
    if (first != nullptr && has_ended && batch.shuffles && batch.length > 1 && trained.contains(site_of(batch.id))) {
      const bool has_same_seed = batch.sampler && first->sampler && batch.sampler->seed == first->sampler->seed;
      const bool has_same_samples = !contents[batch.id].empty() && contents[batch.id] == contents[first->id];
      // Augmentation changes the samples, and a small batch may come first again by chance.
      if (batch.sampler ? has_same_seed && (has_same_samples || batch.random)
                        : has_same_samples && batch.rows >= tuning::kMinFaultySamples) {
        return repeated_order(run, log, batch.iteration, "the loader at " + trained[site_of(batch.id)],
                              batch.sampler ? "call sampler.set_epoch(epoch) before each epoch"
                                            : "do not give its generator the same seed again for each epoch");
      }
    }
    first = &batch;
    has_ended = false;
  }
  return std::nullopt;
}

std::optional<report::Finding> find_in_permutations(const Run& run, const RankLog& log) {
  std::map<std::string, const TensorEvent*> last;
  for (const TensorEvent* draw : log.with_role(Role::kDraw)) {
    if (draw->call >= 0 || draw->name.find("(randperm)") == std::string::npos ||
        tensor::numel_of(draw->shape) < tuning::kMinElementsForProof) {
      continue;
    }
    // A split of the dataset is rightly drawn the same each time, but then another line shuffles.
    if (const TensorEvent* before = std::exchange(last[draw->name], draw);
        before != nullptr && before->hash == draw->hash && draw->iteration > before->iteration && last.size() == 1 &&
        log.batches.empty()) {
      return repeated_order(run, log, draw->iteration + 1, "the draw at " + draw->name.substr(0, draw->name.find(' ')),
                            "add the epoch to its seed, or seed it only once");
    }
  }
  return std::nullopt;
}

}  // namespace

void check_epoch_order(const Run& run, RuleResults& results) {
  for (const auto find : {find_in_loaders, find_in_permutations}) {
    if (std::optional<report::Finding> warning = find(run, run.ranks.front())) {
      results.warnings.push_back(std::move(*warning));
    }
  }
}

}  // namespace rankwise::check
