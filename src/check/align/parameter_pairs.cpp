#include <fmt/format.h>

#include <algorithm>

#include "check/align/comparison.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

struct MappedParameter {
  const LocalParameter* parameter;
  const ShardMap* mapping;
};

bool same_layout(const TensorEvent& event, const TensorEvent& initial) {
  return tensor::numel_of(event.shape) == tensor::numel_of(initial.shape) &&
         (!event.placement || !initial.placement || event.placement->held == initial.placement->held);
}

// A DTensor's gradient need not be placed as its parameter is.
std::optional<Spans> spans_between(const TensorEvent& actual, const TensorEvent& reference,
                                   const MappedParameter& mapped, const TensorEvent& reference_initial) {
  if (same_layout(actual, *mapped.parameter->initial.event) && same_layout(reference, reference_initial)) {
    return mapped.mapping->spans;
  }
  return whole_shape(actual) == whole_shape(reference) ? std::optional(declared_overlap(actual, reference))
                                                       : std::nullopt;
}

// A gradient that is None stands for zeros, laid out as its parameter.
std::optional<TensorSum> value_of(const RecordedTensor& initial, const TensorEvent* event) {
  if (event == nullptr || event->hash.empty()) {
    return TensorSum{.terms = {}, .shape = initial.event->shape};
  }
  return TensorSum::reduced({.run = initial.run, .log = initial.log, .event = event});
}

class ParameterPairBuilder {
 public:
  explicit ParameterPairBuilder(Comparison& comparison)
      : comparison_(comparison), mapped_(comparison.layout.reference.size()) {
    for (const RankLayout& rank : comparison.layout.ranks) {
      for (const LocalParameter& parameter : rank.parameters) {
        const TensorEvent& event = *parameter.initial.event;
        for (const ShardMap& mapping : parameter.mappings) {
          mapped_[mapping.index].push_back({&parameter, &mapping});
        }
        const bool placed =
            std::ranges::any_of(parameter.mappings, [](const ShardMap& mapping) { return !mapping.spans.empty(); });
        if (!placed && tensor::numel_of(event.shape) > 0) {
          rule_out_pass(event.name, "it matches no parameter of the reference",
                        fmt::format("{} {} on rank {} matches no parameter of the reference", event.name,
                                    report::describe_shape(event.shape), rank.log->rank));
        }
      }
    }
    for (const RankLog& log : comparison.reference->ranks) {
      for (const CallEvent& call : log.calls) {
        first_use_.try_emplace({call.model, call.name}, static_cast<double>(first_use_.size()));
      }
    }
    for (const Run* run : {comparison.reference, comparison.actual}) {
      for (const RankLog& log : run->ranks) {
        for (const TensorEvent& event : log.tensors) {
          if (is_unclipped(event)) {
            clipped_iterations_.insert(event.iteration);
          }
        }
      }
    }
    for (const RankLog& log : comparison.actual->ranks) {
      for (const CallEvent& call : log.calls) {
        called_.emplace(&log, ModulePath{call.model, call.name});
      }
    }
    drop_idle_copies();
  }

  void build() {
    for (size_t index = 0; index < mapped_.size(); ++index) {
      add_parameter(index);
    }
    if (has_unmatched_buffer_ && !has_gradient_) {
      rule_out_pass("gradients", "they lie in tensors that could not be matched",
                    "the tensors that the reference's optimizer holds match none of the ranks'");
    }
  }

