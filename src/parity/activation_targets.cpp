#include <algorithm>
#include <set>

#include "parity/comparison.hpp"
#include "parity/fit.hpp"
#include "parity/pass_matcher.hpp"

namespace rankwise {
namespace {

class ActivationBuilder {
 public:
  explicit ActivationBuilder(Comparison& comparison) : comparison_(comparison), passes_(comparison) {}

  void build() {
    for (const Pass& pass : passes_.actual()) {
      add_pass(pass);
    }
    for (auto& [event, target] : targets_) {
      // A reduced loss is the same on every rank, and then it must be the reference's too.
      const bool agreed = target.pieces.size() == 1 && target.pieces[0].ranks.size() > 1;
      target.certain = !doubted_.contains(event) || (target.call->mark && per_batch_.contains(event) && agreed);
      target.measure();
      if (!target.pieces.empty()) {
        comparison_.targets.push_back(std::move(target));
      }
    }
    comparison_.gaps = passes_.gaps();
    comparison_.inputs_unaligned = passes_.inputs_unaligned();
    comparison_.not_compared += std::ssize(left_out_);
  }

 private:
  void add_tensor(const Source& mine, const Source* theirs, const Share& share, const CallEvent* call,
                  std::vector<KnownCut>& known) {
    const std::optional<Placement>& placement = mine.event->placement;
    for (size_t dim = 0; placement && dim < placement->held.size(); ++dim) {
      remember(known, {.cut = index_map_of(placement->held[dim]), .whole = placement->whole[dim]});
    }
    auto fit = theirs == nullptr ? std::nullopt : fit_activation(mine.open(), theirs->open(), share, known);
    if (!fit) {
      left_out_.insert(mine.event->key);
      return;
    }
    const bool is_input = theirs->event->role == Role::kInput;
    const auto [place, is_new] = targets_.try_emplace(theirs->event);
    if (is_new) {
      place->second = {.expected = Composite::of(*theirs),
                       .phase = is_input ? Phase::kInput : Phase::kForward,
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
    if (!fit->certain) {
      doubted_.insert(theirs->event);
    }
    if (fit->per_batch) {
      per_batch_.insert(theirs->event);
    }
    place->second.add(Composite::of(mine), mine.log->rank, std::move(fit->spans));
  }

  static void remember(std::vector<KnownCut>& known, KnownCut cut) {
    std::erase(known, cut);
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
        left_out_.insert(output->event->key);
      }
    }
    for (const Share& share : shares) {
      const Pass& other = *share.pass;
      comparison_.batch_is_split |= shares.size() > 1 || std::ssize(share.samples) != share.expected_samples;
      std::vector<KnownCut> known;
      for (const Source& input : passes_.begins_like(pass, other) ? pass.inputs : std::vector<Source>{}) {
        if (!input.event->computed) {
          add_tensor(input, in_slot(other.inputs, input.event->slot), share, &other.root(), known);
        }
      }
      for (size_t index = 0; index < pass.calls.size(); ++index) {
        const ModuleCall* twin = passes_.counterpart(pass, index, other);
        remember_parameter_cuts(pass, *pass.calls[index].event, known);
        for (const Source& output : pass.calls[index].outputs) {
          add_tensor(output, twin == nullptr ? nullptr : in_slot(twin->outputs, output.event->slot), share,
                     twin == nullptr ? nullptr : twin->event, known);
        }
      }
    }
  }

  Comparison& comparison_;
  PassMatcher passes_;
  std::map<const TensorEvent*, Target> targets_;
  std::set<const TensorEvent*> doubted_;
  std::set<const TensorEvent*> per_batch_;
  std::set<std::string> left_out_;
};

}  // namespace

void add_activation_targets(Comparison& comparison) { ActivationBuilder(comparison).build(); }

}  // namespace rankwise
