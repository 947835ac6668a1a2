#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "parity/comparison.hpp"

namespace rankwise {
namespace {

struct Holder {
  const Holding* holding;
  const Link* link;
};

bool same_layout(const TensorEvent& event, const TensorEvent& initial) {
  return numel_of(event.shape) == numel_of(initial.shape) &&
         (!event.placement || !initial.placement || event.placement->held == initial.placement->held);
}

// A DTensor's gradient need not be placed as its parameter is.
std::optional<Spans> spans_between(const TensorEvent& mine, const TensorEvent& theirs, const Holder& holder,
                                   const TensorEvent& expected_initial) {
  if (same_layout(mine, *holder.holding->initial.event) && same_layout(theirs, expected_initial)) {
    return holder.link->spans;
  }
  return whole_shape(mine) == whole_shape(theirs) ? std::optional(declared_overlap(mine, theirs)) : std::nullopt;
}

// The last recorded weights before `round` ends.
const TensorEvent& weights_at(const Source& initial, int round) {
  for (; round >= 0; --round) {
    if (const TensorEvent* event = parameter_event(initial, Role::kUpdated, round)) {
      return *event;
    }
  }
  return *initial.event;
}

// A gradient that is None stands for zeros, laid out as its parameter.
std::optional<Composite> value_of(const Source& initial, const TensorEvent* event) {
  if (event == nullptr || event->hash.empty()) {
    return Composite{.terms = {}, .shape = initial.event->shape};
  }
  return Composite::whole({.run = initial.run, .log = initial.log, .event = event});
}

class ParameterBuilder {
 public:
  explicit ParameterBuilder(Comparison& comparison)
      : comparison_(comparison), holders_(comparison.layout.expected.size()) {
    for (const RankLayout& rank : comparison.layout.ranks) {
      for (const Holding& holding : rank.holdings) {
        const TensorEvent& event = *holding.initial.event;
        for (const Link& link : holding.links) {
          holders_[link.expected].push_back({&holding, &link});
        }
        has_masters_ |= event.model < 0;
        const bool placed = std::ranges::any_of(holding.links, [](const Link& link) { return !link.spans.empty(); });
        if (!placed && numel_of(event.shape) > 0) {
          give_up(fmt::format("{} {} on rank {} matches no parameter of the reference", event.name,
                              describe_shape(event.shape), rank.log->rank));
        }
      }
    }
    for (const RankLog& log : comparison.reference->ranks) {
      for (const CallEvent& call : log.calls) {
        first_use_.try_emplace({call.model, call.name}, static_cast<double>(first_use_.size()));
      }
    }
    drop_idle_copies();
    copies_late_ = comparison.reference->fact("late_update") || comparison.actual->fact("late_update");
  }

  void add(size_t index) {
    const Source& source = comparison_.layout.expected[index];
    Target initial = begin(index, Phase::kInit, 0, Composite::of(source));
    for (const Holder& holder : holders_[index]) {
      initial.add(Composite::of(holder.holding->initial), holder.holding->initial.log->rank, holder.link->spans);
    }
    // The reference's own flat buffer need have no counterpart: the model's weights show its effect.
    if (initial.pieces.empty() && source.event->model < 0 && !comparison_.layout.paired && has_model_parameters()) {
      ++comparison_.not_compared;
      loose_unmatched_ = true;
      return;
    }
    if (!finish(std::move(initial))) {
      return;
    }
    for (int round = 0; round < comparison_.rounds; ++round) {
      add_gradient(index, round);
      add_update(index, round);
    }
  }

  void end() {
    if (loose_unmatched_ && !has_gradient_) {
      give_up("the tensors that the reference's optimizer holds match none of the ranks'");
    }
  }

 private:
  [[nodiscard]] bool has_model_parameters() const {
    return std::ranges::any_of(comparison_.layout.expected, [](const Source& s) { return s.event->model >= 0; });
  }

  // A pipeline stage may keep the whole model and run only its own layers. The rest are no replicas.
  void drop_idle_copies() {
    std::map<const RankLog*, std::set<Path>> called;
    for (const RankLog& log : comparison_.actual->ranks) {
      for (const CallEvent& call : log.calls) {
        called[&log].insert({call.model, call.name});
      }
    }
    const auto is_idle = [&](const Holder& holder) {
      const Source& source = holder.holding->initial;
      for (int round = 0; round < comparison_.rounds; ++round) {
        const TensorEvent* gradient = parameter_event(source, Role::kGradient, round);
        if (gradient != nullptr && !gradient->hash.empty()) {
          return false;
        }
      }
      return source.event->aliases.empty() && !called[source.log].contains(parent_of(path_of(*source.event)));
    };
    for (size_t index = 0; index < holders_.size(); ++index) {
      const bool is_called = first_use_.contains(parent_of(path_of(*comparison_.layout.expected[index].event)));
      if (is_called && !std::ranges::all_of(holders_[index], is_idle)) {
        std::erase_if(holders_[index], is_idle);
      }
    }
  }

  void give_up(std::string why) {
    ++comparison_.not_compared;
    comparison_.obstacles.push_back(std::move(why));
  }

