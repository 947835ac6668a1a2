#include "check/explain/unrestored.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

std::vector<std::string> words_of(const RankLog& log, const char* fact) {
  std::istringstream text(log.detail_of(fact));
  return {std::istream_iterator<std::string>(text), {}};
}

std::map<int, std::string> inputs_by_iteration(const RankLog& log) {
  std::map<int, std::string> inputs;
  std::ranges::for_each(log.data_inputs(), [&](const TensorEvent* input) { inputs[input->iteration] += input->hash; });
  return inputs;
}

// The steps of the schedulers of the unbroken and the resumed run, for the first that is behind.
std::optional<std::pair<std::string, std::string>> late_schedule(const Comparison& comparison) {
  const std::vector<std::string> expected = words_of(comparison.reference->ranks.front(), facts::kSchedule);
  const std::vector<std::string> actual = words_of(comparison.actual->ranks.front(), facts::kSchedule);
  for (size_t i = 0; expected.size() == actual.size() && i < actual.size(); ++i) {
    if (std::stod(actual[i]) < std::stod(expected[i])) {
      return std::pair(expected[i], actual[i]);
    }
  }
  return std::nullopt;
}

std::optional<report::Finding> find_unrestored_rate(const ResumedRuns& runs) {
  const std::optional<OtherRate> rate = find_other_rate(runs.comparison, tuning::kFineRateTolerance);
  if (!rate) {
    return std::nullopt;
  }
  const auto late = late_schedule(runs.comparison);
  return report::Finding{
      .cause = Cause::kStale,
      .ranks = rate->ranks,
      .step = runs.comparison.step_of(rate->iteration),
      .phase = Phase::kState,
      .name = "the learning rate",
      .summary = fmt::format(
          "the schedule was not restored: the rate is {:.6g}, and {:.6g} without a break{}", rate->actual,
          rate->reference,
          late ? fmt::format("; the scheduler resumed from its step {}, not {}", late->second, late->first) : "")};
}

/// Weights, one other model, buffers, optimizer state or the loss scale.
using StateGroup = std::pair<Role, std::string>;

StateGroup group_of(const JudgedPair& judged) {
  const TensorEvent& event = *judged.pair->reference.terms.front().event;
  return {event.role, owner_of_state(event)};
}

// State that may be a rank's own is compared on the first rank only. Another that began with the same wrong values has
// the same fault.
std::vector<int> ranks_without(const JudgedPairs& wrong, const StateGroup& group) {
  std::set<int> ranks;
  for (const JudgedPair* judged : wrong) {
    for (const Shard& shard : judged->pair->shards) {
      if (group_of(*judged) != group || judged->limit.ratio(shard.distance) <= 1) {
        continue;
      }
      ranks.insert(shard.ranks.begin(), shard.ranks.end());
      for (const RecordedTensor& term : shard.value.terms) {
        for (const RankLog& log : term.run->ranks) {
          const TensorEvent* copy = term.event->placement ? nullptr : log.find(term.event->key);
          if (copy != nullptr && copy->hash == term.event->hash) {
            ranks.insert(log.rank);
          }
        }
      }
    }
  }
  return {ranks.begin(), ranks.end()};
}

// One finding for each group.
std::vector<report::Finding> describe_unrestored(const JudgedPairs& wrong) {
  std::vector<report::Finding> findings;
  std::vector<std::vector<std::string>> names;
  std::map<StateGroup, size_t> numbers;
  for (const JudgedPair* judged : wrong) {
    const TensorPair& pair = *judged->pair;
    const TensorEvent& event = *pair.reference.terms.front().event;
    const auto [place, is_new] = numbers.try_emplace(group_of(*judged), findings.size());
    names.resize(numbers.size());
    if (std::vector<std::string>& group = names[place->second]; std::ranges::count(group, state_name(event)) == 0) {
      group.push_back(state_name(event));
    }
    if (!is_new) {
      continue;
    }
    const bool is_zero = std::ranges::all_of(pair.shards, [&](const Shard& shard) {
      return judged->limit.ratio(shard.distance) <= 1 || shard.value.values().squared_norm() == 0;
    });
    const double error = pair.relative_error(pair.total);
    const bool is_rounded = error < tensor::unit_roundoff(tensor::DType::kBF16) && pair.total.count > 1 &&
                            std::ranges::any_of(std::array{tensor::DType::kBF16, tensor::DType::kF16}, [&](auto dtype) {
                              return tensor::fits_dtype(pair.shards.back().value.values().some_elements(), dtype);
                            });
    const std::string what =
        event.role == Role::kOptimizerState ? fmt::format("{} of {}", event.slot, event.name) : "it";
    findings.push_back(
        {.cause = is_rounded ? Cause::kPrecision : Cause::kStale,
         .ranks = ranks_without(wrong, group_of(*judged)),
         .step = 0,
         .phase = Phase::kState,
         .name = state_name(event),
         .model = owner_of_state(event),
         .shape = whole_shape(event),
         .summary = is_rounded ? what + " was rounded to 16 bits on its way through the checkpoint"
                               : fmt::format("{} was not restored: it {}", what,
                                             is_zero ? "begins from zero" : "has other values than at the checkpoint"),
         .error = error});
  }
  for (size_t i = 0; i < findings.size(); ++i) {
    report::name_the_others(names[i], findings[i]);
  }
  return findings;
}

