#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "failure/links/trials/trial_list.hpp"
#include "failure/links/trials/trial_results.hpp"

namespace rankwise::failure {

/// Wrong elements on one rank in one trial.
struct DamageRecord {
  size_t trial = 0;
  int rank = 0;
  Damage damage{};

  /// Whether the data came from exactly one other rank.
  [[nodiscard]] bool has_link() const { return damage.sender >= 0 && damage.sender != rank; }
  [[nodiscard]] Link link() const { return {damage.sender, rank}; }
};

/// What all ranks saw of one case.
struct CaseResult {
  int right = 0;  ///< The number of trials that were right.
  int wrong = 0;
  /// The links on which the case completed. Only for operations that move data straight from one rank to another.
  std::set<Link> tried{};
  std::vector<DamageRecord> records{};
  std::map<size_t, std::map<int, std::string>> refusals{};  ///< The errors, by trial and rank.

  [[nodiscard]] std::set<Link> wrong_links() const;
};

/// All ranks' results, by rank and by case.
struct AllResults {
  /// There must be an entry for each rank, if only an empty one.
  explicit AllResults(std::vector<RankResults> of_ranks);

  std::vector<RankResults> by_rank;
  int world;
  std::vector<Trial> trial_list;
  std::string backend;
  std::map<TrialCase, CaseResult> cases;  ///< Without timings, and without cases that no rank finished.
};

/// A few words for `chosen`, which are some of one operation's cases: their reductions, dtypes, sizes and layouts.
std::vector<std::string> describe_cases(const std::set<TrialCase>& chosen, const AllResults& results);

/// "0 to 1, 2 to 1 and 5 more".
std::string describe_links(const std::set<Link>& links);

}  // namespace rankwise::failure
