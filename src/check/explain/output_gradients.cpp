#include "check/explain/output_gradients.hpp"

#include <algorithm>

#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

bool is_multiple(const tensor::Distance& error, double tolerance) {
  if (error.non_finite > 0 || error.expected2 == 0) {
    return error.non_finite == 0 && error.error2 == 0;
  }
  const double factor = tensor::best_factor(error);
  return factor != 0 && tensor::residual2_after_factor(error) <= std::pow(tolerance * factor, 2) * error.expected2;
}

// Ranks that all hold an output may each have the gradient of their own use of it.
bool is_right_when_summed(const OutputGradient& gradient, double tolerance) {
  const RecordedTensor& reference = gradient.pair->reference.terms.front();
  const StoredValues expected = reference.run->values(*output_gradient(*reference.log, *reference.event));
  return std::ranges::all_of(gradient.pair->copies(), [&](const Shards& copies) {
    TensorSum sum{.terms = {}, .shape = copies.front()->value.shape};
    for (const OutputGradient::Part& part : gradient.parts) {
      if (std::ranges::count(copies, part.shard) > 0) {
        const RecordedTensor& output = part.shard->value.terms.front();
        const RankLog* log = output.run->rank(part.rank);
        sum.terms.push_back({output.run, log, output_gradient(*log, *output.event)});
      }
    }
    const auto error =
        sum.terms.size() > 1 ? distance_over(sum.values(), expected, copies.front()->spans) : std::nullopt;
    return error && is_multiple(*error, tolerance);
  });
}

OutputGradient read_gradient(const TensorPair& pair, double tolerance) {
  OutputGradient gradient{.pair = &pair, .outermost = &pair};
  for (const Shard& shard : pair.shards) {
    for (const int rank : shard.ranks) {
      if (const std::optional<tensor::Distance> error = output_gradient_distance(pair, shard, rank)) {
        gradient.parts.push_back({.rank = rank,
                                  .shard = &shard,
                                  .error = *error,
                                  .factor = error->expected2 > 0 ? tensor::best_factor(*error) : 0,
                                  .is_multiple = is_multiple(*error, tolerance)});
      }
    }
  }
  gradient.is_partial = !gradient.wrong_ranks().empty() && is_right_when_summed(gradient, tolerance);
  return gradient;
}

using CallPlace = std::pair<const RankLog*, int>;

void link_downstream(const Comparison& comparison, int iteration, const std::multimap<CallPlace, size_t>& by_call,
                     std::vector<OutputGradient>& gradients) {
  std::multimap<CallPlace, int> consumers;
  for (const RankLog& log : comparison.reference->ranks) {
    for (const CallEvent& call : log.calls) {
      for (auto source = call.sources.begin(); call.iteration == iteration && source != call.sources.end(); ++source) {
        consumers.emplace(CallPlace{&log, *source}, call.id);
      }
    }
  }
  for (const auto& [start, index] : by_call) {
    std::vector<int> pending{start.second};
    std::set<int> seen;
    while (!pending.empty()) {
      const auto [begin, end] = consumers.equal_range({start.first, pending.back()});
      pending.pop_back();
      for (auto consumer = begin; consumer != end; ++consumer) {
        bool has_later_output = false;
        const auto [first, last] = by_call.equal_range({start.first, consumer->second});
        for (auto output = first; output != last; ++output) {
          if (output->second > index) {
            has_later_output = true;
            gradients[index].downstream.push_back(output->second);
          }
        }
        if (!has_later_output && seen.insert(consumer->second).second) {
          pending.push_back(consumer->second);
        }
      }
    }
  }
}

}  // namespace

std::vector<int> OutputGradient::wrong_ranks() const {
  std::set<int> ranks;
  for (const Part& part : parts) {
    if (!part.is_multiple) {
      ranks.insert(part.rank);
    }
  }
  return {ranks.begin(), ranks.end()};
}

double OutputGradient::usual_factor() const {
  std::vector<double> factors;
  for (const Part& part : parts) {
    if (part.factor != 0) {
      factors.push_back(part.factor);
    }
  }
  return upper_median(factors);
}

std::vector<OutputGradient> output_gradients_of(const Comparison& comparison, int iteration) {
  const double tolerance = tuning::loss_tolerance(precision_of(*comparison.reference));
  std::vector<OutputGradient> gradients;
  std::map<std::tuple<const RankLog*, int, std::string>, size_t> by_value;
  std::multimap<CallPlace, size_t> by_call;
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.iteration != iteration || pair.phase != Phase::kForward || pair.alignment == Alignment::kGuessed ||
        pair.per_batch || pair.call->criterion || pair.call->mark || tensor::numel_of(pair.reference.shape) == 1) {
      continue;
    }
    const std::tuple value(pair.log, pair.call->pass, pair.reference.identity());
    if (const auto known = by_value.find(value); known != by_value.end()) {
      gradients[known->second].outermost = &pair;
    } else if (OutputGradient gradient = read_gradient(pair, tolerance); !gradient.parts.empty()) {
      by_value[value] = gradients.size();
      gradients.push_back(std::move(gradient));
    } else {
      continue;
    }
    by_call.emplace(CallPlace{pair.log, pair.call->id}, by_value[value]);
  }
  link_downstream(comparison, iteration, by_call, gradients);
  return gradients;
}

}  // namespace rankwise::check
