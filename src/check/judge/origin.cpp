#include "check/judge/origin.hpp"

#include "check/align/tuning.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

bool is_aligned(const TensorPair& pair) { return pair.alignment != Alignment::kGuessed && !pair.per_batch; }

bool is_suspect(const JudgedPair& judged) {
  return judged.pair->call != nullptr && is_aligned(*judged.pair) && judged.is_wrong();
}

// A differing input that changes no result, such as a mask in another form, is no fault.
bool has_effect(const TensorPair& input, const JudgedPairs& iteration) {
  bool has_right_result = input.call->grad && gradients_are_multiples(iteration);
  for (const JudgedPair* judged : iteration) {
    const TensorPair& result = *judged->pair;
    if (result.call == input.call && result.phase == Phase::kForward && is_aligned(result)) {
      if (judged->is_wrong() && !judged->is_partial) {
        return true;
      }
      has_right_result = true;
    }
  }
  return !has_right_result ||
         (input.call->grad && !wrong_in(iteration, Phase::kBackward).empty() && !gradients_are_multiples(iteration));
}

// Whether a wrong input or top-level output is a fault by itself.
bool is_trigger(const JudgedPair& judged, const JudgedPairs& iteration) {
  const TensorPair& pair = *judged.pair;
  if (!is_suspect(judged) || !pair.is_top_level || judged.is_partial) {
    return false;
  }
  return pair.phase == Phase::kInput ? has_effect(pair, iteration)
                                     : !pair.is_ambiguous || !gradients_are_right(iteration);
}

JudgedPairs origins_among(const JudgedPairs& iteration, bool unclipped) {
  JudgedPairs wrong;
  std::vector<double> factors;
  for (const JudgedPair* judged : iteration) {
    if (judged->pair->phase == Phase::kBackward && judged->pair->unclipped == unclipped) {
      factors.push_back(tensor::best_factor(judged->pair->total));
      if (judged->is_wrong()) {
        wrong.push_back(judged);
      }
    }
  }
  if (wrong.empty()) {
    return wrong;
  }
  // Clipping by a norm that one wrong gradient has changed scales all the others by one factor.
  const double common = upper_median(factors);
  JudgedPairs own = wrong;
  std::erase_if(own, [&](const JudgedPair* judged) {
    const tensor::Distance& total = judged->pair->total;
    const double residual = std::hypot(std::sqrt(tensor::residual2_after_factor(total)),
                                       (tensor::best_factor(total) - common) * std::sqrt(total.expected2));
    const double error = std::sqrt(total.error2);
    const double allowed = judged->limit.whole * std::max(1.0, std::abs(common));
    return total.non_finite == 0 && residual < tensor::kMaxResidual * error &&
           (residual <= allowed || residual < tensor::kNegligibleResidual * error);
  });
  return own.empty() ? wrong : own;
}

bool has_right_part(const JudgedPair& judged) {
  const auto is_right = [&](const Shard* shard) {
    return shard->distance.expected2 > 0 && judged.limit.ratio(shard->distance) < tuning::kClearlyRight;
  };
  return std::ranges::any_of(judged.pair->copies(),
                             [&](const auto& copies) { return std::ranges::all_of(copies, is_right); });
}

}  // namespace

ErrorFlow::ErrorFlow(const Comparison& comparison, const std::vector<JudgedPair>& all) : comparison_(comparison) {
  for (const JudgedPair& judged : all) {
    const TensorPair& pair = *judged.pair;
    if (pair.phase != Phase::kForward) {
      continue;
    }
    const auto [place, is_new] = graphs_.try_emplace({pair.log, pair.iteration});
    Graph& graph = place->second;
    for (auto call = pair.log->calls.begin(); is_new && call != pair.log->calls.end(); ++call) {
      if (call->iteration == pair.call->iteration) {
        graph[call->id].parent = call->parent;
        std::ranges::for_each(call->sources, [&](int source) { graph[source].consumers.push_back(call->id); });
      }
    }
    if (is_aligned(pair) && tensor::is_floating(pair.reference.dtype())) {
      Call& call = graph[pair.call->id];
      call.ratio = std::max(call.ratio, judged.ratio);
      call.error = std::max(call.error, pair.relative_error(pair.total));
    }
    if (has_right_part(judged)) {
      int& last = last_right_iteration_[pair.series()];
      last = std::max(last, pair.iteration);
    }
  }
}

bool ErrorFlow::Call::clears(double earlier) const {
  return ratio >= 0 && ratio < tuning::kClearlyRight &&
         (earlier > tuning::kLargeError || earlier > tuning::kMaxDilution * error);
}

