#include <algorithm>
#include <sstream>

#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// The recorder has filled unwritten memory with NaN, which reaches an output if anything reads it.
bool has_read_unwritten_memory(const Run& run, const RankLog& log) {
  return std::ranges::any_of(log.with_role(Role::kOutput),
                             [&](const TensorEvent* event) { return run.values(*event).non_finite()[0] > 0; });
}

}  // namespace

void check_initialised(const Run& run, RuleResults& results) {
  report::Finding finding{.cause = Cause::kUninitialised,
                          .step = 0,
                          .phase = Phase::kInit,
                          .summary = "it was never initialised, so it holds whatever the allocator returned"};
  std::vector<std::string> names;
  bool is_read = false;
  for (const RankLog& log : run.ranks) {
    const auto fact = log.facts.find(facts::kUninitialised);
    // A pipeline stage may initialise only the layers that it runs.
    const bool has_read = fact != log.facts.end() && has_read_unwritten_memory(run, log);
    if (fact == log.facts.end() || (!has_read && is_pipeline(run))) {
      continue;
    }
    is_read |= has_read;
    finding.ranks.push_back(log.rank);
    std::istringstream lines(fact->second);
    for (std::string name; std::getline(lines, name);) {
      if (std::ranges::count(names, name) == 0) {
        names.push_back(name);
      }
    }
  }
  if (names.empty()) {
    return;
  }
  finding.name = names.front();
  name_the_others(names, finding);
  finding.details.push_back({"advice",
                             "to_empty() and torch.empty() only allocate; initialise or load every parameter "
                             "and buffer after them"});
  (is_read ? results.faults : results.warnings).push_back(std::move(finding));
}

}  // namespace rankwise::check