// Ranks of the resumed run whose generators are not those of the same rank without a break.
std::vector<int> ranks_with_other_generators(const Comparison& comparison) {
  std::vector<int> ranks;
  for (const RankLog& log : comparison.actual->ranks) {
    const RankLog* unbroken = comparison.reference->rank(log.rank);
    if (comparison.actual->world == comparison.reference->world && unbroken != nullptr &&
        unbroken->detail_of(facts::kGenerators) != log.detail_of(facts::kGenerators)) {
      ranks.push_back(log.rank);
    }
  }
  return ranks;
}

report::Finding unrestored_generator(const Comparison& comparison, int step, const char* effect) {
  return {
      .cause = Cause::kStale,
      .ranks = ranks_with_other_generators(comparison),
      .step = step,
      .phase = Phase::kState,
      .name = "the generator",
      .summary = fmt::format("the state of the random number generator was not restored, so {}", effect),
      .details = {{"advice", "save each rank's own generator states, its accelerator's too, and restore them last"}}};
}

// What the resumed run's first batch is in the unbroken run, if that shows.
std::string describe_position(const ResumedRuns& runs) {
  const RankLog& unbroken = runs.comparison.reference->ranks.front();
  const RankLog& resumed = runs.comparison.actual->ranks.front();
  const std::string first = inputs_by_iteration(resumed)[0];
  for (const auto& [log, offset] : {std::pair(&runs.interrupted.ranks.front(), 0), {&unbroken, runs.first_step}}) {
    for (const auto& [iteration, inputs] : inputs_by_iteration(*log)) {
      if (inputs == first && log->step_of(iteration) + offset != runs.first_step) {
        return fmt::format("it trains on the batch of step {}", log->step_of(iteration) + offset);
      }
    }
  }
  return "";
}

report::Finding explain_other_samples(const ResumedRuns& runs, int step) {
  const Comparison& comparison = runs.comparison;
  const std::vector<std::string> expected = words_of(comparison.reference->ranks.front(), facts::kPosition);
  const std::vector<std::string> actual = words_of(comparison.actual->ranks.front(), facts::kPosition);
  const bool has_loader = expected.size() == 2 && actual.size() == 2;
  const bool draws = comparison.has_fact(facts::kDrawsData) ||
                     (has_loader && comparison.has_fact(facts::kLoaderDraws)) ||
                     (!has_loader && !comparison.reference->ranks.front().other_draws().empty());
  std::string evidence;
  if (has_loader && step == 0 && expected[0] != actual[0]) {
    evidence = fmt::format("it is at batch {} of an epoch, and without a break at batch {}", actual[0], expected[0]);
  } else if (has_loader && expected[1] != actual[1]) {
    evidence = "its sampler is in another epoch";
  } else if (draws && !ranks_with_other_generators(comparison).empty()) {
    return unrestored_generator(comparison, step, "other samples are drawn");
  } else {
    evidence = step == 0 ? describe_position(runs) : "";
  }
  const bool is_reshuffled = evidence.empty() && has_loader;
  return {.cause = Cause::kData,
          .ranks = comparison.actual->rank_numbers(),
          .step = step,
          .phase = Phase::kInput,
          .name = "the position in the data",
          .summary = is_reshuffled ? "the loader's order was not restored: it is at the right batch, with other samples"
                                   : "it was not restored: " + (evidence.empty() ? "other samples follow" : evidence),
          .details = {{"advice", is_reshuffled ? "seed the shuffle by the epoch, or save its generator"
                                               : "save the epoch and the batches that are done, and skip those"}}};
}

