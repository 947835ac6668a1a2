#include "check/align/parameter_layout.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "check/align/shard_finder.hpp"
#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

bool same_place(const TensorEvent& first, const TensorEvent& second) {
  return first.key == second.key && first.shape == second.shape && whole_shape(first) == whole_shape(second) &&
         first.placement.has_value() == second.placement.has_value() &&
         (!first.placement || first.placement->held == second.placement->held);
}

bool have_one_layout(const Run& reference, const Run& actual) {
  return std::ranges::equal(reference.ranks, actual.ranks, [](const RankLog& first, const RankLog& second) {
    return first.rank == second.rank &&
           std::ranges::equal(first.with_role(Role::kInitial), second.with_role(Role::kInitial),
                              [](const TensorEvent* a, const TensorEvent* b) { return same_place(*a, *b); });
  });
}

std::vector<RecordedTensor> distinct_parameters(const Run& reference, bool keep_copies) {
  std::vector<RecordedTensor> distinct;
  std::set<std::string> seen;
  for (const RankLog& log : reference.ranks) {
    for (const auto& [event, key] : with_copy_keys(log)) {
      if ((seen.insert(key).second || keep_copies) && tensor::numel_of(event->shape) > 0) {
        distinct.push_back({.run = &reference, .log = &log, .event = event});
      }
    }
  }
  return distinct;
}

std::string without_numbers(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return name;
}

bool is_alike(const TensorEvent& first, const TensorEvent& second) {
  return whole_shape(first) == whole_shape(second) && without_numbers(first.name) == without_numbers(second.name);
}

const std::string& trained_hash(const RecordedTensor& initial) {
  return weights_at(initial, initial.log->steps.empty() ? 0 : initial.log->steps.back().iteration).hash;
}

using Parameters = std::set<const TensorEvent*>;

// Ranks that each draw their own layers or tables from one seed start with equal values, as replicas do. Returns those
// parameters that were taken for a replica but trained apart from it, while a like one of the reference is on no rank.
Parameters find_false_replicas(const ParameterLayout& layout) {
  std::map<size_t, const RecordedTensor*> first_holders;
  for (const RankLayout& rank : layout.ranks) {
    for (const LocalParameter& parameter : rank.parameters) {
      for (const ShardMap& mapping : parameter.mappings) {
        first_holders.try_emplace(mapping.index, &parameter.initial);
      }
    }
  }
  std::vector<const TensorEvent*> on_no_rank;
  for (size_t i = 0; i < layout.reference.size(); ++i) {
    if (!first_holders.contains(i) && layout.reference[i].event->model >= 0) {
      on_no_rank.push_back(layout.reference[i].event);
    }
  }
  Parameters found;
  for (const RankLayout& rank : layout.ranks) {
    for (const auto& [initial, mappings] : rank.parameters) {
      const TensorEvent& event = *initial.event;
      const RecordedTensor& first = mappings.empty() ? initial : *first_holders.at(mappings[0].index);
      if (first.log != rank.log && !event.placement && first.event->hash == event.hash &&
          std::ranges::any_of(on_no_rank, [&](const TensorEvent* other) { return is_alike(*other, event); }) &&
          trained_hash(first) != trained_hash(initial)) {
        found.insert(&event);
      }
    }
  }
  return found;
}

class ParameterMatcher {
 public:
  ParameterMatcher(ParameterLayout& layout, Parameters false_replicas)
      : layout_(layout), finder_(layout.reference, layout.unaligned), false_replicas_(std::move(false_replicas)) {
    for (size_t i = 0; i < layout.reference.size(); ++i) {
      const TensorEvent& event = *layout.reference[i].event;
      by_name_[event.name].push_back(i);
      for (const std::string& alias : event.aliases) {
        by_name_[alias].push_back(i);
      }
      if (event.model >= 0) {
        names_.insert(event.name);
        model_parameters_.push_back(i);
      }
    }
  }

