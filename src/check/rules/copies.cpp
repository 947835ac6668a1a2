#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "check/align/comparison.hpp"
#include "check/align/tuning.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

struct Copies {
  std::vector<RecordedTensor> initial;
  bool is_certain = false;  ///< They are not just shards or experts that were drawn from one seed.
};

std::vector<Copies> find_copies(const Run& run, const Run* alone) {
  const std::vector<int> data_groups = run.data_groups();
  const bool has_stages = is_pipeline(run);
  std::map<std::string, size_t> numbers;
  std::vector<Copies> all;
  for (const RankLog& log : run.ranks) {
    const auto parameters = with_copy_keys(log);
    const RankLog* single = alone == nullptr ? nullptr : alone->ranks.data();
    const bool is_whole_model = single != nullptr && single->with_role(Role::kInitial).size() == parameters.size();
    for (const auto& [event, key] : parameters) {
      const auto [place, is_new] = numbers.try_emplace(key, all.size());
      // A wrapper may hold experts or a head of which each rank has its own part. One process then has more of them.
      const bool is_wrapped = log.facts.contains(facts::kDataParallel);
      const TensorEvent* whole = is_whole_model ? single->find(event->key) : nullptr;
      const bool is_certain =
          event->placement ||
          (single == nullptr ? is_wrapped : whole != nullptr && whole_shape(*whole) == event->shape);
      Copies& copies = is_new ? all.emplace_back(Copies{.is_certain = is_certain}) : all[place->second];
      copies.initial.push_back({&run, &log, event});
    }
  }
  std::erase_if(all, [&](const Copies& copies) {
    const auto is_in_other_group = [&](const RecordedTensor& copy) {
      return data_groups[copy.log - run.ranks.data()] != data_groups[copies.initial[0].log - run.ranks.data()];
    };
    const bool is_named = copies.initial[0].event->model >= 0 && tensor::numel_of(copies.initial[0].event->shape) > 0;
    return copies.initial.size() < 2 || !is_named || (has_stages && !run.fact(facts::kDataParallel)) ||
           (!copies.is_certain && (alone != nullptr || std::ranges::none_of(copies.initial, is_in_other_group)));
  });
  return all;
}

// Whether the gradient is the rank's own, up to a factor, so that nothing from other ranks is in it.
bool is_own_gradient(const RecordedTensor& gradient) {
  const std::int64_t elements = tensor::numel_of(whole_shape(*gradient.event));
  const std::int64_t stride = own_gradient_stride(elements);
  std::vector<double> own((elements + stride - 1) / stride);
  for (const TensorEvent* event : gradient.log->with_role(Role::kOwnGradient)) {
    if (path_of(*event) == path_of(*gradient.event) && event->iteration == gradient.event->iteration &&
        tensor::numel_of(event->shape) == std::ssize(own)) {
      const tensor::Tensor part = gradient.run->open(*event);
      for (std::int64_t i = 0; i < part.numel(); ++i) {
        own[i] += part.at(i);
      }
    }
  }
  double product = 0;
  double own2 = 0;
  double values2 = 0;
  for (const auto& [number, value] : sampled_elements(gradient)) {
    product += own[number] * value;
    own2 += own[number] * own[number];
    values2 += value * value;
  }
  return product * product > (1 - std::pow(tuning::rule_limit(gradient.event->dtype), 2)) * own2 * values2;
}

std::optional<report::Finding> compare_copies(const Copies& copies, Role role, int iteration, RuleResults& results) {
  std::vector<RecordedTensor> held;
  for (const RecordedTensor& initial : copies.initial) {
    const TensorEvent* event = parameter_event(initial, role, iteration);
    if (event != nullptr && event->held && !event->hash.empty() && event->shape == initial.event->shape &&
        event->placement.value_or(Placement{}).summed_over.empty()) {
      held.push_back({initial.run, initial.log, event});
    }
  }
  if (held.size() < 2) {
    return std::nullopt;
  }
  ++results.checked;
  const auto& [run, log, first] = held.front();
  std::map<int, std::string> values;
  double error = 0;
  for (const RecordedTensor& copy : held) {
    values[copy.log->rank] = copy.event->hash;
    error = std::max(error, relative_distance(*run, *copy.event, *first));
  }
  // A weight is measured against how far it has moved.
  const bool is_gradient = role == Role::kGradient;
  if (error == 0 || error <= tuning::rule_limit(first->dtype) *
                                 (is_gradient ? 1 : relative_distance(*run, *copies.initial[0].event, *first))) {
    return std::nullopt;
  }
  const bool is_unreduced = is_gradient && std::ranges::all_of(held, is_own_gradient);
  std::vector<int> ranks = minority_of(values);
  if (is_unreduced || 2 * ranks.size() >= held.size()) {
    ranks.clear();
    std::ranges::transform(held, std::back_inserter(ranks), [](const RecordedTensor& copy) { return copy.log->rank; });
  }
  report::Finding finding = finding_in(
      *log, *first, is_gradient ? Phase::kBackward : Phase::kUpdate,
      is_unreduced ? Cause::kUnreduced : Cause::kReplicas,
      is_unreduced ? rule_texts::kUnreduced
                   : fmt::format("the ranks' copies of its {} disagree", is_gradient ? "gradient" : "updated value"),
      std::move(ranks));
  finding.error = error;
  return finding;
}

