#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "check/judge/comparison.hpp"
#include "check/judge/fit.hpp"
#include "check/judge/pass_matcher.hpp"
#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

bool is_same_on_all_ranks(const Target& target) {
  return target.pieces.size() == 1 && target.pieces[0].ranks.size() > 1;
}

// Counts and flags can be equal by chance.
bool is_varied(const tensor::TensorView& tensor) {
  std::set<double> values;
  for (std::int64_t i = 0; i < tensor.numel() && std::ssize(values) < tuning::kFewestForProof; ++i) {
    values.insert(std::isfinite(tensor.at(i)) ? tensor.at(i) : 0);
  }
  return std::ssize(values) == tuning::kFewestForProof;
}

class ActivationBuilder {
 public:
  explicit ActivationBuilder(Comparison& comparison) : comparison_(comparison), passes_(comparison) {}

  void build() {
    for (const Pass& pass : passes_.actual()) {
      add_pass(pass);
    }
    std::set<Target::Series> without_samples;
    for (const auto& [event, target] : targets_) {
      if (target.per_batch && is_same_on_all_ranks(target) && is_varied(target.pieces[0].value.open())) {
        without_samples.insert(target.series());
      }
    }
    for (auto& [event, target] : targets_) {
      // A reduced loss is the same on every rank, and then it must be the reference's too. What was the same for
      // different samples in one step, as a position bias is, does not depend on them in another.
      if (is_same_on_all_ranks(target) ? target.call->mark : without_samples.contains(target.series())) {
        target.per_batch = false;
      }
      target.measure();
      if (!target.pieces.empty()) {
        comparison_.targets.push_back(std::move(target));
      }
    }
    comparison_.gaps = passes_.gaps(false);
    comparison_.evaluation_gaps = passes_.gaps(true);
    comparison_.inputs_unaligned = passes_.inputs_unaligned();
    for (auto& [key, item] : left_out_) {
      comparison_.leave_out(std::move(item.name), std::move(item.why));
    }
  }

 private:
  void leave_out(const Pass& pass, const TensorEvent& event, const char* why) {
    // A pipeline's stages may all be of the model's class.
    const std::string name =
        event.name.empty() ? fmt::format("{} on rank {}", pass.root().type, pass.log->rank) : event.name;
    left_out_.try_emplace(
        event.key, report::Unchecked{(event.role == Role::kInput ? "the input of " : "the output of ") + name, why});
  }

  void add_tensor(const Pass& pass, const Source& mine, const Source* theirs, const Share& share, const CallEvent* call,
                  std::vector<KnownCut>& known) {
    const std::optional<Placement>& placement = mine.event->placement;
    for (size_t dim = 0; placement && dim < placement->held.size(); ++dim) {
      remember(known, {.cut = index_map_of(placement->held[dim]), .whole = placement->whole[dim], .is_declared = true});
    }
    auto fit = theirs == nullptr ? std::nullopt : fit_activation(mine.open(), theirs->open(), share, known);
    std::ranges::for_each(known, [](KnownCut& cut) { cut.is_declared = false; });
    if (!fit) {
      leave_out(pass, *mine.event,
                theirs == nullptr ? "the reference has no call that ends at the same place"
                                  : "its shape fits no part of the reference's");
      return;
    }
    const bool is_input = theirs->event->role == Role::kInput;
    const auto [place, is_new] = targets_.try_emplace(theirs->event);
    if (is_new) {
      place->second = {.expected = Composite::of(*theirs),
                       .phase = is_input ? report::Phase::kInput : report::Phase::kForward,
                       .round = passes_.round_of(*share.pass),
                       .step = comparison_.forward_only ? share.pass->ordinal : comparison_.step_of(call->round),
                       .order = static_cast<double>(theirs->event - theirs->log->tensors.data()),
                       .name = call->name,
                       .slot = theirs->event->slot,
                       .model = call->model,
                       .log = theirs->log,
                       .call = call,
                       .decisive = is_input || call->mark || returns(*share.pass, *theirs)};
    }
    Target& target = place->second;
    target.alignment = std::max(target.alignment, fit->alignment);
    target.contested |= fit->contested;
    target.per_batch |= fit->per_batch;
    if (fit->per_batch && count_mapped(share.samples) == std::ssize(share.samples) &&
        sample_sets_.emplace(theirs->event, share.samples).second) {
      target.parts.push_back(mine);
    }
    target.add(Composite::of(mine), mine.log->rank, std::move(fit->spans));
  }

  static void remember(std::vector<KnownCut>& known, KnownCut cut) {
    std::erase_if(known, [&](const KnownCut& other) { return other.whole == cut.whole && other.cut == cut.cut; });
    known.push_back(std::move(cut));
  }

  void remember_parameter_cuts(const Pass& pass, const CallEvent& call, std::vector<KnownCut>& known) const {
    for (const Holding& holding : passes_.layout_of(pass).holdings) {
      const TensorEvent& event = *holding.initial.event;
      if (!event.name.starts_with(call.name) || parent_of(path_of(event)) != Path{call.model, call.name}) {
        continue;
      }
      for (const Link& link : holding.links) {
        if (!link.cut.empty()) {
          remember(known, {link.cut, comparison_.layout.expected[link.expected].event->shape[link.dim]});
        }
      }
    }
  }

  void add_pass(const Pass& pass) {
    const std::vector<Share>& shares = passes_.shares_of(pass);
    for (const ModuleCall& call : pass.calls) {
      for (auto output = call.outputs.begin(); shares.empty() && output != call.outputs.end(); ++output) {
        leave_out(pass, *output->event, "no call in the reference had the same samples");
      }
    }
    for (const Share& share : shares) {
      const Pass& other = *share.pass;
      comparison_.batch_is_split |= shares.size() > 1 || std::ssize(share.samples) != share.expected_samples;
      std::vector<KnownCut> known;
      for (const Source& input : passes_.begins_like(pass, other) ? pass.inputs : std::vector<Source>{}) {
        if (!input.event->computed) {
          add_tensor(pass, input, in_slot(other.inputs, input.event->slot), share, &other.root(), known);
        }
      }
      for (size_t index = 0; index < pass.calls.size(); ++index) {
        const ModuleCall* twin = passes_.counterpart(pass, index, other);
        remember_parameter_cuts(pass, *pass.calls[index].event, known);
        for (const Source& output : pass.calls[index].outputs) {
          add_tensor(pass, output, twin == nullptr ? nullptr : in_slot(twin->outputs, output.event->slot), share,
                     twin == nullptr ? nullptr : twin->event, known);
        }
      }
    }
  }

  Comparison& comparison_;
  PassMatcher passes_;
  std::map<const TensorEvent*, Target> targets_;
  std::set<std::pair<const TensorEvent*, IndexMap>> sample_sets_;
  std::map<std::string, report::Unchecked> left_out_;
};

}  // namespace

void add_activation_targets(Comparison& comparison) { ActivationBuilder(comparison).build(); }

}  // namespace rankwise::check
