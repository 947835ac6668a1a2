#include "check/align/replay.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace rankwise::check {
namespace {

using nlohmann::json;

struct Batch {
  const BatchEvent* event = nullptr;
  std::map<std::string, RecordedTensor> tensors;

  [[nodiscard]] std::string identity() const {
    std::string text = json(event->lists).dump(-1, ' ', false, json::error_handler_t::replace);
    for (const auto& [slot, source] : tensors) {
      text += source.event->hash;
    }
    return text;
  }
};

// For each id, the distinct batches in rank order. Tensor-parallel ranks read equal ones.
using Batches = std::map<std::string, std::vector<Batch>>;

Batches batches_of(const Run& run) {
  Batches batches;
  for (const RankLog& log : run.ranks) {
    std::map<std::string, Batch> own;
    for (const BatchEvent& event : log.batches) {
      own[event.id].event = &event;
    }
    for (const TensorEvent& event : log.tensors) {
      if (event.role == Role::kBatch && own.contains(event.name)) {
        own[event.name].tensors[event.slot] = {.run = &run, .log = &log, .event = &event};
      }
    }
    for (auto& [id, batch] : own) {
      std::vector<Batch>& list = batches[id];
      if (std::ranges::find(list, batch.identity(), &Batch::identity) == list.end()) {
        list.push_back(std::move(batch));
      }
    }
  }
  return batches;
}

std::int64_t rows_of(const std::vector<Batch>& batches) {
  const auto add = [](std::int64_t rows, const Batch& batch) { return rows + batch.event->rows; };
  return std::accumulate(batches.begin(), batches.end(), std::int64_t{0}, add);
}

// DistributedSamplers split the data only if every part has a reader and all shuffle alike.
bool samplers_partition(const std::vector<Batch>& batches) {
  std::set<int> parts;
  const auto& first = batches.front().event->sampler;
  for (const Batch& batch : batches) {
    const auto& sampler = batch.event->sampler;
    if (!first || !sampler) {
      return true;
    }
    if (sampler->seed != first->seed || sampler->replicas != first->replicas) {
      return false;
    }
    parts.insert(sampler->rank);
  }
  return first && std::ssize(parts) == first->replicas;
}

std::optional<size_t> batch_dim(const RecordedTensor& source, std::int64_t rows) {
  const tensor::Shape& shape = source.event->shape;
  const auto found = std::ranges::find(shape, rows);
  return found == shape.end() ? std::nullopt : std::optional<size_t>(found - shape.begin());
}

// With DistributedSamplers and no randomness, the reference's first samples are among the ranks', bit for bit.
bool has_reference_samples(const Batch& own, const std::vector<Batch>& batches) {
  if (!own.event->sampler || !batches.front().event->sampler) {
    return true;
  }
  for (const auto& [slot, source] : own.tensors) {
    const std::optional<size_t> dim = batch_dim(source, own.event->rows);
    SliceHashes on_ranks;
    for (const Batch& batch : batches) {
      const auto part = batch.tensors.find(slot);
      if (!dim || part == batch.tensors.end() || !agree_except(part->second.event->shape, source.event->shape, *dim)) {
        return true;
      }
      std::ranges::copy(hash_slices(part->second.open(), *dim), std::back_inserter(on_ranks));
    }
    const IndexMap found = match_exactly(hash_slices(source.open(), dim.value_or(0)), on_ranks);
    if (count_mapped(found) < std::ssize(found)) {
      return false;
    }
  }
  return true;
}

// Fills `plan` for one batch. Returns why the ranks' batches cannot be joined, or "".
std::string join_batch(const std::vector<Batch>& batches, json& plan) {
  const Batch& first = batches.front();
  plan = {{"tensors", json::object()}, {"lists", json::object()}};
  for (const Batch& batch : batches) {
    if (batch.event->opaque) {
      return "they hold objects other than tensors, strings and numbers; collate them into tensors";
    }
    for (const auto& [slot, items] : batch.event->lists) {
      for (auto item = items.begin(); std::ssize(items) == batch.event->rows && item != items.end(); ++item) {
        plan["lists"][slot].push_back(*item);
      }
    }
    for (const auto& [slot, example] : first.tensors) {
      const auto found = batch.tensors.find(slot);
      const std::optional<size_t> dim = batch_dim(example, first.event->rows);
      if (found == batch.tensors.end()) {
        return fmt::format("only some have '{}'; give every batch the same fields", slot);
      }
      const TensorEvent& event = *found->second.event;
      if (dim ? !agree_except(event.shape, example.event->shape, *dim) : event.hash != example.event->hash) {
        return fmt::format("their field '{}' is {} on one rank and {} on another; pad every batch to one fixed length",
                           slot, report::describe_shape(example.event->shape), report::describe_shape(event.shape));
      }
      if (dim) {
        plan["tensors"][slot]["dim"] = *dim;
        plan["tensors"][slot]["files"].push_back(found->second.run->store.file_of(event.hash).string());
      }
    }
  }
  return "";
}

}  // namespace

