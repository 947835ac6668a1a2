#include "check/judge/replay.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "check/judge/slices.hpp"

namespace rankwise::check {
namespace {

using nlohmann::json;

struct Batch {
  const BatchEvent* event = nullptr;
  std::map<std::string, Source> tensors;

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
  std::int64_t rows = 0;
  for (const Batch& batch : batches) {
    rows += batch.event->rows;
  }
  return rows;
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

std::optional<size_t> batch_dim(const Source& source, std::int64_t rows) {
  const tensor::Shape& shape = source.event->shape;
  const auto found = std::ranges::find(shape, rows);
  return found == shape.end() ? std::nullopt : std::optional<size_t>(found - shape.begin());
}

// With such samplers and no randomness, the reference's first samples are among the ranks' first, bit for bit.
bool contains_own_samples(const Batch& own, const std::vector<Batch>& batches) {
  if (!own.event->sampler || !batches.front().event->sampler) {
    return true;
  }
  for (const auto& [slot, source] : own.tensors) {
    const std::optional<size_t> dim = batch_dim(source, own.event->rows);
    SliceHashes theirs;
    for (const Batch& batch : batches) {
      const auto part = batch.tensors.find(slot);
      if (!dim || part == batch.tensors.end() || !agree_beside(part->second.event->shape, source.event->shape, *dim)) {
        return true;
      }
      std::ranges::copy(hash_slices(part->second.open(), *dim), std::back_inserter(theirs));
    }
    const IndexMap found = match_exactly(hash_slices(source.open(), dim.value_or(0)), theirs);
    if (count_mapped(found) < std::ssize(found)) {
      return false;
    }
  }
  return true;
}

// Returns why it cannot be joined, if so.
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
    for (const auto& [slot, model] : first.tensors) {
      const auto found = batch.tensors.find(slot);
      const std::optional<size_t> dim = batch_dim(model, first.event->rows);
      if (found == batch.tensors.end()) {
        return fmt::format("only some have '{}'; give every batch the same fields", slot);
      }
      const TensorEvent& event = *found->second.event;
      if (dim ? !agree_beside(event.shape, model.event->shape, *dim) : event.hash != model.event->hash) {
        return fmt::format("their field '{}' is {} on one rank and {} on another; pad every batch to one fixed length",
                           slot, report::describe_shape(model.event->shape), report::describe_shape(event.shape));
      }
      if (dim) {
        plan["tensors"][slot]["dim"] = *dim;
        plan["tensors"][slot]["files"].push_back(found->second.run->store.file_of(event.hash).string());
      }
    }
  }
  return "";
}

// A schedule may count the batches in an epoch, or scale with the world size, as it should for a larger batch.
json learning_rates(const Run& run) {
  json rates = json::array();
  for (const StepEvent& step : run.ranks.front().steps) {
    rates.push_back(step.learning_rates);
  }
  return rates;
}

}  // namespace

Join plan_join(const Comparison& comparison) {
  if (comparison.gaps.empty() && !comparison.inputs_unaligned) {
    return {};
  }
  const Batches theirs = batches_of(*comparison.reference);
  const Batches mine = batches_of(*comparison.actual);
  bool is_needed = false;
  for (const auto& [id, batches] : mine) {
    const auto own = theirs.find(id);
    if (own == theirs.end() || rows_of(own->second) == 0 || rows_of(batches) == 0) {
      continue;
    }
    const Batch& first = own->second.front();
    // With a seed of its own, a rank may have made up its whole dataset.
    const bool is_random = first.event->random || comparison.actual->seeds_differ();
    if (!samplers_partition(batches) || (id.ends_with("/0") && !is_random && !contains_own_samples(first, batches))) {
      return {};
    }
    const bool is_augmented = is_random && first.event->sampler && batches.size() > 1;
    is_needed |= rows_of(batches) > rows_of(own->second) || (rows_of(batches) == rows_of(own->second) && is_augmented);
  }
  if (!is_needed) {
    return {};
  }
  constexpr const char* kLead = "each rank reads batches of its own, which cannot be joined for the reference: ";
  if (comparison.reference->world > 1) {
    return {.obstacle = std::string(kLead) + "it has several ranks; leave out --reference-ranks"};
  }
  json plans = json::object();
  for (const auto& [id, batches] : mine) {
    if (rows_of(batches) == 0) {
      plans[id] = nullptr;
    } else if (const std::string obstacle = join_batch(batches, plans[id]); !obstacle.empty()) {
      return {.obstacle = kLead + obstacle};
    }
  }
  return {.replay = {{"batches", plans}, {"learning_rates", learning_rates(*comparison.actual)}}};
}

json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  json files = json::object();
  for (const Target& target : comparison.targets) {
    if (target.phase != report::Phase::kInit || target.total.same_bits) {
      continue;
    }
    const tensor::Tensor own = target.expected.open();
    std::vector<std::byte> bytes(own.data, own.data + own.bytes());
    const size_t width = tensor::size_of(own.dtype);
    // Backwards, so that the lowest rank's copy stands and the others are held against it.
    for (auto piece = target.pieces.rbegin(); piece != target.pieces.rend(); ++piece) {
      const tensor::Tensor part = piece->value.open();
      for (auto span = piece->spans.begin(); part.dtype == own.dtype && span != piece->spans.end(); ++span) {
        std::copy_n(part.address(span->actual), span->count * width, &bytes[span->expected * width]);
      }
    }
    const auto file = folder / fmt::format("{}.safetensors", &target - comparison.targets.data());
    tensor::write_safetensors(file, "tensor", {.dtype = own.dtype, .shape = own.shape, .data = bytes.data()});
    const TensorEvent& event = *target.expected.terms.front().event;
    for (const RankLog& log : comparison.reference->ranks) {
      if (const TensorEvent* copy = log.find(event.key); copy != nullptr && copy->hash == event.hash) {
        files[fmt::format("{}/{}", log.rank, event.key)] = file.string();
      }
    }
  }
  return files;
}

}  // namespace rankwise::check
