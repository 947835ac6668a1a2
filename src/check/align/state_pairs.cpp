#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "check/align/comparison.hpp"
#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using StateId = std::tuple<Role, ModulePath, std::string>;

/// The values that one tensor of state has had on one rank, in order.
struct History {
  std::vector<const TensorEvent*> events;

  [[nodiscard]] const TensorEvent* at(int iteration) const {
    const auto later = std::ranges::upper_bound(events, iteration, {}, &TensorEvent::iteration);
    return later == events.begin() ? nullptr : *std::prev(later);
  }
  [[nodiscard]] bool changes_at(int iteration) const {
    return at(iteration) != nullptr && at(iteration)->iteration == iteration;
  }
};
using Histories = std::map<StateId, History>;

Histories histories_of(const RankLog& log) {
  constexpr std::array kRoles{Role::kBuffer, Role::kStatistics, Role::kKept, Role::kOptimizerState, Role::kLossScale};
  Histories histories;
  for (const TensorEvent& event : log.tensors) {
    if (std::ranges::count(kRoles, event.role) > 0) {
      histories[{event.role, path_of(event), event.slot}].events.push_back(&event);
    }
  }
  return histories;
}

/// One rank's part of a tensor of the reference's state.
struct StateHolder {
  const RankLog* log = nullptr;
  History history;
  const TensorEvent* parameter = nullptr;  ///< The rank's weight that is laid out in the same way, if any.
  const ShardMap* mapping = nullptr;
};

std::string class_in(const std::string& label) { return label.substr(0, label.find(' ')); }

class StatePairBuilder {
 public:
  explicit StatePairBuilder(Comparison& comparison)
      : comparison_(comparison), is_resumed_(comparison.reference->fact(facts::kResumed).has_value()) {
    for (const RankLayout& rank : comparison.layout.ranks) {
      of_ranks_.push_back(histories_of(*rank.log));
      Histories& translated = translated_.emplace_back();
      for (const auto& [id, history] : of_ranks_.back()) {
        const auto& [role, path, slot] = id;
        translated.try_emplace({role, path.first < 0 ? path : rank.name_map.translate(path).value_or(path), slot},
                               history);
      }
      for (const LocalParameter& parameter : rank.parameters) {
        for (const ShardMap& mapping : parameter.mappings) {
          const RecordedTensor& weight = comparison.layout.reference[mapping.index];
          mapped_[weight.event->name].push_back({&weight, {rank.log, {}, parameter.initial.event, &mapping}});
        }
      }
    }
  }

  void build() {
    std::set<std::string> seen;
    for (const RankLog& log : comparison_.reference->ranks) {
      for (const auto& [id, history] : histories_of(log)) {
        const TensorEvent& first = *history.events.front();
        const bool is_copy = !seen.insert(first.key + first.hash).second && !comparison_.layout.paired;
        if (!is_copy || first.role == Role::kOptimizerState) {
          add_history(log, history);
        }
      }
    }
  }

 private:
  [[nodiscard]] size_t index_of(const RankLog* log) const { return log - comparison_.actual->ranks.data(); }

  // The ranks' weights that are parts of the reference's weight `name`.
  [[nodiscard]] std::vector<std::pair<const RecordedTensor*, StateHolder>> parts_of(const std::string& name) const {
    const auto found = mapped_.find(name);
    return found == mapped_.end() ? decltype(mapped_)::mapped_type{} : found->second;
  }

  [[nodiscard]] std::vector<StateHolder> holders_by_weight(const RankLog& log, const TensorEvent& state) const {
    std::vector<StateHolder> holders;
    for (auto [weight, holder] : parts_of(state.name)) {
      if (weight->log == &log && weight->event->model == state.model && !holder.mapping->guessed) {
        const Histories& own = of_ranks_[index_of(holder.log)];
        const auto found = own.find({state.role, path_of(*holder.parameter), state.slot});
        holder.history = found == own.end() ? History{} : found->second;
        holder.mapping = state.shape == weight->event->shape ? holder.mapping : nullptr;
        holders.push_back(std::move(holder));
      }
    }
    return holders;
  }

  // A program may build a model in another line when it resumes, so one of the same class will do.
  [[nodiscard]] static const History* find_history(const Histories& histories, const TensorEvent& state) {
    if (const auto found = histories.find({state.role, path_of(state), state.slot}); found != histories.end()) {
      return &found->second;
    }
    std::vector<const History*> alike;
    for (auto other = histories.lower_bound({state.role, path_of(state), ""});
         other != histories.end() && std::get<1>(other->first) == path_of(state); ++other) {
      if (class_in(std::get<2>(other->first)) == class_in(state.slot)) {
        alike.push_back(&other->second);
      }
    }
    return alike.size() == 1 ? alike.front() : nullptr;
  }

