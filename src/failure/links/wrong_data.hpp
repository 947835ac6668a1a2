#pragma once

#include <set>
#include <vector>

#include "links/results.hpp"
#include "report/report.hpp"

namespace rankwise::trials {

/// Every case with wrong data is either the backend's fault or explained by the bad links.
struct WrongData {
  std::set<Link> bad_links{};
  std::set<Case> of_backend{};
  std::vector<Finding> findings{};  ///< The links' first.
};

WrongData judge_wrong_data(const Results& results);

}  // namespace rankwise::trials
