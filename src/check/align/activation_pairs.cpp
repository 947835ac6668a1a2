#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "check/align/activation_map.hpp"
#include "check/align/comparison.hpp"
#include "check/align/pass_matcher.hpp"
#include "check/align/running_statistics.hpp"
#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

bool is_same_on_all_ranks(const TensorPair& pair) { return pair.shards.size() == 1 && pair.shards[0].ranks.size() > 1; }

// Whether a tensor has too many distinct values to equal another by chance, as counts and flags can.
bool is_varied(const tensor::TensorView& tensor) {
  std::set<double> values;
  for (std::int64_t i = 0; i < tensor.numel() && std::ssize(values) < tuning::kMinElementsForProof; ++i) {
    values.insert(std::isfinite(tensor.at(i)) ? tensor.at(i) : 0);
  }
  return std::ssize(values) == tuning::kMinElementsForProof;
}

// Whether a collate_fn has numbered something through its batch, such as the graph of each node. In a joined batch, a
// later rank's numbers then start higher.
bool is_numbered_through_batch(const TensorPair& pair) {
  if (pair.phase != Phase::kInput || tensor::is_floating(pair.reference.dtype()) || pair.total.error2 == 0) {
    return false;
  }
  const tensor::Tensor reference = pair.reference.open();
  return std::ranges::all_of(pair.shards, [&](const Shard& shard) {
    const tensor::Tensor actual = shard.value.open();
    std::set<double> offsets;
    for (const tensor::Span& span : shard.spans) {
      for (std::int64_t i = 0; i < span.count; ++i) {
        offsets.insert(reference.at(span.expected + i) - actual.at(span.actual + i));
      }
    }
    return offsets.size() == 1 && (*offsets.begin() > 0) == (shard.spans.front().expected > 0);
  });
}

class ActivationPairBuilder {
 public:
  explicit ActivationPairBuilder(Comparison& comparison)
      : comparison_(comparison), passes_(comparison), statistics_(comparison) {}

  void build() {
    for (const Pass& pass : passes_.actual()) {
      add_pass(pass);
    }
    std::set<TensorPair::Series> without_samples;
    for (const auto& [event, pair] : pairs_) {
      if (pair.per_batch && is_same_on_all_ranks(pair) &&
          is_varied(whole_or_row_sums(pair.shards[0].value.terms.front()))) {
        without_samples.insert(pair.series());
      }
    }
    for (auto& [event, pair] : pairs_) {
      // A marked value that is equal on every rank, such as a reduced loss, must equal the reference's. An output that
      // was equal for different samples in one step, such as a position bias, is independent of them in every step.
      if (is_same_on_all_ranks(pair) ? pair.call->mark : without_samples.contains(pair.series())) {
        pair.per_batch = false;
      }
      if (!pair.measure()) {
        std::ranges::copy(pair.terms(), std::back_inserter(comparison_.unaligned_outputs));
        left_out_.try_emplace(event->key, report::Unchecked{"the output of " + pair.display_name(), kUnalignedSketch});
      } else if (comparison_.reference->fact(facts::kJoined) && is_numbered_through_batch(pair)) {
        left_out_.try_emplace(event->key,
                              report::Unchecked{"the input " + pair.slot, "it is numbered through each batch"});
      } else if (!pair.shards.empty()) {
        comparison_.pairs.push_back(std::move(pair));
      }
    }
    comparison_.sample_mismatches = passes_.sample_mismatches(false);
    comparison_.evaluation_mismatches = passes_.sample_mismatches(true);
    comparison_.inputs_unaligned = passes_.inputs_unaligned();
    std::ranges::copy(left_out_ | std::views::values, std::back_inserter(comparison_.unchecked));
  }

 private:
  void add_unchecked(const Pass& pass, const TensorEvent& event, const char* why) {
    // The rank is named because a pipeline's stages may all have the model's class.
    const std::string name =
        event.name.empty() ? fmt::format("{} on rank {}", pass.root().type, pass.log->rank) : event.name;
    left_out_.try_emplace(event.key, report::Unchecked{fmt::format("the {} of {}", event.role.name(), name), why});
  }