  [[nodiscard]] std::vector<StateHolder> holders_by_name(const RankLog& log, const TensorEvent& state) const {
    std::vector<StateHolder> holders;
    for (const RankLog& rank : comparison_.actual->ranks) {
      const History* history = find_history(translated_[index_of(&rank)], state);
      if (history == nullptr || (comparison_.layout.paired && rank.rank != log.rank)) {
        continue;
      }
      StateHolder& holder = holders.emplace_back(StateHolder{.log = &rank, .history = *history});
      // A copy of a model is split as the model is, and may have a prefix. Its first values must bear that out.
      for (size_t at = 0; at != std::string::npos && holder.mapping == nullptr; at = state.name.find('.', at + 1)) {
        for (const auto& [weight, part] : parts_of(state.name.substr(at == 0 ? 0 : at + 1))) {
          if (part.log == &rank && weight->event->shape == state.shape) {
            holder.parameter = part.parameter;
            holder.mapping = part.mapping;
          }
        }
      }
    }
    return holders;
  }

  [[nodiscard]] static Spans spans_for(const StateHolder& holder, const TensorEvent* actual,
                                       const TensorEvent& reference) {
    if (actual == nullptr) {
      return holder.mapping != nullptr ? holder.mapping->spans : Spans{{0, 0, tensor::numel_of(reference.shape)}};
    }
    if (whole_shape(*actual) == whole_shape(reference)) {
      return declared_overlap(*actual, reference);
    }
    return holder.mapping != nullptr && actual->shape == holder.parameter->shape ? holder.mapping->spans : Spans{};
  }

  // The state that `iteration` begins with is the result of the one before.
  [[nodiscard]] TensorPair pair_at(const RankLog& log, const History& history, int iteration,
                                   const std::vector<StateHolder>& holders) const {
    const TensorEvent& event = *history.at(iteration);
    TensorPair pair{.reference = TensorSum::of({comparison_.reference, &log, &event}),
                    .phase = Phase::kState,
                    .iteration = iteration - 1,
                    .step = comparison_.step_of(std::max(0, iteration - 1)),
                    .order = static_cast<double>(history.events.front() - log.tensors.data()),
                    .name = event.name,
                    .slot = event.slot,
                    .model = event.model,
                    .log = &log};
    if (const TensorEvent* before = history.at(iteration - 1)) {
      pair.previous = TensorSum::of({comparison_.reference, &log, before});
    }
    for (const StateHolder& holder : holders) {
      const TensorEvent* actual = holder.history.at(iteration);
      const bool is_missing = actual == nullptr && is_resumed_ && iteration == 0;
      if (is_missing) {
        const tensor::Shape& shape = holder.mapping != nullptr ? holder.parameter->shape : event.shape;
        pair.add({.terms = {}, .shape = shape}, holder.log->rank, spans_for(holder, actual, event));
      } else if (actual != nullptr && (actual->dtype == event.dtype || event.role != Role::kKept || is_resumed_)) {
        pair.add(TensorSum::of({comparison_.actual, holder.log, actual}), holder.log->rank,
                 spans_for(holder, actual, event));
      }
    }
    if (!pair.measure()) {
      std::ranges::copy(pair.terms(), std::back_inserter(comparison_.unaligned));
      comparison_.unchecked.push_back({state_name(event), kUnalignedSketch});
      pair.shards.clear();
    }
    return pair;
  }

  void add_pair(TensorPair pair) {
    if (pair.shards.empty()) {
      return;
    }
    if (!pair.covered) {
      comparison_.unchecked.push_back(
          {"a part of " + state_name(*pair.reference.terms.front().event), "no rank holds it"});
    }
    comparison_.state.push_back(std::move(pair));
  }

  void add_optimizer_state(const RankLog& log, const History& history) {
    const TensorEvent& first = *history.events.front();
    const std::vector<StateHolder> all = holders_by_weight(log, first);
    for (int iteration = first.iteration; iteration < comparison_.iterations; ++iteration) {
      std::vector<StateHolder> holders;
      std::ranges::copy_if(all, std::back_inserter(holders), [&](const StateHolder& holder) {
        return has_held_gradient({comparison_.actual, holder.log, holder.parameter}, iteration);
      });
      if (has_held_gradient({comparison_.reference, &log, &first}, iteration) && (iteration > 0 || is_resumed_)) {
        add_pair(pair_at(log, history, iteration, holders));
      }
    }
  }

  // A copy that begins with other values is the rank's own, or is split in some way that is not known.
  // Returns the ranks whose copies have the reference's shape and other values.
  std::vector<int> drop_unequal_starts(const RankLog& log, const History& history,
                                       std::vector<StateHolder>& holders) const {
    std::vector<int> ranks;
    const int start = history.events.front()->iteration;
    const double allowed = start == 0 ? 0 : tuning::loss_tolerance(history.events.front()->dtype);
    std::erase_if(holders, [&](const StateHolder& holder) {
      const TensorPair pair = pair_at(log, history, start, {holder});
      const bool differs = !pair.shards.empty() && pair.relative_error(pair.total) > allowed;
      if (differs && pair.covered) {
        ranks.push_back(holder.log->rank);
      }
      return pair.shards.empty() || differs;
    });
    return ranks;
  }