// Ranks whose reduced gradients have equal bits treat the weight as one, so it must start out equal on them. Shards
// may have equal gradients too, if the loss is a plain sum of their outputs.
std::optional<report::Finding> find_unequal_start(const Run& run, const Run* alone) {
  const RankLog& first = run.ranks.front();
  for (const TensorEvent* initial : first.with_role(Role::kInitial)) {
    const TensorEvent* gradient = parameter_event({&run, &first, initial}, Role::kGradient, 0);
    const TensorEvent* whole = alone == nullptr ? nullptr : alone->ranks.front().find(initial->key);
    if (gradient == nullptr || gradient->hash.empty() || gradient->zero || initial->placement ||
        initial->shape.size() < 2 || (whole != nullptr && whole->shape != initial->shape)) {
      continue;
    }
    std::map<int, std::string> values;
    for (const RankLog& log : run.ranks) {
      const TensorEvent* own = log.find(gradient->key);
      if (const TensorEvent* start = log.find(initial->key);
          own != nullptr && start != nullptr && own->hash == gradient->hash) {
        values[log.rank] = start->hash;
      }
    }
    if (std::vector<int> ranks = minority_of(values); !ranks.empty()) {
      report::Finding finding =
          finding_in(first, *initial, Phase::kInit, Cause::kReplicas,
                     "the ranks share its gradient, and start from different values", std::move(ranks));
      finding.details.push_back({"advice", "broadcast the weights, or build the model from one seed"});
      return finding;
    }
  }
  return std::nullopt;
}

std::optional<report::Finding> find_other_rates(const Run& run) {
  const RankLog& first = run.ranks.front();
  for (size_t i = 0; i < first.steps.size() && run.fact(facts::kDataParallel) && !is_pipeline(run); ++i) {
    std::map<int, std::string> rates;
    for (const RankLog& log : run.ranks) {
      if (i < log.steps.size() && log.steps[i].learning_rates.size() == first.steps[i].learning_rates.size()) {
        rates[log.rank] = fmt::format("{:.6g}", fmt::join(log.steps[i].learning_rates, ", "));
      }
    }
    if (const std::vector<int> ranks = minority_of(rates); !ranks.empty()) {
      const auto usual = std::ranges::find_if(rates, [&](auto& rate) { return rate.second != rates[ranks[0]]; });
      return report::Finding{.cause = Cause::kReplicas,
                             .ranks = ranks,
                             .step = first.steps[i].step,
                             .phase = Phase::kState,
                             .name = "the learning rate",
                             .summary = fmt::format("it is {} on rank {}, and {} on rank {}", rates[ranks[0]], ranks[0],
                                                    usual->second, usual->first)};
    }
  }
  return std::nullopt;
}

// The first output with a NaN, or gradient that is not finite. A mask may rightly put infinities in an output.
std::optional<report::Finding> find_non_finite(const Run& run) {
  std::optional<report::Finding> first;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      const bool is_output = event.role == Role::kOutput;
      if ((!is_output && event.role != Role::kGradient) || event.hash.empty() || !tensor::is_floating(event.dtype)) {
        continue;
      }
      const auto [nans, above, below] = run.values(event).non_finite();
      const std::int64_t count = nans + (is_output ? 0 : above + below);
      if (count == 0) {
        continue;
      }
      report::Finding finding =
          finding_in(log, event, is_output ? Phase::kForward : Phase::kBackward, Cause::kNonFinite,
                     fmt::format("{} elements of its {} are NaN or infinite", count, is_output ? "output" : "gradient"),
                     {log.rank});
      if (!first || std::pair(finding.step, finding.phase) < std::pair(first->step, first->phase)) {
        first = std::move(finding);
      } else if (std::pair(finding.step, finding.phase) == std::pair(first->step, first->phase)) {
        first->ranks.push_back(log.rank);
      }
      break;
    }
  }
  return first;
}

bool has_non_finite_gradient(const Run& run) {
  return std::ranges::any_of(run.ranks, [&](const RankLog& log) {
    return std::ranges::any_of(log.with_role(Role::kGradient), [&](const TensorEvent* event) {
      return !event->hash.empty() && std::ranges::max(run.values(*event).non_finite()) > 0;
    });
  });
}

}  // namespace

void check_copies(const Run& run, const Run* alone, RuleResults& results) {
  if (auto finding = has_non_finite_gradient(run) ? find_non_finite(run) : std::nullopt) {
    results.faults.push_back(std::move(*finding));
  }
  for (const auto& finding : {find_unequal_start(run, alone), find_other_rates(run)}) {
    if (finding) {
      results.faults.push_back(*finding);
    }
  }
  const std::vector<Copies> all = find_copies(run, alone);
  const int iterations = finished_iterations(run);
  results.checked += iterations == 0 ? std::ssize(all) : 0;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    for (const Role role : {Role::kGradient, Role::kUpdated}) {
      std::vector<report::Finding> found;
      bool is_certain = false;
      // The last parameter's gradient is usually the first to be complete.
      for (auto copies = all.rbegin(); copies != all.rend(); ++copies) {
        if (auto finding = compare_copies(*copies, role, iteration, results)) {
          found.push_back(std::move(*finding));
          is_certain |= copies->is_certain;
        }
      }
      if (!found.empty()) {
        std::vector<std::string> names;
        std::ranges::transform(found, std::back_inserter(names), &report::Finding::name);
        name_the_others(names, found.front());
        (is_certain || found.size() == all.size() ? results.faults : results.warnings).push_back(found.front());
        return;
      }
    }
  }
}

}  // namespace rankwise::check