  void add_tensor(const Pass& pass, const RecordedTensor& actual, const RecordedTensor* reference,
                  const SampleMap& sample_map, const CallEvent* call, std::vector<KnownSplit>& known) {
    const std::optional<Placement>& placement = actual.event->placement;
    for (size_t dim = 0; placement && dim < placement->held.size(); ++dim) {
      remember(known,
               {.indices = index_map_of(placement->held[dim]), .whole = placement->whole[dim], .is_declared = true});
    }
    bool needs_whole = false;
    auto map =
        reference == nullptr ? std::nullopt : align_activation(actual, *reference, sample_map, known, needs_whole);
    if (needs_whole) {
      comparison_.unaligned_outputs.insert(comparison_.unaligned_outputs.end(), {actual, *reference});
    }
    std::ranges::for_each(known, [](KnownSplit& split) { split.is_declared = false; });
    if (!map) {
      add_unchecked(pass, *actual.event,
                    reference == nullptr
                        ? "the reference has no call that ends at the same place"
                        : (needs_whole ? kUnalignedSketch : "its shape fits no part of the reference's"));
      return;
    }
    if (!sample_map.padding.sizes.empty()) {
      comparison_.padded.insert(actual.event);
    }
    const bool is_input = reference->event->role == Role::kInput;
    const auto [place, is_new] = pairs_.try_emplace(reference->event);
    if (is_new) {
      place->second = {
          .reference = TensorSum::of(*reference),
          .phase = is_input ? Phase::kInput : Phase::kForward,
          .iteration = passes_.iteration_of(*sample_map.pass),
          .step = comparison_.forward_only ? sample_map.pass->ordinal : comparison_.step_of(call->iteration),
          .order = static_cast<double>(reference->event - reference->log->tensors.data()),
          .name = call->name,
          .slot = reference->event->slot,
          .model = call->model,
          .log = reference->log,
          .call = call,
          .is_top_level = is_input || call->mark || returns(*sample_map.pass, *reference)};
    }
    TensorPair& pair = place->second;
    pair.alignment = std::max(pair.alignment, map->alignment);
    pair.is_ambiguous |= map->is_ambiguous;
    pair.per_batch |= map->per_batch;
    if (map->per_batch && count_mapped(sample_map.samples) == std::ssize(sample_map.samples) &&
        sample_sets_.emplace(reference->event, sample_map.samples).second) {
      pair.per_batch_values.push_back(actual);
    }
    pair.add(TensorSum::of(actual), actual.log->rank, std::move(map->spans));
  }

  static void remember(std::vector<KnownSplit>& known, KnownSplit split) {
    std::erase_if(
        known, [&](const KnownSplit& other) { return other.whole == split.whole && other.indices == split.indices; });
    known.push_back(std::move(split));
  }

  void remember_parameter_splits(const Pass& pass, const CallEvent& call, std::vector<KnownSplit>& known) const {
    for (const LocalParameter& parameter : passes_.layout_of(pass).parameters) {
      const TensorEvent& event = *parameter.initial.event;
      if (!event.name.starts_with(call.name) || parent_of(path_of(event)) != ModulePath{call.model, call.name}) {
        continue;
      }
      // A data-parallel wrapper gathers its shards before it uses them.
      const bool is_used_as_cut =
          event.placement && !event.placement->flat && !pass.log->facts.contains(facts::kDataParallel);
      for (size_t dim = 0; is_used_as_cut && dim < event.shape.size(); ++dim) {
        if (event.shape[dim] != event.placement->whole[dim]) {
          remember(known, {index_map_of(event.placement->held[dim]), event.placement->whole[dim]});
        }
      }
      for (const ShardMap& mapping : parameter.mappings) {
        if (!mapping.indices.empty()) {
          remember(known, {mapping.indices, comparison_.layout.reference[mapping.index].event->shape[mapping.dim]});
        }
      }
    }
  }

  void add_pass(const Pass& pass) {
    const std::vector<SampleMap>& sample_maps = passes_.sample_maps_of(pass);
    const bool has_own_statistics = comparison_.batch_is_split && statistics_.are_own_in(pass);
    if (has_own_statistics || sample_maps.empty()) {
      comparison_.unmatched_iterations.insert(pass.root().iteration);
    }
    if (has_own_statistics) {
      comparison_.own_evaluations.try_emplace(pass.root().iteration, &pass.root());
      for (const RecordedTensor& output : pass.calls.back().outputs) {
        add_unchecked(pass, *output.event, "it is an evaluation with the ranks' own running statistics");
      }
      return;
    }
    for (const ModuleCall& call : pass.calls) {
      for (auto output = call.outputs.begin(); sample_maps.empty() && output != call.outputs.end(); ++output) {
        add_unchecked(pass, *output->event, "no call in the reference had the same samples");
      }
    }
    for (const SampleMap& sample_map : sample_maps) {
      const Pass& other = *sample_map.pass;
      comparison_.batch_is_split |=
          sample_maps.size() > 1 || std::ssize(sample_map.samples) != sample_map.reference_samples;
      std::vector<KnownSplit> known;
      for (const auto& [size, whole] : sample_map.padding.sizes) {
        remember(known, {.indices = sample_map.padding.indices(size, whole), .whole = whole});
      }
      for (const RecordedTensor& input :
           passes_.starts_at_same_module(pass, other) ? pass.inputs : std::vector<RecordedTensor>{}) {
        if (!input.event->computed && !is_elsewhere_in_list(input, other)) {
          add_tensor(pass, input, find_slot(other.inputs, input.event->slot), sample_map, &other.root(), known);
        }
      }
      for (size_t index = 0; index < pass.calls.size(); ++index) {
        const ModuleCall* counterpart = passes_.find_counterpart(pass, index, other);
        remember_parameter_splits(pass, *pass.calls[index].event, known);
        for (const RecordedTensor& output : pass.calls[index].outputs) {
          add_tensor(pass, output,
                     counterpart == nullptr ? nullptr : find_slot(counterpart->outputs, output.event->slot), sample_map,
                     counterpart == nullptr ? nullptr : counterpart->event, known);
        }
      }
    }
  }

  Comparison& comparison_;
  PassMatcher passes_;
  RunningStatistics statistics_;
  std::map<const TensorEvent*, TensorPair> pairs_;
  std::set<std::pair<const TensorEvent*, IndexMap>> sample_sets_;
  std::map<std::string, report::Unchecked> left_out_;
};

}  // namespace

void add_activation_pairs(Comparison& comparison) { ActivationPairBuilder(comparison).build(); }

}  // namespace rankwise::check