JoinPlan plan_join(const Comparison& comparison) {
  if (comparison.sample_mismatches.empty() && !comparison.inputs_unaligned) {
    return {};
  }
  const Batches reference = batches_of(*comparison.reference);
  const Batches actual = batches_of(*comparison.actual);
  bool is_needed = false;
  for (const auto& [id, batches] : actual) {
    const auto own = reference.find(id);
    if (own == reference.end() || rows_of(own->second) == 0 || rows_of(batches) == 0) {
      continue;
    }
    const Batch& first = own->second.front();
    // A rank with a seed of its own may have generated a different dataset.
    const bool is_random = first.event->random || comparison.actual->seeds_differ();
    if (!samplers_partition(batches) || (id.ends_with("/0") && !is_random && !has_reference_samples(first, batches))) {
      return {};
    }
    const bool is_augmented = is_random && first.event->sampler && batches.size() > 1;
    is_needed |= rows_of(batches) > rows_of(own->second) || (rows_of(batches) == rows_of(own->second) && is_augmented);
  }
  if (!is_needed) {
    return {};
  }
  constexpr const char* kPrefix = "each rank reads batches of its own, which cannot be joined for the reference: ";
  if (comparison.reference->world > 1) {
    return {.failure = std::string(kPrefix) + "it has several ranks; leave out --reference-ranks"};
  }
  json plans = json::object();
  for (const auto& [id, batches] : actual) {
    if (rows_of(batches) == 0) {
      plans[id] = nullptr;
    } else if (const std::string failure = join_batch(batches, plans[id]); !failure.empty()) {
      return {.failure = kPrefix + failure};
    }
  }
  // The reference takes the ranks' learning rates, since a schedule may depend on the epoch's length or the world size.
  std::vector<std::vector<double>> rates;
  std::ranges::transform(comparison.actual->ranks.front().steps, std::back_inserter(rates), &StepEvent::learning_rates);
  return {.replay = {{kReplayedBatches, plans}, {"learning_rates", rates}}};
}

json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  json files = json::object();
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase != Phase::kInit || pair.total.same_bits) {
      continue;
    }
    // Of differing copies the reference takes the lowest rank's, so the others are then compared with that one.
    Shards shards;
    std::ranges::for_each(pair.shards, [&](const Shard& shard) { shards.push_back(&shard); });
    const auto file = folder / fmt::format("{}.safetensors", &pair - comparison.pairs.data());
    tensor::write_safetensors(file, "tensor", pair.assemble(shards));
    const TensorEvent& event = *pair.reference.terms.front().event;
    for (const RankLog& log : comparison.reference->ranks) {
      if (const TensorEvent* copy = log.find(event.key); copy != nullptr && copy->hash == event.hash) {
        files[fmt::format("{}/{}", log.rank, event.key)] = file.string();
      }
    }
  }
  return files;
}

}  // namespace rankwise::check
