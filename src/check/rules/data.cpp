#include <fmt/format.h>

#include <algorithm>

#include "check/align/slices.hpp"
#include "check/align/tuning.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using Warning = std::optional<report::Finding>;

/// One training loader on one rank.
struct Loader {
  int rank = 0;
  std::string line;           ///< Where the program itself begins to read it.
  bool has_own_seed = false;  ///< It may have generated a dataset of its own.
  const BatchEvent* first = nullptr;
  std::string first_samples;          ///< The hash of what its collate_fn was first given, if that was kept.
  SliceHashes inputs;                 ///< Digests of the largest field of the first samples of its epoch.
  SliceHashes labels;                 ///< Digests of their other fields.
  std::vector<SliceHashes> batches;   ///< Digests of the samples that its first iterator has given.
  std::vector<SliceHashes> restarts;  ///< The same for its later iterators, if the first gave just one batch.

  [[nodiscard]] SliceHashes samples() const {
    SliceHashes both;
    std::ranges::transform(inputs, labels, std::back_inserter(both), [](auto a, auto b) { return a ^ (b << 11U); });
    return both;
  }
};

// Empty unless the largest tensor of the batch has one row for each sample.
SliceHashes samples_in(const Run& run, const RankLog& log, const BatchEvent& batch) {
  const TensorEvent* largest = nullptr;
  for (const TensorEvent* event : log.with_role(Role::kBatch)) {
    if (event->name == batch.id &&
        (largest == nullptr || tensor::numel_of(event->shape) > tensor::numel_of(largest->shape))) {
      largest = event;
    }
  }
  const bool has_rows = largest != nullptr && largest->shape.size() > 1 && largest->shape[0] == batch.rows;
  return has_rows ? hash_slices(run.open(*largest), 0) : SliceHashes{};
}

Loader read_loader(const Run& run, const RankLog& log, const TensorEvent& epoch) {
  Loader loader{.rank = log.rank, .line = epoch.slot, .has_own_seed = run.seeds_differ()};
  const tensor::Tensor digests = run.open(epoch);
  for (std::int64_t i = 0; i + 1 < digests.numel(); i += 2) {
    loader.inputs.push_back(static_cast<std::uint64_t>(digests.at(i)));
    loader.labels.push_back(static_cast<std::uint64_t>(digests.at(i + 1)));
  }
  for (const TensorEvent* samples : log.with_role(Role::kSamples)) {
    loader.first_samples = samples->name == epoch.name + "/0" ? samples->hash : loader.first_samples;
  }
  const std::string site = epoch.name.substr(0, epoch.name.rfind('#') + 1);
  for (const BatchEvent& batch : log.batches) {
    if (batch.iterator() == epoch.name) {
      loader.first = loader.first == nullptr ? &batch : loader.first;
      loader.batches.push_back(batch.rows > 0 ? samples_in(run, log, batch) : SliceHashes{});
    } else if (batch.id.starts_with(site) && loader.batches.size() == 1) {
      loader.restarts.push_back(samples_in(run, log, batch));
    }
  }
  return loader;
}

// By the loader's place in the program, one for each data group.
std::map<std::string, std::vector<Loader>> training_loaders(const Run& run) {
  const std::vector<int> groups = run.data_groups();
  std::set<std::pair<std::string, int>> seen;
  std::map<std::string, std::vector<Loader>> loaders;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent* epoch : log.with_role(Role::kEpoch)) {
      const std::string site = epoch->name.substr(0, epoch->name.rfind('#'));
      if (Loader loader = read_loader(run, log, *epoch);
          loader.first != nullptr && seen.emplace(site, groups[&log - run.ranks.data()]).second) {
        loaders[site].push_back(std::move(loader));
      }
    }
  }
  return loaders;
}

std::int64_t count_repeats(const SliceHashes& samples) { return std::ssize(samples) - count_distinct(samples); }

std::int64_t count_shared(const SliceHashes& samples, const SliceHashes& others) {
  const std::set<std::uint64_t> known(others.begin(), others.end());
  return std::ranges::count_if(samples, [&](std::uint64_t sample) { return known.contains(sample); });
}

bool are_many(std::int64_t count, size_t of) {
  return count >= tuning::kMinFaultySamples &&
         static_cast<double>(count) >= tuning::kFaultyFraction * static_cast<double>(of);
}

SliceHashes all_of_batches(const std::vector<SliceHashes>& batches) {
  SliceHashes all;
  std::ranges::for_each(batches, [&](const SliceHashes& batch) { all.insert(all.end(), batch.begin(), batch.end()); });
  return all;
}