ErrorFlow::Reach ErrorFlow::reach_of(const JudgedPair& judged) {
  const TensorPair& pair = *judged.pair;
  Graph& graph = graphs_[{pair.log, pair.iteration}];
  // An auxiliary loss that no module consumes goes straight to the loss.
  const bool may_be_loss = pair.call->parent < 0 || tensor::numel_of(pair.reference.shape) == 1;
  if (may_be_loss && graph[pair.call->id].consumers.empty() &&
      output_gradient(*pair.log, *pair.reference.terms[0].event)) {
    return Reach::kEndOfPass;
  }
  const double error = pair.relative_error(pair.total);
  std::vector<int> pending{pair.call->id};
  std::set<int> seen;
  while (!pending.empty()) {
    const Call& call = graph[pending.back()];
    pending.pop_back();
    if (call.parent < 0) {
      return Reach::kEndOfPass;
    }
    // Without an autograd graph, as under no_grad, only a call's parent is known to depend on it.
    for (const int next : call.consumers.empty() ? std::vector{call.parent} : call.consumers) {
      if (!graph[next].clears(error) && seen.insert(next).second) {
        pending.push_back(next);
      }
    }
  }
  return is_right_elsewhere(judged) ? Reach::kRightElsewhere : Reach::kCleared;
}

bool ErrorFlow::is_right_elsewhere(const JudgedPair& judged) const {
  const auto right = last_right_iteration_.find(judged.pair->series());
  // What a module makes of padding depends on its length, and is no error if it is masked later.
  const auto is_wrong_unpadded = [&](const Shard& shard) {
    return judged.limit.ratio(shard.distance) > 1 && !comparison_.padded.contains(shard.value.terms.front().event);
  };
  if (!comparison_.padded.empty() && std::ranges::none_of(judged.pair->shards, is_wrong_unpadded)) {
    return false;
  }
  // Integers may be indices into the batch, as a PackedSequence's are, which agree in some steps by chance.
  if (!tensor::is_floating(judged.pair->reference.dtype())) {
    return false;
  }
  // Being right in the first step says little of later ones: outputs with and without a bias agree while it is zero.
  return is_suspect(judged) && right != last_right_iteration_.end() &&
         (right->second > 0 || judged.pair->iteration == 0);
}

JudgedPairs forward_origin(const JudgedPairs& iteration, InnerFaults inner, ErrorFlow& flow) {
  if (std::ranges::none_of(iteration, [](const JudgedPair* judged) { return is_suspect(*judged); })) {
    return {};
  }
  const auto trigger = std::ranges::find_if(iteration, [&](const JudgedPair* j) {
    return inner == InnerFaults::kAlways ? is_suspect(*j) && !j->is_partial : is_trigger(*j, iteration);
  });
  const bool wrong_gradients = !wrong_in(iteration, Phase::kBackward).empty();
  if (trigger == iteration.end() && !wrong_gradients && inner != InnerFaults::kUnlessCleared) {
    return {};
  }
  JudgedPairs candidates;
  bool has_consequence = trigger != iteration.end() || wrong_gradients;
  for (auto judged = iteration.begin(); judged != trigger; ++judged) {
    const TensorPair& pair = *(*judged)->pair;
    if (pair.phase != Phase::kForward || !is_suspect(**judged)) {
      continue;
    }
    const bool feeds_trigger =
        trigger != iteration.end() && (pair.call->pass == (*trigger)->pair->call->pass || (*trigger)->pair->call->mark);
    const bool feeds_gradients = wrong_gradients && pair.call->grad;
    const bool stands_alone = inner == InnerFaults::kUnlessCleared && !(*judged)->is_partial && !pair.is_ambiguous &&
                              pair.relative_error(pair.total) <= tuning::kLargeError;
    // Normalising or saturating can hide an error from later outputs and leave it in the gradients.
    if (const ErrorFlow::Reach reach = flow.reach_of(**judged);
        (feeds_trigger || feeds_gradients || stands_alone) && reach != ErrorFlow::Reach::kCleared) {
      candidates.push_back(*judged);
      has_consequence |= reach == ErrorFlow::Reach::kEndOfPass;
    }
  }
  if (!has_consequence) {
    return {};
  }
  if (trigger != iteration.end()) {
    candidates.push_back(*trigger);
  }
  const auto whole = std::ranges::find_if(candidates, [](const JudgedPair* judged) { return !judged->is_partial; });
  // Partial sums are correct if a reduction follows, which makes the copies equal again.
  if (whole != candidates.begin() &&
      (whole == candidates.end() ? candidates.back()->pair->is_top_level : (*whole)->copies_disagree())) {
    return {candidates.front()};
  }
  return whole == candidates.end() ? JudgedPairs{} : JudgedPairs{*whole};
}

JudgedPairs backward_origins(const JudgedPairs& iteration) {
  const JudgedPairs unclipped = origins_among(iteration, true);
  return unclipped.empty() ? origins_among(iteration, false) : unclipped;
}

}  // namespace rankwise::check