  void match_all() {
    find_unnamed_shapes();
    for (RankLayout& rank : layout_.ranks) {
      std::set<std::string> names;
      for (const LocalParameter& parameter : rank.parameters) {
        if (parameter.initial.event->model >= 0) {
          names.insert(parameter.initial.event->name);
        }
      }
      rank.has_every_name = layout_.paired || names == names_;
    }
    // Matrices come first, because a vector takes its split from a matrix of the same module.
    for (const bool matrices : {true, false}) {
      for (const bool is_last_pass : {false, true}) {
        for (RankLayout& rank : layout_.ranks) {
          for (LocalParameter& parameter : rank.parameters) {
            const TensorEvent& event = *parameter.initial.event;
            if ((whole_shape(event).size() > 1) == matrices && parameter.mappings.empty() &&
                tensor::numel_of(event.shape) > 0) {
              match(rank, parameter, is_last_pass);
            }
          }
        }
      }
      for (size_t i = 0; i < layout_.reference.size(); ++i) {
        const TensorEvent& event = *layout_.reference[i].event;
        if ((event.shape.size() > 1) == matrices && shards_of(i).size() == 1) {
          finder_.assign_missing_slices(i, layout_.ranks);
        }
      }
    }
  }

 private:
  [[nodiscard]] ModulePath path(size_t index) const { return path_of(*layout_.reference[index].event); }

  [[nodiscard]] std::vector<size_t> with_name(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::vector<size_t>{} : found->second;
  }

  // The reference's parameters that have the name of `event`, and its shape in all dimensions but at most one.
  [[nodiscard]] std::vector<size_t> with_name_and_shape(const TensorEvent& event) const {
    std::vector<size_t> found = with_name(event.name);
    const tensor::Shape& shape = whole_shape(event);
    std::erase_if(found, [&](size_t i) {
      const tensor::Shape& whole = whole_shape(*layout_.reference[i].event);
      return shape != whole && !only_differing_dim(shape, whole);
    });
    return found;
  }

  // Stages that number their layers from 0 leave some of the reference's names on no rank.
  void find_unnamed_shapes() {
    std::set<size_t> named;
    for (const RankLayout& rank : layout_.ranks) {
      for (const LocalParameter& parameter : rank.parameters) {
        std::ranges::copy(with_name_and_shape(*parameter.initial.event), std::inserter(named, named.end()));
      }
    }
    for (const size_t index : model_parameters_) {
      if (!named.contains(index)) {
        unnamed_shapes_.insert(whole_shape(*layout_.reference[index].event));
      }
    }
  }

  // Stages with one seed draw equal values for different layers, so a name outranks values unless it may be renumbered.
  [[nodiscard]] bool has_trusted_name(const TensorEvent& event) const {
    const std::vector<size_t> found = with_name_and_shape(event);
    return !found.empty() && !unnamed_shapes_.contains(whole_shape(event)) &&
           (unnamed_shapes_.empty() || whole_shape(*layout_.reference[found.front()].event) == whole_shape(event));
  }

  // The reference's shards of one parameter.
  [[nodiscard]] std::vector<size_t> shards_of(size_t index) const {
    std::vector<size_t> all = with_name(path(index).second);
    std::erase_if(all, [&](size_t other) { return path(other) != path(index); });
    return all;
  }

  [[nodiscard]] std::vector<size_t> find_by_name(const RankLayout& rank, const LocalParameter& parameter) const {
    const TensorEvent& event = *parameter.initial.event;
    const ModulePath guess = rank.name_map.translate(path_of(event)).value_or(path_of(event));
    std::vector<size_t> found = with_name(guess.second);
    for (auto alias = event.aliases.begin(); found.empty() && alias != event.aliases.end(); ++alias) {
      found = with_name(*alias);
    }
    const auto narrow = [&](const auto& keep) {
      if (std::ranges::any_of(found, keep)) {
        std::erase_if(found, std::not_fn(keep));
      }
    };
    narrow([&](size_t i) { return path(i).first == guess.first; });
    if (layout_.paired) {
      narrow([&](size_t i) { return layout_.reference[i].log->rank == rank.log->rank; });
    }
    return found;
  }

  std::vector<ShardMap> map_to(const RankLayout& rank, const LocalParameter& parameter,
                               const std::vector<size_t>& candidates) {
    std::vector<ShardMap> mappings;
    for (const size_t index : candidates) {
      std::optional<ShardMap> mapping = finder_.by_placement(parameter, index);
      mapping = mapping ? mapping : finder_.by_slices(parameter, index, rank);
      if (mapping && (!mapping->spans.empty() || candidates.size() == 1)) {
        mappings.push_back(std::move(*mapping));
      }
    }
    return mappings;
  }

