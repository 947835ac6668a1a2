#include "check/judge/sample_tally.hpp"

#include <algorithm>

namespace rankwise::check {

void SampleTally::add(int round, const Pass& like, const std::string& slot, int rank, const SampleMatch& match) {
  const auto [place, is_new] = counts_.try_emplace({round, {like.root().model, like.root().name}});
  Count& count = place->second;
  if (is_new) {
    count.slot = slot;
    count.dim = match.dim;
  }
  if (match.shares.size() == 1 && match.shares[0].samples.empty()) {
    count.whole_passes.insert(match.shares[0].pass);
  }
  for (const SliceHashes* samples : {&match.found, &match.foreign}) {
    for (const std::uint64_t sample : *samples) {
      if (count.first_rank.try_emplace(sample, rank).first->second != rank) {
        count.repeating_ranks.insert(rank);
      }
    }
  }
  count.foreign.insert(match.foreign.begin(), match.foreign.end());
  if (!match.foreign.empty()) {
    count.foreign_ranks.insert(rank);
  }
  if (!match.found.empty()) {
    count.matching_ranks.insert(rank);
  }
}

std::vector<SampleGap> SampleTally::gaps(SampleFinder& finder, const std::vector<Pass>& reference,
                                         const std::function<bool(const Pass&, int round)>& counts) const {
  std::vector<SampleGap> gaps;
  for (const auto& [where, count] : counts_) {
    SampleGap gap{.round = where.first,
                  .name = where.second.second,
                  .foreign = std::ssize(count.foreign),
                  .foreign_ranks = {count.foreign_ranks.begin(), count.foreign_ranks.end()},
                  .repeating_ranks = {count.repeating_ranks.begin(), count.repeating_ranks.end()}};
    gap.has_mixed_rank =
        std::ranges::any_of(gap.foreign_ranks, [&](int rank) { return count.matching_ranks.contains(rank); });
    std::set<std::uint64_t> expected;
    for (const Pass& pass : reference) {
      const CallEvent& root = pass.root();
      for (const Source& input : pass.inputs) {
        const TensorEvent& event = *input.event;
        if (Path{root.model, root.name} != where.second || !counts(pass, where.first) || event.slot != count.slot ||
            event.computed || event.shape.size() <= count.dim) {
          continue;
        }
        gap.shape = event.shape;
        gap.name = root.name.empty() ? root.type : root.name;
        for (const std::uint64_t sample : finder.hashes(input, count.dim)) {
          const bool seen = count.whole_passes.contains(&pass) || count.first_rank.contains(sample);
          gap.unseen += expected.insert(sample).second && !seen ? 1 : 0;
        }
      }
    }
    gap.expected = std::ssize(expected);
    if (gap.expected > 0 && (gap.unseen > 0 || gap.foreign > 0)) {
      gaps.push_back(std::move(gap));
    }
  }
  return gaps;
}

}  // namespace rankwise::check
