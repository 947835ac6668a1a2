#include "check/replay/assembled_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using nlohmann::json;

// Of differing copies the reference takes the lowest rank's, so the others are then compared with that one.
tensor::Tensor assemble_all_shards(const TensorPair& pair) {
  Shards shards;
  std::ranges::for_each(pair.shards, [&](const Shard& shard) { shards.push_back(&shard); });
  return pair.assemble(shards);
}

std::vector<int> ranks_with_copy(const Run& reference, const TensorEvent& weight) {
  std::vector<int> ranks;
  for (const RankLog& log : reference.ranks) {
    if (const TensorEvent* copy = log.find(weight.key); copy != nullptr && copy->hash == weight.hash) {
      ranks.push_back(log.rank);
    }
  }
  return ranks;
}

// Such as the vectors of a spectral norm, which come from the same generator as the weights.
void add_drawn_buffers(const Run& reference, const Run& actual, const std::filesystem::path& folder, json& files) {
  for (const TensorEvent* own : reference.ranks.front().with_role(Role::kBuffer)) {
    const TensorEvent* theirs = own->iteration == 0 ? actual.ranks.front().find(own->key) : nullptr;
    const std::string fact = facts::kDrawnBuffer + own->name;
    if (theirs == nullptr || theirs->shape != own->shape || !actual.has_whole(*theirs) || !reference.fact(fact) ||
        !actual.fact(fact)) {
      continue;
    }
    const auto file = folder / fmt::format("{}.safetensors", theirs->hash);
    tensor::write_safetensors(file, "tensor", actual.open(*theirs));
    for (const int rank : ranks_with_copy(reference, *own)) {
      files[fmt::format("{}/{}", rank, own->key)] = file.string();
    }
  }
}

}  // namespace

json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  json files = json::object();
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase != Phase::kInit || pair.total.same_bits || !pair.can_assemble()) {
      continue;
    }
    const auto file = folder / fmt::format("{}.safetensors", &pair - comparison.pairs.data());
    tensor::write_safetensors(file, "tensor", assemble_all_shards(pair));
    const TensorEvent& event = *pair.reference.terms.front().event;
    for (const int rank : ranks_with_copy(*comparison.reference, event)) {
      files[fmt::format("{}/{}", rank, event.key)] = file.string();
    }
  }
  add_drawn_buffers(*comparison.reference, *comparison.actual, folder, files);
  return files;
}

json plan_restarts(const Comparison& comparison, const std::filesystem::path& folder,
                   const std::filesystem::path& trace) {
  std::filesystem::create_directories(folder / "tensors");
  const TensorStore store(folder, {trace});
  json plan = json::object();
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase != Phase::kUpdate || !pair.covered || pair.alignment == Alignment::kGuessed ||
        !pair.can_assemble()) {
      continue;
    }
    const tensor::Tensor whole = assemble_all_shards(pair);
    const std::string hash = hash_of(whole);
    store.add(hash, whole);
    for (const int rank : ranks_with_copy(*comparison.reference, *pair.reference.terms.front().event)) {
      plan[fmt::format("{}/{}", rank, pair.iteration)][fmt::format("{}/{}", pair.model, pair.name)] =
          store.file_of(hash).string();
    }
  }
  return plan;
}

}  // namespace rankwise::check
