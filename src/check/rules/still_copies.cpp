#include <fmt/format.h>

#include <algorithm>

#include "base/integers.hpp"
#include "check/align/comparison.hpp"
#include "check/align/slices.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

/// Kept parameters that begin with the values of trained ones, as an average's or a teacher's do.
struct ModelCopy {
  const RankLog* log = nullptr;
  const TensorEvent* first = nullptr;  ///< Its first matrix.
  std::optional<int> moved;            ///< The first iteration that it began with other values.
  bool is_read = false;
};

// Layers that begin as zeros are equal without being copies. A copy's name differs at most in its first part.
bool has_same_ending(const TensorEvent& kept, const TensorEvent& trained) {
  return kept.name.ends_with(trained.name.substr(trained.name.find('.') + 1));
}

// By their models' numbers and labels.
std::map<std::pair<int, std::string>, ModelCopy> model_copies(const Run& run) {
  std::map<std::pair<int, std::string>, ModelCopy> copies;
  for (const RankLog& log : run.ranks) {
    std::map<std::string, const TensorEvent*> trained;
    for (const TensorEvent* initial : log.with_role(Role::kInitial)) {
      const bool has_moved = weights_at({&run, &log, initial}, count_steps(log).iterations).hash != initial->hash;
      if (whole_shape(*initial).size() > 1 && has_moved) {
        trained.try_emplace(initial->hash, initial);
      }
    }
    std::map<std::pair<ModulePath, std::string>, bool> is_copied;
    for (const TensorEvent* kept : log.with_role(Role::kKept)) {
      const auto [known, is_first] =
          is_copied.try_emplace({path_of(*kept), kept->slot},
                                trained.contains(kept->hash) && has_same_ending(*kept, *trained.at(kept->hash)));
      if (!known->second) {
        continue;
      }
      ModelCopy& copy = copies[{kept->model, kept->slot}];
      if (copy.first == nullptr) {
        copy = {.log = &log, .first = kept};
      }
      copy.is_read |= log.facts.contains(facts::kReadBetweenSteps + kept->slot);
      copy.moved = is_first ? copy.moved : std::min(copy.moved.value_or(kept->iteration), kept->iteration);
    }
  }
  return copies;
}

// The outermost calls that ran the module with the copy's first matrix. A part of the trained model has that model's.
std::set<int> passes_of(const ModelCopy& copy) {
  const std::string number = copy.log->detail_of(facts::kNumberOfModel + copy.first->slot);
  const int model = number.empty() ? copy.first->model : base::leading_integer(number);
  std::set<int> passes;
  for (const CallEvent& call : copy.log->calls) {
    if (call.model >= 0 && call.model == model &&
        (copy.first->model < 0 || call.name == parent_of(path_of(*copy.first)).second)) {
      passes.insert(call.pass);
    }
  }
  return passes;
}

// A teacher is given the samples that the model trains on. A sampler is given those only in its last call of a step,
// if at all. `run` has the values of their inputs.
bool is_teacher(const Run& run, const ModelCopy& copy) {
  const std::set<int> passes = passes_of(copy);
  std::set<std::uint64_t> trained;
  std::map<int, std::map<int, SliceHashes>> given;  // By iteration and pass.
  for (const TensorEvent* input : copy.log->with_role(Role::kInput)) {
    const bool is_trained = copy.log->trained_passes.contains(input->call);
    if (!input->shape.empty() && (is_trained || passes.contains(input->call))) {
      const SliceHashes samples = hash_slices(run.open(*input), 0);
      if (is_trained) {
        trained.insert(samples.begin(), samples.end());
      } else {
        std::ranges::copy(samples, std::back_inserter(given[input->iteration][input->call]));
      }
    }
  }
  const auto has_trained_sample = [&](const auto& pass) {
    return std::ranges::any_of(pass.second, [&](std::uint64_t sample) { return trained.contains(sample); });
  };
  return std::ranges::any_of(passes, [&](int pass) { return copy.log->trained_passes.contains(pass); }) ||
         std::ranges::any_of(given,
                             [&](const auto& step) { return std::ranges::all_of(step.second, has_trained_sample); });
}

// Why the copy seems meant to follow its model, or null. A model that was split or rebuilt may just be left over.
const char* why_it_should_move(const ModelCopy& copy, bool teaches) {
  const std::set<int> passes = passes_of(copy);
  const bool is_called_later = std::ranges::any_of(
      copy.log->calls, [&](const CallEvent& call) { return call.iteration > 0 && passes.contains(call.id); });
  if (copy.is_read) {
    return "the program computes with its weights after a step, as if to update them";
  }
  if (teaches) {
    return nullptr;
  }
  if (is_called_later) {
    return "it is called on other samples than the model trains on, so it is no teacher";
  }
  return passes.empty() && copy.first->held ? "it is never called, so it is no teacher" : nullptr;
}

// The copies that keep their first values, each with the reason why it should not.
std::vector<std::pair<ModelCopy, const char*>> find_still_copies(const Run& longest, const Run& run) {
  std::vector<std::pair<ModelCopy, const char*>> found;
  const auto with_values = model_copies(run);
  for (const auto& [id, copy] : model_copies(longest)) {
    const bool teaches = with_values.contains(id) ? is_teacher(run, with_values.at(id)) : !passes_of(copy).empty();
    if (const char* why = copy.moved ? nullptr : why_it_should_move(copy, teaches)) {
      found.emplace_back(copy, why);
    }
  }
  return found;
}

}  // namespace

bool has_still_copy(const Run& longest, const Run& run) { return !find_still_copies(longest, run).empty(); }

int steps_to_see_copies_move(const Run& run) {
  int steps = 0;
  for (const auto& [id, copy] : model_copies(run)) {
    steps = std::max(steps, copy.moved ? copy.log->step_of(*copy.moved) + 1 : 0);
  }
  return steps;
}

void check_copies_move(const Run& longest, const Run& run, RuleResults& results) {
  for (const auto& [copy, why] : find_still_copies(longest, run)) {
    const int steps = count_steps(*copy.log).steps;
    if (steps < 3 || !(copy.log->ran_to_its_end() || copy.is_read)) {
      results.unchecked.push_back(
          {copy.first->slot.empty() ? copy.first->name : copy.first->slot,
           fmt::format("this copy kept its first values for {} steps; --steps all follows it further", steps)});
      continue;
    }
    report::Finding warning = finding_in(
        *copy.log, *copy.first, Phase::kState, Cause::kFrozen,
        fmt::format("this copy of the model kept its first values for {} steps, while the model trained", steps), {});
    warning.model = copy.first->slot;
    warning.details.push_back({"why", fmt::format("a frozen teacher is ordinary, but {}", why)});
    results.warnings.push_back(std::move(warning));
  }
}

}  // namespace rankwise::check
