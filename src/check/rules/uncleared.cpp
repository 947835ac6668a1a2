#include <sstream>

#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {

void check_cleared(const Run& run, RuleResults& results) {
  report::Finding warning{
      .cause = report::Cause::kUncleared, .phase = report::Phase::kBackward, .summary = rule_texts::kUncleared};
  for (const RankLog& log : run.ranks) {
    std::istringstream lines(log.detail_of(facts::kUncleared));
    if (int step = 0; lines >> step >> std::ws) {
      warning.ranks.push_back(log.rank);
      std::vector<std::string> names;
      for (std::string name; !warning.step && std::getline(lines, name);) {
        names.push_back(name);
      }
      if (!names.empty()) {
        warning.step = step;
        warning.name = names.front();
        report::name_the_others(names, warning);
      }
    }
  }
  if (warning.step) {
    warning.details.push_back({"advice", "call zero_grad() once for each step, on an optimizer that holds these"});
    results.warnings.push_back(std::move(warning));
  }
}

}  // namespace rankwise::check