  [[nodiscard]] std::vector<ShardMap> only_exact(const LocalParameter& parameter,
                                                 std::vector<ShardMap> mappings) const {
    std::erase_if(mappings, [&](const ShardMap& mapping) { return !finder_.is_exact(parameter, mapping); });
    return mappings;
  }

  // Picks one of several parameters with equal values: by the neighbours' names, or else by the gradient.
  [[nodiscard]] std::vector<ShardMap> choose_among_equal(const RankLayout& rank, const LocalParameter& parameter,
                                                         std::vector<ShardMap> mappings) const {
    const ModulePath own = path_of(*parameter.initial.event);
    const std::optional<ModulePath> predicted = rank.name_map.translate(own);
    const bool is_predicted =
        std::ranges::any_of(mappings, [&](const ShardMap& m) { return path(m.index) == predicted; });
    ModulePath best;
    double best_score = -1;
    for (const ShardMap& mapping : mappings) {
      const ModulePath candidate = path(mapping.index);
      const double similarity = is_predicted ? 0 : finder_.gradient_similarity(parameter, mapping);
      // A gradient that resembles no candidate's is wrong. The best guess is then the first one not yet taken.
      const double score =
          is_predicted ? static_cast<double>(candidate == predicted)
          : similarity > tuning::kMinGradientCosine
              ? 2 + similarity + (candidate.second == own.second ? 1e-6 : 0)
              : static_cast<double>(!taken_.contains(candidate)) + (candidate.second == own.second ? 0.5 : 0);
      if (score > best_score) {
        best_score = score;
        best = candidate;
      }
    }
    std::erase_if(mappings, [&](const ShardMap& mapping) { return path(mapping.index) != best; });
    return mappings;
  }

  // Searching every parameter for a shard is slow, so that is done only if no whole parameter is equal.
  std::vector<ShardMap> equal_in_value(const RankLayout& rank, const LocalParameter& parameter) {
    const std::vector<size_t> named = find_by_name(rank, parameter);
    std::vector<size_t> likely = model_parameters_;
    std::erase_if(likely, [&](size_t i) {
      return whole_shape(*layout_.reference[i].event) != whole_shape(*parameter.initial.event) &&
             std::ranges::count(named, i) == 0;
    });
    std::vector<ShardMap> mappings = only_exact(parameter, map_to(rank, parameter, likely));
    return mappings.empty() ? only_exact(parameter, map_to(rank, parameter, model_parameters_)) : mappings;
  }

  // Ranks that number their own layers or tables from 0, and draw their own values for them, take the reference's in
  // order. A replica takes what its first copy took.
  std::vector<ShardMap> next_in_order(const RankLayout& rank, const LocalParameter& parameter) {
    const TensorEvent& event = *parameter.initial.event;
    const bool is_false_replica = false_replicas_.contains(&event);
    std::vector<size_t>& chosen =
        in_order_[event.name + (is_false_replica ? trained_hash(parameter.initial) : event.hash)];
    const auto fits = [&](size_t i) {
      return !taken_.contains(path(i)) && is_alike(*layout_.reference[i].event, event);
    };
    for (const std::vector<size_t>& candidates : {find_by_name(rank, parameter), model_parameters_}) {
      if (const auto first = std::ranges::find_if(candidates, fits); chosen.empty() && first != candidates.end()) {
        chosen = shards_of(*first);
      }
    }
    std::vector<ShardMap> mappings = map_to(rank, parameter, chosen);
    for (ShardMap& mapping : mappings) {
      mapping.guessed |= path(mapping.index).second != event.name && !finder_.is_exact(parameter, mapping);
    }
    return mappings;
  }

  std::vector<ShardMap> search_flat(const LocalParameter& parameter, const std::vector<size_t>& named) {
    std::vector<ShardMap> mappings = finder_.by_flat_search(parameter, named);
    if (mappings.empty() && failed_searches_ < tuning::kMaxFlatMisses) {
      mappings = finder_.by_flat_search(parameter, model_parameters_);
      failed_searches_ += mappings.empty() ? 1 : 0;
    }
    return mappings;
  }