Warning data_warning(std::string summary, std::vector<int> ranks, const char* advice) {
  return report::Finding{.cause = Cause::kData,
                         .ranks = std::move(ranks),
                         .step = 0,
                         .phase = Phase::kInput,
                         .summary = std::move(summary),
                         .details = {{"advice", advice}}};
}

// Each of the find_ functions takes one loader of every data group, and that of one process or null.

Warning find_overlap(const std::vector<Loader>& loaders, const Loader* alone) {
  const auto samples_of = [](const Loader& loader) {
    return loader.first->length < 0 ? all_of_batches(loader.batches) : loader.samples();
  };
  for (auto later = loaders.begin(); later != loaders.end(); ++later) {
    const SliceHashes samples = samples_of(*later);
    for (auto earlier = loaders.begin(); earlier != later; ++earlier) {
      // Under context parallelism, ranks read the same samples at the same time, and keep other parts of them.
      if (!later->first_samples.empty() && later->first_samples == earlier->first_samples) {
        continue;
      }
      const std::int64_t repeats = count_repeats(samples) + count_repeats(samples_of(*earlier)) +
                                   (alone == nullptr ? 0 : count_repeats(samples_of(*alone)));
      // A sampler pads an epoch with samples from its start, so that all ranks have as many.
      const std::int64_t shared = count_shared(samples, samples_of(*earlier));
      if (shared > std::ssize(loaders) + (tuning::kOverlapOverRepeats * repeats) &&
          shared >= tuning::kMinFaultySamples) {
        return data_warning(
            fmt::format("{} of {} samples of rank {}'s epoch are in rank {}'s too", shared, samples.size(), later->rank,
                        earlier->rank),
            {earlier->rank, later->rank},
            "build, split and shuffle the dataset from one seed on all ranks, and then give each rank its part");
      }
    }
  }
  return std::nullopt;
}

Warning find_other_labels(const std::vector<Loader>& loaders, const Loader* alone) {
  if (alone == nullptr) {
    return std::nullopt;
  }
  std::map<std::uint64_t, std::set<std::uint64_t>> labels_of;
  for (size_t i = 0; i < alone->inputs.size(); ++i) {
    labels_of[alone->inputs[i]].insert(alone->labels[i]);
  }
  std::vector<int> ranks;
  std::string summary;
  for (const Loader& loader : loaders) {
    SliceHashes wrong;
    size_t found = 0;
    for (size_t i = 0; i < loader.inputs.size(); ++i) {
      if (const auto known = labels_of.find(loader.inputs[i]); known != labels_of.end() && known->second.size() == 1) {
        ++found;
        if (!known->second.contains(loader.labels[i])) {
          wrong.push_back(loader.labels[i]);
        }
      }
    }
    // A field with values that one process never has is no other sample's label.
    if (are_many(count_shared(wrong, alone->labels), found)) {
      ranks.push_back(loader.rank);
      summary = summary.empty() ? fmt::format("{} of {} inputs on rank {} have other labels than in one process",
                                              wrong.size(), found, loader.rank)
                                : summary;
    }
  }
  return ranks.empty() ? std::nullopt
                       : data_warning(summary, ranks,
                                      "split inputs and labels in one way, and number the classes alike on all ranks");
}

// A DistributedSampler takes for granted that all ranks have one dataset.
Warning find_other_dataset(const std::vector<Loader>& loaders, const Loader* alone) {
  std::vector<int> ranks;
  for (const Loader& loader : loaders) {
    const bool is_scanned = alone != nullptr && loader.inputs.size() >= tuning::kMinFaultySamples &&
                            std::ssize(alone->inputs) > (alone->first->length - 1) * alone->first->rows;
    if (is_scanned && loader.first->sampler && loader.first->sampler->replicas > 1 && !loader.has_own_seed &&
        count_shared(loader.inputs, alone->inputs) == 0) {
      ranks.push_back(loader.rank);
    }
  }
  return ranks.empty() ? std::nullopt
                       : data_warning("none of the samples of its epoch is one that one process has", ranks,
                                      "build and transform the dataset alike on all ranks");
}

