// Which stage of torch.compile, and which of the compiled functions, makes a result wrong.

#include <fmt/format.h>

#include <sstream>

#include "check/driver/stages.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

struct Regions {
  std::vector<std::string> names;  ///< In the order in which they were compiled.
  std::map<std::string, std::string> backends;
};

Regions regions_of(const std::vector<Run>& runs) {
  Regions regions;
  std::istringstream lines(fact_of(runs, facts::kCompiledRegions).value_or(""));
  for (std::string name; std::getline(lines, name, '\t');) {
    std::getline(lines, regions.backends[regions.names.emplace_back(name)]);
  }
  return regions;
}

// Nothing if the run fails, or cannot be judged.
std::optional<bool> is_wrong_with(CheckRuns& runs, const std::string& backend, std::vector<std::string> regions) {
  RecordSettings changed = runs.settings;
  changed.compile_backend = backend;
  changed.compiled_regions = std::move(regions);
  const Recording recording = runs.try_actual("actual-compiled", changed);
  const report::Report report = recording.failure ? report::Report{} : runs.judge_against_reference(recording.runs);
  return is_mismatch(report) || is_pass(report) ? std::optional(is_mismatch(report)) : std::nullopt;
}

// By bisection: the first region that makes the run wrong when it is compiled along with those before it.
std::optional<std::string> first_wrong_region(CheckRuns& runs, const std::string& backend,
                                              const std::vector<std::string>& names) {
  std::ptrdiff_t right = 0;
  std::ptrdiff_t wrong = std::ssize(names);
  while (wrong - right > 1) {
    const std::ptrdiff_t middle = (right + wrong) / 2;
    const std::optional<bool> is_wrong = is_wrong_with(runs, backend, {names.begin(), names.begin() + middle});
    if (!is_wrong) {
      return std::nullopt;
    }
    (*is_wrong ? wrong : right) = middle;
  }
  return names.empty() ? std::nullopt : std::optional(names[wrong - 1]);
}

}  // namespace

void name_compiler_stage(CheckRuns& runs, report::Finding& finding) {
  const Regions regions = regions_of(runs.actual);
  std::string backend;
  for (const char* trial : {"eager", "aot_eager"}) {
    const std::optional<bool> is_wrong = is_wrong_with(runs, trial, {});
    if (!is_wrong) {
      return;
    }
    if (*is_wrong) {
      backend = trial;
      break;
    }
  }
  const std::optional<std::string> region = first_wrong_region(runs, backend, regions.names);
  remove_advice(finding);
  if (!backend.empty()) {
    finding.details.push_back(
        {"stage", backend == "eager" ? "Dynamo: it is wrong with the backend eager, which only runs the captured graph"
                                     : "AOTAutograd: it is right with the backend eager, and wrong with aot_eager"});
  } else {
    const std::string own = regions.names.empty() ? "inductor" : regions.backends.at(region.value_or(regions.names[0]));
    finding.details.push_back({"stage", fmt::format("{}: it is right with the backends eager and aot_eager",
                                                    own == "inductor" ? "Inductor" : "the backend " + own)});
  }
  if (region) {
    finding.details.push_back({"region", *region});
    const size_t opening = region->rfind('(') + 1;
    finding.source = region->substr(opening, region->size() - opening - 1);
  }
}

}  // namespace rankwise::check