  // A parameter's gradient is complete when the backward pass has come back to its first use.
  [[nodiscard]] double backward_order(size_t index) const {
    const TensorEvent& event = *comparison_.layout.expected[index].event;
    Path module = parent_of(path_of(event));
    while (!first_use_.contains(module) && !module.second.empty()) {
      module = parent_of(module);
    }
    const double use = first_use_.contains(module) ? first_use_.at(module) : 0;
    // The root returns last, but parameters of its own are as a rule used first. Among a compiled model's parameters,
    // whose uses are not seen, the order of definition stands in.
    const double tie = static_cast<double>(index) / static_cast<double>(holders_.size());
    return module.second.empty() ? 1 - tie : -use + (tie / 2) - 1;
  }

  [[nodiscard]] Target begin(size_t index, Phase phase, int round, Composite expected) const {
    const Source& source = comparison_.layout.expected[index];
    return {.expected = std::move(expected),
            .phase = phase,
            .round = round,
            .step = comparison_.step_of(round),
            .order = phase == Phase::kBackward ? backward_order(index) : static_cast<double>(index),
            .name = source.event->name,
            .model = source.event->model,
            .log = source.log,
            .guessed = std::ranges::any_of(holders_[index], [](const Holder& h) { return h.link->guessed; })};
  }

  bool finish(Target target) {
    target.measure();
    const bool placed = !target.pieces.empty();
    if (!target.covered) {
      const char* what = target.phase == Phase::kBackward ? "the gradient of " : "";
      give_up(fmt::format("{}{} {} of the reference is {}", what, target.name, describe_shape(target.expected.shape),
                          placed ? "held only in part by the ranks" : "on no rank"));
    }
    if (placed) {
      comparison_.targets.push_back(std::move(target));
    }
    return placed;
  }

  // Copies that an optimizer holds come first. The others count if those leave a part out, or if `all_copies`.
  template <typename Pick>
  void add_pieces(Target& target, size_t index, const TensorEvent& theirs, bool all_copies, const Pick& pick) const {
    const TensorEvent& initial = *comparison_.layout.expected[index].event;
    Spans reached;
    for (const bool held : {true, false}) {
      if (!held && !all_copies && count_covered(reached) == numel_of(target.expected.shape)) {
        return;
      }
      for (const Holder& holder : holders_[index]) {
        const Source& source = holder.holding->initial;
        const TensorEvent* mine = pick(source);
        if ((mine != nullptr && mine->held) != held) {
          continue;
        }
        auto value = value_of(source, mine);
        auto spans = spans_between(mine == nullptr || mine->hash.empty() ? *source.event : *mine,
                                   theirs.hash.empty() ? initial : theirs, holder, initial);
        if (value && spans) {
          reached.insert(reached.end(), spans->begin(), spans->end());
          target.add(std::move(*value), source.log->rank, std::move(*spans));
        }
      }
    }
  }

  void add_gradient(size_t index, int round) {
    const Source& source = comparison_.layout.expected[index];
    const TensorEvent* theirs = parameter_event(source, Role::kGradient, round);
    const std::optional<Composite> expected = value_of(source, theirs);
    if (theirs == nullptr || !theirs->held || !expected) {
      return;
    }
    Target target = begin(index, Phase::kBackward, round, *expected);
    add_pieces(target, index, *theirs, false,
               [&](const Source& mine) { return parameter_event(mine, Role::kGradient, round); });
    if (expected->terms.empty() &&
        std::ranges::all_of(target.pieces, [](const Piece& piece) { return piece.value.terms.empty(); })) {
      return;
    }
    for (int earlier = round - 1; earlier >= 0 && !target.before; --earlier) {
      if (const TensorEvent* event = parameter_event(source, Role::kGradient, earlier)) {
        target.before = value_of(source, event);
      }
    }
    has_gradient_ = true;
    finish(std::move(target));
  }

  void add_update(size_t index, int round) {
    const Source& source = comparison_.layout.expected[index];
    const TensorEvent* stepped = parameter_event(source, Role::kUpdated, round);
    const bool moved_on_a_rank = std::ranges::any_of(holders_[index], [&](const Holder& holder) {
      return weights_at(holder.holding->initial, round).hash != weights_at(holder.holding->initial, round - 1).hash;
    });
    if (stepped == nullptr && !moved_on_a_rank) {
      return;
    }
    // The recording ends with the last step, before a sharded optimizer has spread the new weights.
    const bool is_last = round + 1 == comparison_.rounds;
    if (is_last && (copies_late_ || (has_masters_ && stepped != nullptr && !stepped->held))) {
      ++comparison_.not_compared;
      return;
    }
    const TensorEvent& theirs = weights_at(source, round);
    const std::optional<Composite> expected = value_of(source, &theirs);
    if (!expected) {
      return;
    }
    Target target = begin(index, Phase::kUpdate, round, *expected);
    target.before = value_of(source, &weights_at(source, round - 1));
    add_pieces(target, index, theirs, !is_last || !comparison_.actual->ranks.front().stopped,
               [&](const Source& mine) { return &weights_at(mine, round); });
    finish(std::move(target));
  }

  Comparison& comparison_;
  std::vector<std::vector<Holder>> holders_;
  std::map<Path, double> first_use_;
  bool copies_late_ = false;
  bool has_masters_ = false;
  bool loose_unmatched_ = false;
  bool has_gradient_ = false;
};

}  // namespace

void add_parameter_targets(Comparison& comparison) {
  ParameterBuilder builder(comparison);
  for (size_t index = 0; index < comparison.layout.expected.size(); ++index) {
    builder.add(index);
  }
  builder.end();
}

}  // namespace rankwise