 private:
  void add_parameter(size_t index) {
    const RecordedTensor& source = comparison_.layout.reference[index];
    TensorPair initial = new_pair(index, Phase::kInit, source.event->iteration, TensorSum::of(source));
    for (const MappedParameter& mapped : mapped_[index]) {
      initial.add(TensorSum::of(mapped.parameter->initial), mapped.parameter->initial.log->rank, mapped.mapping->spans);
    }
    // A flat buffer of the reference's optimizer needs no counterpart, because the model's weights show its effect.
    if (initial.shards.empty() && source.event->model < 0 && !comparison_.layout.paired &&
        std::ranges::any_of(
            comparison_.layout.reference, [](const RecordedTensor& s) { return s.event->model >= 0; })) {
      comparison_.unchecked.push_back({source.event->name, "only the reference's optimizer has this tensor"});
      has_unmatched_buffer_ = true;
      return;
    }
    const size_t unaligned = comparison_.unaligned.size();
    if (!measure_and_add(std::move(initial))) {
      // Its gradients and updates are split in the same way.
      for (size_t i = unaligned, end = comparison_.unaligned.size(); i < end; ++i) {
        const RecordedTensor weight = comparison_.unaligned[i];
        for (const Role role : {Role::kGradient, Role::kUpdated}) {
          if (const TensorEvent* event = parameter_event(weight, role, weight.event->iteration); event != nullptr) {
            comparison_.unaligned.push_back({weight.run, weight.log, event});
          }
        }
      }
      return;
    }
    if (!comparison_.pairs.back().total.same_bits && is_unused(index)) {
      comparison_.pairs.pop_back();
      comparison_.unchecked.push_back({source.event->name, "it differs, but no rank uses it in these steps"});
      return;
    }
    const std::optional<int> equalised = equalised_before_use(index);
    if (equalised) {
      comparison_.pairs.pop_back();
      comparison_.unchecked.push_back({"the first values of " + source.event->name,
                                       "the ranks' copies differ, but are made equal before they are used"});
    }
    for (int iteration = equalised.value_or(source.event->iteration); iteration < comparison_.iterations; ++iteration) {
      if (clipped_iterations_.contains(iteration)) {
        add_gradient(index, iteration, true);
      }
      add_gradient(index, iteration, false);
      add_update(index, iteration);
    }
  }

