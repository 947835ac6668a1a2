#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "check/watch/step_rules.hpp"

namespace rankwise::check {
namespace {

using report::Cause;
using report::Phase;
using tensor::Finiteness;

// A finding for all ranks for which `find` gives the name that it gives for the first.
template <typename Find>
std::optional<report::Finding> on_ranks(const WatchedStep& step, std::int64_t number, Phase phase, const char* summary,
                                        const Find& find) {
  std::optional<report::Finding> finding;
  for (const auto& [rank, record] : step.ranks) {
    const std::string name = find(record);
    if (!name.empty() && !finding) {
      finding = finding_at({.name = name}, number, phase, Cause::kNonFinite, summary, {});
      finding->shape.reset();
    }
    if (finding && name == finding->name) {
      finding->ranks.push_back(rank);
    }
  }
  return finding;
}

// The last parameter's gradient is usually the first to be complete.
template <typename Test>
auto last_tensor(Test test) {
  return [test](const StepRecord& record) {
    const auto tensors = record.tensors | std::views::reverse;
    const auto found =
        std::ranges::find_if(tensors, [&](const WatchedTensor& tensor) { return tensor.is_trained && test(tensor); });
    return found == tensors.end() ? std::string() : found->name;
  };
}

std::optional<report::Finding> find_in_gradients(const WatchedStep& step) {
  return on_ranks(step, step.number, Phase::kBackward, "its gradient is NaN or infinite",
                  last_tensor([](const WatchedTensor& tensor) {
                    return tensor.gradient && tensor.gradient->worst != Finiteness::kFinite;
                  }));
}

// A collective inside the model spreads a NaN, so the rank on which it came earliest in the pass is the one to name.
std::optional<report::Finding> find_in_outputs(const WatchedStep& step) {
  const StepRecord* earliest = nullptr;
  for (const StepRecord& record : step.ranks | std::views::values) {
    const bool is_earlier = earliest == nullptr || record.first_nan_call < earliest->first_nan_call;
    earliest = !record.first_nan.empty() && is_earlier ? &record : earliest;
  }
  return on_ranks(step, step.number, Phase::kForward, "its output is the first to have a NaN",
                  [&](const StepRecord& record) {
                    return earliest != nullptr && record.first_nan == earliest->first_nan ? record.first_nan : "";
                  });
}

}  // namespace

std::optional<report::Finding> find_first_nan(const WatchedStep& step) {
  std::optional<report::Finding> output = find_in_outputs(step);
  for (const int rank : output ? output->ranks : std::vector<int>{}) {
    const std::vector<NamedChecksum>& inputs = step.ranks.at(rank).inputs;
    if (std::ranges::count(inputs, Finiteness::kNaN, [](const NamedChecksum& input) { return input.checksum.worst; }) >
        0) {
      output->details.push_back({"evidence", fmt::format("the model's input on rank {} has a NaN already", rank)});
      break;
    }
  }
  return output
             ? output
             : on_ranks(step, step.number, Phase::kBackward,
                        "no output has a NaN, and the rank's own gradient is not finite; look at the loss, and at the "
                        "backward pass down to here",
                        last_tensor([](const WatchedTensor& tensor) {
                          return std::ranges::any_of(tensor.own, [](const OwnPass& pass) {
                            return !std::ranges::all_of(pass.sample, [](float value) { return std::isfinite(value); });
                          });
                        }));
}

// An optimizer may itself skip such a step, so only the next step's weights tell whether it did harm.
void NonFiniteRule::apply(const WatchedStep& step, RuleResults& results) {
  const auto weights = on_ranks(
      step, std::max<std::int64_t>(0, step.number - 1), step.number == 0 ? Phase::kInit : Phase::kUpdate,
      step.number == 0 ? "it has a NaN from the start" : "it has a NaN after a step whose gradients were finite",
      last_tensor([](const WatchedTensor& tensor) { return tensor.value.worst == Finiteness::kNaN; }));
  const std::optional<report::Finding> gradients = find_in_gradients(step);
  const auto is_not_finite = [](const WatchedTensor& tensor) { return tensor.value.worst != Finiteness::kFinite; };
  if (origin_ && on_ranks(step, step.number, Phase::kUpdate, "", last_tensor(is_not_finite))) {
    conclude(results);
    return;
  }
  if (weights) {
    add_first({*weights}, results.faults);
  }
  if (origin_) {
    origin_->details.push_back({"effect", "none on the weights"});
    add_first({*origin_}, results.warnings);
  }
  origin_ = gradients ? std::optional(find_first_nan(step).value_or(*gradients)) : std::nullopt;
}

void NonFiniteRule::conclude(RuleResults& results) {
  if (origin_) {
    add_first({*origin_}, results.faults);
  }
}

}  // namespace rankwise::check