  // A model that is built after some steps, as from a checkpoint, has weights that match the reference's only up to
  // rounding. It is split as the rank's first model of its class is.
  [[nodiscard]] const LocalParameter* earlier_twin(const RankLayout& rank, const LocalParameter& parameter) const {
    const TensorEvent& event = *parameter.initial.event;
    const std::vector<std::string>& types = rank.log->model_types;
    if (event.iteration == 0 || event.model < 0 || event.placement || layout_.paired) {
      return nullptr;
    }
    const auto twin = std::ranges::find_if(rank.parameters, [&](const LocalParameter& other) {
      const TensorEvent& first = *other.initial.event;
      return first.iteration == 0 && first.model >= 0 && first.name == event.name && first.shape == event.shape &&
             !first.placement && types.at(first.model) == types.at(event.model);
    });
    return twin == rank.parameters.end() ? nullptr : &*twin;
  }

  [[nodiscard]] std::vector<ShardMap> mappings_like(const LocalParameter& twin, const TensorEvent& event) const {
    std::vector<ShardMap> mappings;
    for (ShardMap mapping : twin.mappings) {
      const RecordedTensor& first = layout_.reference[mapping.index];
      std::vector<size_t> later = with_name(first.event->name);
      std::erase_if(later, [&](size_t i) {
        const RecordedTensor& other = layout_.reference[i];
        return other.log != first.log || other.event->iteration != event.iteration ||
               other.event->shape != first.event->shape;
      });
      if (later.size() == 1) {
        mapping.index = later.front();
        mappings.push_back(std::move(mapping));
      }
    }
    return mappings;
  }

  // The first pass maps only parameters whose values are unambiguous, which fills the name map for the last pass.
  void match(RankLayout& rank, LocalParameter& parameter, bool is_last_pass) {
    const TensorEvent& event = *parameter.initial.event;
    if (const LocalParameter* twin = earlier_twin(rank, parameter)) {
      parameter.mappings = mappings_like(*twin, event);
      if (!parameter.mappings.empty()) {
        learn_names(rank, parameter);
      }
      if (!parameter.mappings.empty() || (twin->mappings.empty() && !is_last_pass)) {
        return;
      }
    }
    std::vector<ShardMap> mappings;
    if (false_replicas_.contains(&event)) {
      if (!is_last_pass) {
        return;
      }
      mappings = next_in_order(rank, parameter);
    } else if (!rank.has_every_name && event.model >= 0 && !has_trusted_name(event)) {
      mappings = equal_in_value(rank, parameter);
      // From one seed, a smaller table is drawn as the first rows of a larger one that another rank holds.
      std::erase_if(mappings, [&](const ShardMap& mapping) {
        return !mapping.indices.empty() && held_whole_.contains(mapping.index) && unnamed_shapes_.contains(event.shape);
      });
      const auto is_other = [&](const ShardMap& mapping) { return path(mapping.index) != path(mappings[0].index); };
      if (std::ranges::any_of(mappings, is_other)) {
        mappings = is_last_pass ? choose_among_equal(rank, parameter, std::move(mappings)) : std::vector<ShardMap>{};
      }
      if (mappings.empty() && !is_last_pass) {
        return;
      }
      if (mappings.empty() && !event.placement && unnamed_shapes_.contains(event.shape)) {
        mappings = next_in_order(rank, parameter);
      }
    }
    const std::vector<size_t> named = find_by_name(rank, parameter);
    const bool is_buffer = event.model < 0 && !layout_.paired;
    if (mappings.empty()) {
      mappings = map_to(rank, parameter, named);
      if (auto exact = only_exact(parameter, mappings); (mappings.size() > 1 && !exact.empty()) || is_buffer) {
        mappings = std::move(exact);
      }
    }
    if (is_buffer && mappings.size() == 1 && !mappings[0].indices.empty()) {
      mappings.clear();  // A flat buffer is full of constant runs, which mislead the search for single slices.
    }
    if (const auto chunk =
            is_buffer && mappings.empty() && named.size() == 1 ? finder_.by_chunk(parameter, named[0]) : std::nullopt) {
      mappings = {*chunk};
    }
    if (mappings.empty() && is_last_pass) {
      parameter.mappings = search_flat(parameter, named);
      parameter.mappings = parameter.mappings.empty() ? map_to(rank, parameter, named) : parameter.mappings;
    } else if (!mappings.empty()) {
      parameter.mappings = std::move(mappings);
      taken_.insert(path(parameter.mappings[0].index));
      if (event.shape == layout_.reference[parameter.mappings[0].index].event->shape) {
        held_whole_.insert(parameter.mappings[0].index);
      }
      learn_names(rank, parameter);
    }
  }

