#pragma once

#include <set>
#include <vector>

#include "failure/links/results.hpp"
#include "report/report.hpp"

namespace rankwise::failure::trials {

/// Every case with wrong data is either the backend's fault or explained by the bad links.
struct WrongData {
  std::set<Link> bad_links{};
  std::set<Case> of_backend{};
  std::vector<report::Finding> findings{};  ///< The links' first.
};

WrongData judge_wrong_data(const Results& results);

}  // namespace rankwise::failure::trials