  // Many programs keep an average on every rank, and update it on one.
  static void drop_idle_holders(std::vector<StateHolder>& holders) {
    std::set<std::string> updated;
    for (const StateHolder& holder : holders) {
      if (holder.history.events.size() > 1) {
        updated.insert(holder.history.events.front()->hash);
      }
    }
    std::erase_if(holders, [&](const StateHolder& holder) {
      const TensorEvent& first = *holder.history.events.front();
      return holder.history.events.size() == 1 && first.shape == whole_shape(first) && updated.contains(first.hash);
    });
  }

  void add_start(const RankLog& log, const History& history, std::vector<StateHolder> holders) {
    const TensorEvent& first = *history.events.front();
    const auto differs = [&](const StateHolder& holder) { return holder.history.events.front()->hash != first.hash; };
    if (first.iteration != 0) {
      return;
    }
    if (is_resumed_) {
      // A checkpoint has one rank's copy of what each has for itself.
      if (first.role != Role::kLossScale && !first.placement && (first.role != Role::kKept || first.model < 0)) {
        holders.resize(std::min<size_t>(holders.size(), log.rank == comparison_.reference->ranks[0].rank ? 1 : 0));
      }
      add_pair(pair_at(log, history, 0, holders));
    } else if (first.role == Role::kBuffer && first.model >= 0 && tensor::is_floating(first.dtype) &&
               std::ranges::any_of(holders, differs)) {
      add_pair(pair_at(log, history, 0, holders));
    }
  }

  void add_history(const RankLog& log, const History& history) {
    const TensorEvent& first = *history.events.front();
    if (first.role == Role::kOptimizerState) {
      add_optimizer_state(log, history);
      return;
    }
    std::vector<StateHolder> holders = holders_by_name(log, first);
    add_start(log, history, holders);
    const auto changes = [](const StateHolder& holder) { return holder.history.events.size() > 1; };
    if (history.events.size() == 1 && std::ranges::none_of(holders, changes)) {
      return;
    }
    if (first.role == Role::kStatistics) {
      comparison_.own_statistics.insert(first.name);
      return;
    }
    if (const std::vector<int> ranks = drop_unequal_starts(log, history, holders);
        !ranks.empty() && !holders.empty() && first.role == Role::kKept) {
      comparison_.unchecked.push_back(
          {state_name(first),
           fmt::format("in {}, it began with other values on {}, which is a fault if it is used or saved there; copy "
                       "it after the weights are broadcast",
                       first.slot.empty() ? "the model" : first.slot, report::describe_ranks(ranks))});
    }
    if (first.role == Role::kKept) {
      drop_idle_holders(holders);
    }
    if (holders.empty() && !is_resumed_) {
      comparison_.unchecked.push_back({state_name(first), "no rank has it with the reference's first values"});
    }
    for (int iteration = first.iteration + 1; iteration < comparison_.iterations + (comparison_.both_ended ? 1 : 0);
         ++iteration) {
      std::erase_if(holders,
                    [&](const StateHolder& holder) { return count_steps(*holder.log).iterations < iteration; });
      // Often only the first rank prepares a model for export once the training is over.
      if (iteration == comparison_.iterations && !holders.empty() && !holders[0].history.events[0]->placement) {
        holders.resize(1);
      }
      const auto changes_now = [&](const StateHolder& holder) { return holder.history.changes_at(iteration); };
      if (history.changes_at(iteration) || std::ranges::any_of(holders, changes_now)) {
        add_pair(pair_at(log, history, iteration, holders));
      }
    }
  }

  Comparison& comparison_;
  bool is_resumed_;
  std::vector<Histories> of_ranks_;    // By the ranks' own names.
  std::vector<Histories> translated_;  // By the reference's.
  std::map<std::string, std::vector<std::pair<const RecordedTensor*, StateHolder>>> mapped_;
};

}  // namespace

std::string state_name(const TensorEvent& event) {
  return event.role == Role::kOptimizerState ? fmt::format("{}.{}", event.name, event.slot) : event.name;
}

std::string owner_of_state(const TensorEvent& event) {
  if (event.role == Role::kSaved) {
    return event.slot.empty() ? "a checkpoint" : std::filesystem::path(event.slot).filename().string();
  }
  return event.role == Role::kOptimizerState || event.role == Role::kLossScale ? "" : event.slot;
}

void add_state_pairs(Comparison& comparison) { StatePairBuilder(comparison).build(); }

}  // namespace rankwise::check