  [[nodiscard]] bool has_gradient(const RecordedTensor& source) const {
    for (int iteration = 0; iteration < comparison_.iterations; ++iteration) {
      const TensorEvent* gradient = parameter_event(source, Role::kGradient, iteration);
      if (gradient != nullptr && !gradient->hash.empty()) {
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] bool is_idle_copy(const MappedParameter& mapped) const {
    const RecordedTensor& source = mapped.parameter->initial;
    return !has_gradient(source) && source.event->aliases.empty() &&
           !called_.contains({source.log, parent_of(path_of(*source.event))});
  }

  // A model may keep a copy of itself for later, such as an average of its weights. A weight that is read without a
  // call of its module has a caller right above it, so only those in a whole uncalled branch count.
  [[nodiscard]] bool is_unused(size_t index) const {
    const RecordedTensor& source = comparison_.layout.reference[index];
    const ModulePath module = parent_of(path_of(*source.event));
    const auto is_called_or_trained = [&](const RecordedTensor& other) {
      const ModulePath path = parent_of(path_of(*other.event));
      return (path == module || parent_of(path) == parent_of(module)) &&
             (first_use_.contains(path) || has_gradient(other));
    };
    return source.event->model >= 0 && source.event->iteration == 0 &&
           (comparison_.iterations > 0 || !comparison_.has_fact(facts::kCompiled)) &&
           std::ranges::all_of(mapped_[index], [&](const MappedParameter& mapped) { return is_idle_copy(mapped); }) &&
           std::ranges::none_of(comparison_.layout.reference, is_called_or_trained);
  }

  // An average that is made before the weights are broadcast may be overwritten by its first update. Returns the
  // iteration after which its copies agree, if that precedes its first call.
  [[nodiscard]] std::optional<int> equalised_before_use(size_t index) const {
    const auto copies_agree = [&](int iteration) {
      const MappedParameter& first = mapped_[index].front();
      return std::ranges::all_of(mapped_[index], [&](const MappedParameter& other) {
        return other.mapping->spans != first.mapping->spans || weights_at(other.parameter->initial, iteration).hash ==
                                                                   weights_at(first.parameter->initial, iteration).hash;
      });
    };
    if (copies_agree(-1) || has_gradient(comparison_.layout.reference[index])) {
      return std::nullopt;
    }
    std::optional<int> first_call;
    for (const MappedParameter& mapped : mapped_[index]) {
      const RecordedTensor& copy = mapped.parameter->initial;
      const auto call = std::ranges::find(copy.log->calls, parent_of(path_of(*copy.event)),
                                          [](const CallEvent& each) { return ModulePath{each.model, each.name}; });
      if (call != copy.log->calls.end()) {
        first_call = std::min(first_call.value_or(call->iteration), call->iteration);
      }
    }
    for (int iteration = 0; iteration < first_call.value_or(0); ++iteration) {
      if (copies_agree(iteration)) {
        return iteration;
      }
    }
    return std::nullopt;
  }

  // A pipeline stage may keep the whole model and run only its own layers. Its unused layers are not replicas.
  void drop_idle_copies() {
    const auto is_idle = [&](const MappedParameter& mapped) { return is_idle_copy(mapped); };
    for (size_t index = 0; index < mapped_.size(); ++index) {
      const bool is_called = first_use_.contains(parent_of(path_of(*comparison_.layout.reference[index].event)));
      if (is_called && !std::ranges::all_of(mapped_[index], is_idle)) {
        std::erase_if(mapped_[index], is_idle);
      }
    }
  }

  void rule_out_pass(const std::string& name, const char* why, std::string reason) {
    comparison_.unchecked.push_back({name, why});
    comparison_.inconclusive_reasons.push_back(std::move(reason));
  }

  // A parameter's gradient is complete when the backward pass has come back to its first use.
  [[nodiscard]] double backward_order(size_t index) const {
    const TensorEvent& event = *comparison_.layout.reference[index].event;
    ModulePath module = parent_of(path_of(event));
    while (!first_use_.contains(module) && !module.second.empty()) {
      module = parent_of(module);
    }
    const double use = first_use_.contains(module) ? first_use_.at(module) : 0;
    // The root module returns last, but its own parameters are usually used first. The calls inside a compiled model
    // are not recorded, so its parameters are ordered by definition.
    const double tie = static_cast<double>(index) / static_cast<double>(mapped_.size());
    return module.second.empty() ? 1 - tie : -use + (tie / 2) - 1;
  }

  [[nodiscard]] TensorPair new_pair(size_t index, Phase phase, int iteration, TensorSum reference) const {
    const RecordedTensor& source = comparison_.layout.reference[index];
    return {.reference = std::move(reference),
            .phase = phase,
            .iteration = iteration,
            .step = comparison_.step_of(iteration),
            .order = phase == Phase::kBackward ? backward_order(index) : static_cast<double>(index),
            .name = source.event->name,
            .model = source.event->model,
            .log = source.log,
            .alignment = alignment_of(index)};
  }

  [[nodiscard]] Alignment alignment_of(size_t index) const {
    Alignment weakest = Alignment::kDeclared;
    for (const auto& [parameter, mapping] : mapped_[index]) {
      const bool is_declared =
          whole_shape(*parameter->initial.event) == whole_shape(*comparison_.layout.reference[index].event);
      weakest =
          std::max(weakest, mapping->guessed ? Alignment::kGuessed : (is_declared ? weakest : Alignment::kProved));
    }
    return weakest;
  }

  bool measure_and_add(TensorPair pair) {
    if (!pair.measure()) {
      std::ranges::copy(pair.terms(), std::back_inserter(comparison_.unaligned));
      rule_out_pass(
          pair.name, kUnalignedSketch,
          fmt::format("the {} of {} cannot be compared: {}", noun_of(pair.phase), pair.name, kUnalignedSketch));
      return false;
    }
    const bool placed = !pair.shards.empty();
    if (!pair.covered) {
      const char* what = pair.phase == Phase::kBackward ? "the gradient of " : "";
      rule_out_pass(
          pair.name, "the ranks do not hold all of it",
          fmt::format("{}{} {} of the reference is {}", what, pair.name, report::describe_shape(pair.reference.shape),
                      placed ? "held only in part by the ranks" : "on no rank"));
    }
    if (placed) {
      comparison_.pairs.push_back(std::move(pair));
    }
    return placed;
  }

  // Adds the copies that an optimizer holds, and then the others if those leave a part out or `all_copies` is set.
  template <typename Pick>
  void add_shards(TensorPair& pair, size_t index, const TensorEvent& reference, bool all_copies,
                  const Pick& pick) const {
    const TensorEvent& initial = *comparison_.layout.reference[index].event;
    Spans reached;
    for (const bool held : {true, false}) {
      if (!held && !all_copies && count_covered(reached) == tensor::numel_of(pair.reference.shape)) {
        return;
      }
      for (const MappedParameter& mapped : mapped_[index]) {
        const RecordedTensor& source = mapped.parameter->initial;
        const TensorEvent* actual = pick(source);
        // A rank that did not call the model in this iteration has not recorded its copy's current value.
        const bool is_outdated = pair.is_copy && parameter_event(source, Role::kUpdated, pair.iteration) == nullptr;
        if ((actual != nullptr && actual->held) != held || is_outdated) {
          continue;
        }
        auto value = value_of(source, actual);
        auto spans = spans_between(actual == nullptr || actual->hash.empty() ? *source.event : *actual,
                                   reference.hash.empty() ? initial : reference, mapped, initial);
        if (value && spans) {
          reached.insert(reached.end(), spans->begin(), spans->end());
          const bool unchanged =
              pair.phase == Phase::kUpdate && actual->hash == weights_at(source, pair.iteration - 1).hash;
          pair.add(std::move(*value), source.log->rank, std::move(*spans), unchanged);
        }
      }
    }
  }

  void add_gradient(size_t index, int iteration, bool unclipped) {
    const RecordedTensor& source = comparison_.layout.reference[index];
    const auto gradient_of = [&](const RecordedTensor& initial) {
      return parameter_event(initial, Role::kGradient, iteration, unclipped);
    };
    const TensorEvent* reference = gradient_of(source);
    const std::optional<TensorSum> value = value_of(source, reference);
    if (reference == nullptr || !reference->held || !value) {
      return;
    }
    // If no rank has the gradient, the comparison of the update shows that the step is missing.
    if (std::ranges::none_of(mapped_[index],
                             [&](const MappedParameter& mapped) { return gradient_of(mapped.parameter->initial); })) {
      comparison_.unchecked.push_back(
          {"the gradient of " + source.event->name, "no optimizer on the ranks took it in that step"});
      return;
    }
    TensorPair pair = new_pair(index, Phase::kBackward, iteration, *value);
    pair.unclipped = unclipped;
    add_shards(pair, index, *reference, false, gradient_of);
    if (value->terms.empty() &&
        std::ranges::all_of(pair.shards, [](const Shard& shard) { return shard.value.terms.empty(); })) {
      return;
    }
    for (int earlier = iteration - 1; earlier >= 0 && !pair.previous; --earlier) {
      if (const TensorEvent* event = parameter_event(source, Role::kGradient, earlier, unclipped)) {
        pair.previous = value_of(source, event);
      }
    }
    has_gradient_ = true;
    measure_and_add(std::move(pair));
  }

  void add_update(size_t index, int iteration) {
    const RecordedTensor& source = comparison_.layout.reference[index];
    const TensorEvent* stepped = parameter_event(source, Role::kUpdated, iteration);
    const bool moved_on_a_rank = std::ranges::any_of(mapped_[index], [&](const MappedParameter& mapped) {
      const TensorEvent& now = weights_at(mapped.parameter->initial, iteration);
      return now.held && now.hash != weights_at(mapped.parameter->initial, iteration - 1).hash;
    });
    if (stepped == nullptr && !moved_on_a_rank) {
      return;
    }
    // The recording ends with the last step, before a sharded optimizer has spread the new weights.
    const bool is_last = iteration + 1 == comparison_.iterations;
    const bool is_copy = stepped != nullptr && !stepped->held;
    if (is_last && !comparison_.has_later_calls &&
        (comparison_.has_fact(facts::kLateUpdate) || (is_copy && comparison_.actual->ranks.front().stopped))) {
      if (has_gradient(source) || weights_at(source, iteration).hash != source.event->hash) {
        comparison_.unchecked.push_back({"the last update of " + source.event->name,
                                         "the recording ends before any new values can have been copied to it"});
      }
      return;
    }
    const TensorEvent& reference = weights_at(source, iteration);
    const std::optional<TensorSum> value = value_of(source, &reference);
    if (!value) {
      return;
    }
    TensorPair pair = new_pair(index, Phase::kUpdate, iteration, *value);
    const TensorEvent* restarted = parameter_event(source, Role::kRestarted, iteration - 1);
    pair.is_restarted = restarted != nullptr;
    pair.previous = value_of(source, pair.is_restarted ? restarted : &weights_at(source, iteration - 1));
    pair.is_copy = is_copy;
    pair.is_unused_in_reference = !has_held_gradient(source, iteration) &&
                                  std::ranges::any_of(mapped_[index], [&](const MappedParameter& mapped) {
                                    return has_held_gradient(mapped.parameter->initial, iteration);
                                  });
    add_shards(pair, index, reference, !is_last || !comparison_.actual->ranks.front().stopped,
               [&](const RecordedTensor& actual) { return &weights_at(actual, iteration); });
    if (is_copy && pair.shards.empty()) {
      comparison_.unchecked.push_back({"the update of " + source.event->name, "no rank called its model in that step"});
      return;
    }
    measure_and_add(std::move(pair));
  }

  Comparison& comparison_;
  std::vector<std::vector<MappedParameter>> mapped_;
  std::map<ModulePath, double> first_use_;
  std::set<std::pair<const RankLog*, ModulePath>> called_;
  std::set<int> clipped_iterations_;
  bool has_unmatched_buffer_ = false;
  bool has_gradient_ = false;
};

}  // namespace

void add_parameter_pairs(Comparison& comparison) { ParameterPairBuilder(comparison).build(); }

}  // namespace rankwise::check