// The step in which the inputs first differ. Other ranks can have the same samples only if they have as many.
std::optional<int> step_with_other_samples(const Comparison& comparison, const Judgement& training) {
  const bool has_same_ranks = comparison.actual->world == comparison.reference->world;
  if (!comparison.sample_mismatches.empty()) {
    const SampleMismatch& first = comparison.sample_mismatches.front();
    const bool is_comparable = has_same_ranks || (first.extra == first.missing && training.why_no_reference.empty());
    return is_comparable ? std::optional(comparison.step_of(first.iteration)) : std::nullopt;
  }
  for (const RankLog& log : comparison.actual->ranks) {
    const RankLog* unbroken =
        has_same_ranks && !is_pass(training.report) ? comparison.reference->rank(log.rank) : nullptr;
    for (const TensorEvent* input : unbroken == nullptr ? std::vector<const TensorEvent*>{} : log.data_inputs()) {
      const TensorEvent* expected = input->iteration == 0 ? unbroken->find(input->key) : nullptr;
      // A later stage's input is computed from the weights.
      if (expected != nullptr && expected->hash != input->hash && log.rank == 0) {
        return 0;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

bool starts_from_scratch(const ResumedRuns& runs) {
  const RankLog& first = runs.interrupted.ranks.front();
  const bool has_same_ranks = runs.comparison.actual->world == runs.interrupted.world;
  const auto is_as_at_first = [&](const TensorEvent* weight) {
    const TensorEvent* initial = first.find(weight->key);
    return initial != nullptr && initial->hash == weight->hash;
  };
  const auto differs = [](const TensorPair& pair) { return pair.is_initial_weight() && !pair.total.same_bits; };
  return std::ranges::any_of(runs.comparison.pairs, differs) &&
         (!has_same_ranks ||
          std::ranges::all_of(runs.comparison.actual->ranks.front().with_role(Role::kInitial), is_as_at_first));
}

std::vector<report::Finding> find_unrestored(const ResumedRuns& runs, const Judgement& training,
                                             const Judgement& state) {
  const Comparison& comparison = runs.comparison;
  JudgedPairs wrong;
  for (const Judgement* judgement : {&training, &state}) {
    for (const JudgedPair& judged : judgement->origins) {
      if (judgement == &training ? judged.pair->is_initial_weight() : judged.pair->iteration < 0) {
        wrong.push_back(&judged);
      }
    }
  }
  std::vector<report::Finding> findings = describe_unrestored(wrong);
  if (std::optional<report::Finding> rate = find_unrestored_rate(runs)) {
    findings.push_back(std::move(*rate));
  }
  const TensorPair* first = training.first();
  const auto draws = [&](const CallEvent& call) {
    return (call.random || call.follows_draw) && call.iteration <= first->iteration;
  };
  if (const std::optional<int> step = step_with_other_samples(comparison, training)) {
    findings.push_back(explain_other_samples(runs, *step));
  } else if (first != nullptr && first->phase > Phase::kInit && first->phase < Phase::kUpdate &&
             !ranks_with_other_generators(comparison).empty() && std::ranges::any_of(first->log->calls, draws) &&
             (findings.empty() || first->iteration == 0)) {
    findings.push_back(unrestored_generator(comparison, first->step, "dropout or noise differs"));
  }
  std::ranges::stable_sort(findings, {}, &report::Finding::step);
  const bool has_earlier_fault =
      is_mismatch(state.report) && (findings.empty() || state.report.findings[0].step < findings[0].step);
  return has_earlier_fault ? state.report.findings : findings;
}

std::optional<report::Finding> find_late_schedule(const ResumedRuns& runs) {
  const auto late = late_schedule(runs.comparison);
  if (!late || runs.comparison.actual->world != runs.comparison.reference->world) {
    return std::nullopt;
  }
  return report::Finding{.cause = Cause::kStale,
                         .step = 0,
                         .phase = Phase::kState,
                         .name = "the schedule",
                         .summary = fmt::format("the scheduler resumed from its step {}, not {}; the learning rates "
                                                "agree so far, and may differ later",
                                                late->second, late->first)};
}

}  // namespace rankwise::check
