#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"

namespace rankwise::check {
namespace {

// Runs one side again with arbitrary values in `buffers` from the second step on, and sees whether any result changes.
bool does_training_read(CheckRuns& runs, Side side, const std::vector<std::string>& buffers) {
  RecordSettings settings = runs.first_steps();
  settings.overwritten_buffers = buffers;
  const Recording changed = side == Side::kActual ? runs.try_actual("actual-other-buffers", settings)
                                                  : runs.try_reference("reference-other-buffers", settings);
  const std::vector<Run>& usual = side == Side::kActual ? runs.actual : runs.reference;
  if (changed.runs.size() != 1 || usual.size() != 1) {
    return true;
  }
  return std::ranges::any_of(changed.runs[0].ranks, [&](const RankLog& log) {
    return std::ranges::any_of(log.with_role(Role::kGradient), [&](const TensorEvent* event) {
      const RecordedTensor gradient{changed.runs.data(), &log, event};
      const std::optional<RecordedTensor> before =
          event->hash.empty() ? std::nullopt : gradient.find_in(usual[0], log.rank);
      const std::optional<tensor::Distance> change = before ? distance_between(gradient, *before) : tensor::Distance{};
      return !change || change->non_finite > 0 ||
             change->error2 > std::pow(tuning::rule_limit(event->dtype), 2) * change->expected2;
    });
  });
}

}  // namespace

void test_buffers(CheckRuns& runs, Decision& decision) {
  const Side side = runs.kept_reference ? Side::kActual : Side::kReference;
  std::map<std::string, bool>& is_read = runs.judge_options.is_buffer_read;
  for (int test = 0; test < tuning::kBufferTests && !decision.judgement.untested_buffers.empty(); ++test) {
    const std::set<std::string>& names = decision.judgement.untested_buffers;
    const bool is_any_read = does_training_read(runs, side, {names.begin(), names.end()});
    std::ranges::for_each(names, [&](const std::string& name) { is_read[name] = is_any_read; });
    const bool was_alone = names.size() == 1;
    decision.judgement = runs.judge();
    // The buffer that the report names must be one that is read.
    for (int tried = 0; is_any_read && !was_alone && tried < tuning::kBufferTests; ++tried) {
      const TensorPair* first = decision.judgement.first();
      if (first == nullptr || first->phase != Phase::kState || !is_read.contains(first->name) ||
          does_training_read(runs, side, {first->name})) {
        break;
      }
      is_read[first->name] = false;
      decision.judgement = runs.judge();
    }
  }
}

void warn_of_unequal_state(CheckRuns& runs, report::Report& report) {
  std::vector<report::Finding> found = find_unequal_state(runs.actual[0], Role::kBuffer);
  std::vector<std::string> names;
  std::ranges::transform(found, std::back_inserter(names), &report::Finding::name);
  if (found.empty() || !does_training_read(runs, Side::kActual, names)) {
    found = find_unequal_state(runs.actual[0], Role::kKept);
    names.clear();
    std::ranges::transform(found, std::back_inserter(names), &report::Finding::name);
  }
  if (!found.empty()) {
    report::name_the_others(names, found.front());
    report.warnings.push_back(std::move(found.front()));
  }
}

}  // namespace rankwise::check
