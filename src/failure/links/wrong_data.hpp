#pragma once

#include <set>
#include <vector>

#include "failure/links/case_results.hpp"
#include "report/report.hpp"

// Decides whether wrong data is the fault of particular links or of the backend.
namespace rankwise::failure {

/// Every case with wrong data is either the backend's fault or explained by the bad links.
struct WrongData {
  std::set<Link> bad_links{};
  std::set<TrialCase> of_backend{};
  std::vector<report::Finding> findings{};  ///< The finding about bad links comes first.
};

WrongData judge_wrong_data(const AllResults& results);

}  // namespace rankwise::failure
