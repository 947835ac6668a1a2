#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "check/judge/comparison.hpp"

namespace rankwise::check {
namespace {

struct Holder {
  const Holding* holding;
  const Link* link;
};

bool same_layout(const TensorEvent& event, const TensorEvent& initial) {
  return tensor::numel_of(event.shape) == tensor::numel_of(initial.shape) &&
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
        const bool placed = std::ranges::any_of(holding.links, [](const Link& link) { return !link.spans.empty(); });
        if (!placed && tensor::numel_of(event.shape) > 0) {
          give_up(event.name, "it matches no parameter of the reference",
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
          if (event.role == Role::kGradient && event.key.starts_with(fmt::format("{}/unclipped/", event.round))) {
            clipped_rounds_.insert(event.round);
          }
        }
      }
    }
    drop_idle_copies();
    copies_late_ = comparison.reference->fact("late_update") || comparison.actual->fact("late_update");
  }

  void add(size_t index) {
    const Source& source = comparison_.layout.expected[index];
    Target initial = begin(index, report::Phase::kInit, source.event->round, Composite::of(source));
    for (const Holder& holder : holders_[index]) {
      initial.add(Composite::of(holder.holding->initial), holder.holding->initial.log->rank, holder.link->spans);
    }
    // The reference's own flat buffer need have no counterpart: the model's weights show its effect.
    if (initial.pieces.empty() && source.event->model < 0 && !comparison_.layout.paired && has_model_parameters()) {
      comparison_.leave_out(source.event->name, "only the reference's optimizer has this tensor");
      loose_unmatched_ = true;
      return;
    }
    if (!finish(std::move(initial))) {
      return;
    }
    for (int round = source.event->round; round < comparison_.rounds; ++round) {
      if (clipped_rounds_.contains(round)) {
        add_gradient(index, round, true);
      }
      add_gradient(index, round, false);
      add_update(index, round);
    }
  }

  void end() {
    if (loose_unmatched_ && !has_gradient_) {
      give_up("gradients", "they lie in tensors that could not be matched",
              "the tensors that the reference's optimizer holds match none of the ranks'");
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

  void give_up(const std::string& name, const char* why, std::string obstacle) {
    comparison_.leave_out(name, why);
    comparison_.obstacles.push_back(std::move(obstacle));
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

  [[nodiscard]] Target begin(size_t index, report::Phase phase, int round, Composite expected) const {
    const Source& source = comparison_.layout.expected[index];
    return {.expected = std::move(expected),
            .phase = phase,
            .round = round,
            .step = comparison_.step_of(round),
            .order = phase == report::Phase::kBackward ? backward_order(index) : static_cast<double>(index),
            .name = source.event->name,
            .model = source.event->model,
            .log = source.log,
            .alignment = alignment_of(index)};
  }

  [[nodiscard]] Alignment alignment_of(size_t index) const {
    Alignment weakest = Alignment::kDeclared;
    for (const auto& [holding, link] : holders_[index]) {
      const bool is_declared =
          whole_shape(*holding->initial.event) == whole_shape(*comparison_.layout.expected[index].event);
      weakest = std::max(weakest, link->guessed ? Alignment::kGuessed : (is_declared ? weakest : Alignment::kProved));
    }
    return weakest;
  }

  bool finish(Target target) {
    target.measure();
    const bool placed = !target.pieces.empty();
    if (!target.covered) {
      const char* what = target.phase == report::Phase::kBackward ? "the gradient of " : "";
      give_up(target.name, "the ranks do not hold all of it",
              fmt::format("{}{} {} of the reference is {}", what, target.name,
                          report::describe_shape(target.expected.shape),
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
      if (!held && !all_copies && count_covered(reached) == tensor::numel_of(target.expected.shape)) {
        return;
      }
      for (const Holder& holder : holders_[index]) {
        const Source& source = holder.holding->initial;
        const TensorEvent* mine = pick(source);
        // A rank that did not call this model in the round has not said what its copy is now.
        const bool is_outdated = target.is_copy && parameter_event(source, Role::kUpdated, target.round) == nullptr;
        if ((mine != nullptr && mine->held) != held || is_outdated) {
          continue;
        }
        auto value = value_of(source, mine);
        auto spans = spans_between(mine == nullptr || mine->hash.empty() ? *source.event : *mine,
                                   theirs.hash.empty() ? initial : theirs, holder, initial);
        if (value && spans) {
          reached.insert(reached.end(), spans->begin(), spans->end());
          const bool unmoved =
              target.phase == report::Phase::kUpdate && mine->hash == weights_at(source, target.round - 1).hash;
          target.add(std::move(*value), source.log->rank, std::move(*spans), unmoved);
        }
      }
    }
  }

  void add_gradient(size_t index, int round, bool unclipped) {
    const Source& source = comparison_.layout.expected[index];
    const auto gradient_of = [&](const Source& holder) {
      return parameter_event(holder, Role::kGradient, round, unclipped);
    };
    const TensorEvent* theirs = gradient_of(source);
    const std::optional<Composite> expected = value_of(source, theirs);
    if (theirs == nullptr || !theirs->held || !expected) {
      return;
    }
    // The update then shows that the step is missing.
    if (std::ranges::none_of(holders_[index],
                             [&](const Holder& holder) { return gradient_of(holder.holding->initial); })) {
      comparison_.leave_out("the gradient of " + source.event->name, "no optimizer on the ranks took it in that step");
      return;
    }
    Target target = begin(index, report::Phase::kBackward, round, *expected);
    target.unclipped = unclipped;
    add_pieces(target, index, *theirs, false, gradient_of);
    if (expected->terms.empty() &&
        std::ranges::all_of(target.pieces, [](const Piece& piece) { return piece.value.terms.empty(); })) {
      return;
    }
    for (int earlier = round - 1; earlier >= 0 && !target.before; --earlier) {
      if (const TensorEvent* event = parameter_event(source, Role::kGradient, earlier, unclipped)) {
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
      const TensorEvent& now = weights_at(holder.holding->initial, round);
      return now.held && now.hash != weights_at(holder.holding->initial, round - 1).hash;
    });
    if (stepped == nullptr && !moved_on_a_rank) {
      return;
    }
    // The recording ends with the last step, before a sharded optimizer has spread the new weights.
    const bool is_last = round + 1 == comparison_.rounds;
    const bool is_copy = stepped != nullptr && !stepped->held;
    if (is_last && !comparison_.has_later_calls &&
        (copies_late_ || (is_copy && comparison_.actual->ranks.front().stopped))) {
      comparison_.leave_out("the last update of " + source.event->name,
                            "the recording ends before the new weights have been copied to their place");
      return;
    }
    const TensorEvent& theirs = weights_at(source, round);
    const std::optional<Composite> expected = value_of(source, &theirs);
    if (!expected) {
      return;
    }
    Target target = begin(index, report::Phase::kUpdate, round, *expected);
    target.before = value_of(source, &weights_at(source, round - 1));
    target.is_copy = is_copy;
    add_pieces(target, index, theirs, !is_last || !comparison_.actual->ranks.front().stopped,
               [&](const Source& mine) { return &weights_at(mine, round); });
    if (is_copy && target.pieces.empty()) {
      comparison_.leave_out("the update of " + source.event->name, "no rank called its model in that step");
      return;
    }
    finish(std::move(target));
  }

  Comparison& comparison_;
  std::vector<std::vector<Holder>> holders_;
  std::map<Path, double> first_use_;
  bool copies_late_ = false;
  std::set<int> clipped_rounds_;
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

}  // namespace rankwise::check
