#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "failure/links/trials/trial_list.hpp"
#include "failure/links/trials/trial_results.hpp"

namespace rankwise::failure::trials {

/// Wrong elements on one rank in one trial.
struct Sighting {
  size_t trial = 0;
  int rank = 0;
  Damage damage{};

  /// Whether it is data that came from another rank, and one only.
  [[nodiscard]] bool has_link() const { return damage.sender >= 0 && damage.sender != rank; }
  [[nodiscard]] Link link() const { return {damage.sender, rank}; }
};

/// What all ranks saw of one case.
struct CaseResult {
  int right = 0;  ///< Trials.
  int wrong = 0;
  /// For operations that move data straight from one rank to another: the links on which they came to an end.
  std::set<Link> tried{};
  std::vector<Sighting> sightings{};
  std::map<size_t, std::map<int, std::string>> refusals{};  ///< The errors, by trial and rank.

  [[nodiscard]] std::set<Link> wrong_links() const;
};

/// The journals, by case.
struct Results {
  /// There must be a journal for each rank, if only an empty one.
  explicit Results(std::vector<Journal> of_ranks);

  std::vector<Journal> journals;
  int world;
  std::vector<Trial> plan;
  std::string backend;
  std::map<Case, CaseResult> cases;  ///< Without timings, and without cases that no rank finished.
};

/// Few words for `chosen`, which are some of one operation's cases in `results`: reductions, dtypes, sizes and layouts.
std::vector<std::string> describe_cases(const std::set<Case>& chosen, const Results& results);

/// "0 to 1, 2 to 1 and 5 more".
std::string describe_links(const std::set<Link>& links);

}  // namespace rankwise::failure::trials
