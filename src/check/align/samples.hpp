#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "check/judge/comparison.hpp"
#include "check/judge/passes.hpp"

namespace rankwise::check {

/// Counts which of the reference's samples the ranks have seen between them, round by round.
class SampleTally {
 public:
  /// One pass of `rank`, whose input in `slot` was looked for in reference passes such as `like`.
  void add(int round, const Pass& like, const std::string& slot, int rank, const SampleMatch& match);

  /// Where the ranks' samples are not those of the reference's passes that `count` for a round.
  std::vector<SampleGap> gaps(SampleFinder& finder, const std::vector<Pass>& reference,
                              const std::function<bool(const Pass&, int round)>& counts) const;

 private:
  struct Count {
    std::string slot;
    size_t dim = 0;
    std::map<std::uint64_t, int> first_rank;
    std::set<std::uint64_t> foreign;
    std::set<int> foreign_ranks;
    std::set<int> matching_ranks;
    std::set<int> repeating_ranks;
    std::set<const Pass*> whole_passes;
  };
  std::map<std::pair<int, Path>, Count> counts_;
};

}  // namespace rankwise::check