Warning find_missing(const std::vector<Loader>& loaders, const Loader* alone) {
  std::int64_t on_ranks = 0;
  std::int64_t in_step = 0;
  for (const Loader& loader : loaders) {
    on_ranks += loader.first->length * loader.first->rows;
    in_step += loader.first->rows;
  }
  const std::int64_t whole = alone == nullptr ? 0 : (alone->first->length - 1) * alone->first->rows;
  if (on_ranks <= 0 || !are_many(whole - on_ranks - in_step, static_cast<size_t>(std::max<std::int64_t>(whole, 0)))) {
    return std::nullopt;
  }
  return data_warning(fmt::format("an epoch has about {} samples on all ranks together, and {} in one process",
                                  on_ranks, whole + alone->first->rows),
                      {}, "the data seems to be split twice, as by a DistributedSampler and then by a framework");
}

Warning find_repeats(const std::vector<Loader>& loaders, const Loader* /*alone*/) {
  for (const Loader& loader : loaders) {
    const std::vector<SliceHashes>& batches = loader.batches;
    const auto is_first_again = [&](const SliceHashes& batch) {
      return batch == batches[0] && count_repeats(batch) == 0;
    };
    if (batches[0].empty()) {
      continue;
    }
    // A dataset of dummy values has one batch in every turn.
    const bool has_others = loader.first->length < 0 || !std::ranges::all_of(batches, is_first_again);
    if (has_others && loader.first->workers > 1 && batches.size() > 1 && count_repeats(batches[0]) == 0 &&
        count_shared(batches[1], batches[0]) == std::ssize(batches[1]) && !batches[1].empty()) {
      return data_warning("each of its workers yields the same samples", {loader.rank},
                          "split an IterableDataset, or seed a dataset's own generator, by get_worker_info()");
    }
    if (loader.first->length != 1 && !loader.restarts.empty() && std::ranges::all_of(loader.restarts, is_first_again)) {
      return data_warning("it is started anew for each step, and gives the same batch each time", {loader.rank},
                          "keep one iterator for the whole epoch");
    }
  }
  return std::nullopt;
}

// With no loader: a batch that one rank trains on, and another rank in another step, though nothing is drawn.
Warning find_batch_in_other_step(const Run& run) {
  std::map<std::string, std::pair<int, int>> first_use;
  std::vector<RecordedTensor> inputs;
  for (const RankLog& log : run.ranks) {
    std::ranges::for_each(log.data_inputs(), [&](const TensorEvent* input) { inputs.push_back({&run, &log, input}); });
    if (!log.batches.empty() || log.trained_passes.empty() || log.facts.contains(facts::kDrawsData)) {
      return std::nullopt;
    }
  }
  std::ranges::stable_sort(inputs, {}, [](const RecordedTensor& input) { return input.event->iteration; });
  std::map<std::string, std::set<int>> ranks_in_step;
  for (const auto& [owner, log, input] : inputs) {
    ranks_in_step[fmt::format("{}/{}", input->iteration, input->hash)].insert(log->rank);
  }
  for (const auto& [owner, log, input] : inputs) {
    const auto [rank, iteration] = first_use.try_emplace(input->hash, log->rank, input->iteration).first->second;
    if (iteration + 1 == input->iteration &&
        !ranks_in_step[fmt::format("{}/{}", iteration, input->hash)].contains(log->rank) && input->shape.size() > 1 &&
        count_distinct(hash_slices(run.open(*input), 0)) == input->shape[0] &&
        tensor::numel_of(input->shape) >= tuning::kMinElementsForProof) {
      report::Finding warning =
          finding_in(*log, *input, Phase::kInput, Cause::kData,
                     fmt::format("it is the batch that rank {} had in the step before", rank), {log->rank});
      warning.details.push_back({"advice", "advance each rank's position by the global batch, not by its own"});
      return warning;
    }
  }
  return std::nullopt;
}

}  // namespace

void check_data(const Run& run, const Run* alone, RuleResults& results) {
  const auto expected = alone == nullptr ? decltype(training_loaders(run)){} : training_loaders(*alone);
  for (const auto& [site, loaders] : training_loaders(run)) {
    const Loader* single =
        expected.contains(site) && expected.at(site).size() == 1 ? expected.at(site).data() : nullptr;
    if (loaders.size() > 1 && loaders[0].inputs.empty()) {
      results.unchecked.push_back(
          {"the epoch of the loader at " + loaders[0].line, "it could not be listed, so ranks may share samples"});
    }
    for (const auto find : {find_overlap, find_other_labels, find_other_dataset, find_missing, find_repeats}) {
      if (Warning warning = find(loaders, single)) {
        warning->name = "the loader at " + loaders[0].line;
        results.warnings.push_back(std::move(*warning));
      }
    }
  }
  if (Warning warning = find_batch_in_other_step(run)) {
    results.warnings.push_back(std::move(*warning));
  }
}

}  // namespace rankwise::check