  void learn_names(RankLayout& rank, const LocalParameter& parameter) const {
    const TensorEvent& event = *parameter.initial.event;
    const TensorEvent& reference = *layout_.reference[parameter.mappings[0].index].event;
    const bool is_alias = std::ranges::find(reference.aliases, event.name) != reference.aliases.end();
    if (is_alias || event.name == reference.name) {
      rank.name_map.learn(path_of(event), {reference.model, event.name});
    } else if (event.aliases.empty() && reference.aliases.empty()) {  // A tied weight could be any of its modules.
      rank.name_map.learn(path_of(event), path_of(reference));
    }
  }

  ParameterLayout& layout_;
  ShardFinder finder_;
  Parameters false_replicas_;
  std::map<std::string, std::vector<size_t>> by_name_;
  std::set<std::string> names_;
  std::set<tensor::Shape> unnamed_shapes_;
  std::set<ModulePath> taken_;
  std::set<size_t> held_whole_;
  std::map<std::string, std::vector<size_t>> in_order_;  // By the name and the values of a rank's parameter.
  int failed_searches_ = 0;
  std::vector<size_t> model_parameters_;
};

ParameterLayout match_parameters(const Run& reference, const Run& actual, Parameters false_replicas) {
  ParameterLayout layout;
  layout.paired = have_one_layout(reference, actual);
  layout.reference = distinct_parameters(reference, layout.paired);
  for (const RankLog& log : actual.ranks) {
    RankLayout& rank = layout.ranks.emplace_back(RankLayout{.log = &log});
    for (const TensorEvent* event : log.with_role(Role::kInitial)) {
      rank.parameters.push_back({.initial = {&actual, &log, event}});
    }
  }
  ParameterMatcher(layout, std::move(false_replicas)).match_all();
  return layout;
}

}  // namespace

std::vector<std::pair<const TensorEvent*, std::string>> with_copy_keys(const RankLog& log) {
  const std::vector<const TensorEvent*> weights = log.with_role(Role::kInitial);
  std::map<ModulePath, std::string> contents;
  for (const TensorEvent* event : weights) {
    std::string& content = contents[parent_of(path_of(*event))];
    content += event->hash;
    for (const auto& ranges : event->placement.value_or(Placement{}).held) {
      content += fmt::format("@{}", ranges.empty() ? -1 : ranges.front().start);
    }
  }
  std::vector<std::pair<const TensorEvent*, std::string>> keyed;
  keyed.reserve(weights.size());
  for (const TensorEvent* event : weights) {
    keyed.emplace_back(event, event->key + contents[parent_of(path_of(*event))]);
  }
  return keyed;
}

const TensorEvent* parameter_event(const RecordedTensor& initial, Role role, int iteration, bool unclipped) {
  const auto find = [&](std::string_view kind) {
    return initial.log->find(fmt::format("{}/{}/{}/{}", iteration, kind, initial.event->model, initial.event->name));
  };
  const TensorEvent* earlier = unclipped ? find("unclipped") : nullptr;
  return earlier != nullptr ? earlier : find(role.name());
}

bool has_held_gradient(const RecordedTensor& initial, int iteration) {
  const TensorEvent* gradient = parameter_event(initial, Role::kGradient, iteration);
  return gradient != nullptr && gradient->held && !gradient->hash.empty();
}

const TensorEvent& weights_at(const RecordedTensor& initial, int iteration) {
  for (; iteration >= 0; --iteration) {
    if (const TensorEvent* event = parameter_event(initial, Role::kUpdated, iteration)) {
      return *event;
    }
  }
  return *initial.event;
}

ParameterLayout infer_layout(const Run& reference, const Run& actual) {
  ParameterLayout layout = match_parameters(reference, actual, {});
  if (Parameters false_replicas = find_false_replicas(layout); !false_replicas.empty()) {
    layout = match_parameters(reference, actual, std::move(false_replicas));
  }
  return layout;
}

}  // namespace rankwise::check
