#include "check/replay/restarts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace rankwise::check {

nlohmann::json plan_restarts(const Comparison& comparison, const std::filesystem::path& folder,
                             const std::filesystem::path& trace) {
  std::filesystem::create_directories(folder / "tensors");
  const TensorStore store(folder, {trace});
  nlohmann::json plan = nlohmann::json::object();
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase != Phase::kUpdate || !pair.covered || pair.alignment == Alignment::kGuessed ||
        !pair.can_assemble()) {
      continue;
    }
    Shards shards;
    std::ranges::for_each(pair.shards, [&](const Shard& shard) { shards.push_back(&shard); });
    const tensor::Tensor whole = pair.assemble(shards);
    const std::string hash = hash_of(whole);
    store.add(hash, whole);
    const TensorEvent& event = *pair.reference.terms.front().event;
    for (const RankLog& log : comparison.reference->ranks) {
      if (const TensorEvent* copy = log.find(event.key); copy != nullptr && copy->hash == event.hash) {
        plan[fmt::format("{}/{}", log.rank, pair.iteration)][fmt::format("{}/{}", pair.model, pair.name)] =
            store.file_of(hash).string();
      }
    }
  }
  return plan;
}

}  // namespace rankwise::check
