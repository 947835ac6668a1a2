#include <fmt/format.h>

#include <algorithm>

#include "check/align/comparison.hpp"

namespace rankwise::check {
namespace {

/// What one rank saved in one call.
struct SavedEntries {
  const RankLog* log = nullptr;
  const TensorEvent* first = nullptr;
  std::map<std::string, const TensorEvent*> entries;
  int turn = 0;  ///< Counts the rank's files from the same line since its last step.

  [[nodiscard]] int finished() const { return first->call; }
};

std::vector<SavedEntries> files_saved_in(const Run& run) {
  std::vector<SavedEntries> files;
  for (const RankLog& log : run.ranks) {
    std::map<std::pair<int, std::string>, int> turns;
    std::string file;
    for (const TensorEvent* event : log.with_role(Role::kSaved)) {
      const std::string number = event->key.substr(0, event->key.size() - event->name.size());
      if (std::exchange(file, number) != number) {
        files.push_back({.log = &log, .first = event, .turn = turns[{event->call, event->origin}]++});
      }
      files.back().entries[event->name] = event;
    }
  }
  return files;
}

class SavedPairBuilder {
 public:
  explicit SavedPairBuilder(Comparison& comparison)
      : comparison_(comparison), of_ranks_(files_saved_in(*comparison.actual)) {
    for (const TensorEvent& event : comparison.reference->ranks.front().tensors) {
      if (event.role == Role::kInitial || event.role == Role::kBuffer || event.role == Role::kKept) {
        names_.insert(event.name);
      }
      if (event.role == Role::kInitial) {
        shapes_.insert(whole_shape(event));
      }
    }
  }

  void build() {
    for (const SavedEntries& file : files_saved_in(*comparison_.reference)) {
      const std::vector<const SavedEntries*> others = counterparts_of(file);
      if (others.empty() || file.finished() > comparison_.iterations) {
        comparison_.unchecked.push_back({owner_of_state(*file.first), "the ranks did not save it at the same step"});
        continue;
      }
      // Ranks that write files of their own may put their own parts in them.
      const bool is_one_file = std::ranges::all_of(others, [&](const SavedEntries* other) {
        return other->first->slot == others[0]->first->slot && (others.size() == 1 || !other->first->slot.empty());
      });
      for (const auto& [name, event] : file.entries) {
        add_entry(file, *event, others, is_one_file && !has_sibling_files(*others[0]));
      }
    }
  }

 private:
  // Files pair up by the line that saved them, since their names may hold the rank, the time or the loss.
  [[nodiscard]] std::vector<const SavedEntries*> counterparts_of(const SavedEntries& file) const {
    const auto has_same_name = [&](const SavedEntries& other) {
      return owner_of_state(*other.first) == owner_of_state(*file.first) && !file.first->slot.empty();
    };
    std::vector<const SavedEntries*> by_line;
    std::vector<const SavedEntries*> by_name;
    for (const SavedEntries& other : of_ranks_) {
      if (other.finished() != file.finished() || (comparison_.layout.paired && other.log->rank != file.log->rank)) {
        continue;
      }
      if (other.first->origin == file.first->origin && other.turn == file.turn) {
        by_line.push_back(&other);
      }
      if (has_same_name(other)) {
        by_name.push_back(&other);
      }
    }
    return !by_line.empty() && has_same_name(*by_line.front()) ? by_line : (by_name.empty() ? by_line : by_name);
  }

  [[nodiscard]] bool has_sibling_files(const SavedEntries& file) const {
    return std::ranges::any_of(of_ranks_, [&](const SavedEntries& other) {
      return other.log != file.log && other.finished() == file.finished() && other.first->slot != file.first->slot &&
             std::ranges::any_of(other.entries, [&](const auto& entry) {
               return is_named_as_state(entry.first) || shapes_.contains(entry.second->shape) ||
                      file.entries.contains(entry.first);
             });
    });
  }

  [[nodiscard]] bool is_named_as_state(const std::string& entry) const {
    for (size_t at = 0; at != std::string::npos; at = entry.find('.', at + 1)) {
      if (names_.contains(entry.substr(at == 0 ? 0 : at + 1))) {
        return true;
      }
    }
    return false;
  }

  void add_gap(const SavedEntries& file, const TensorEvent& event, const SavedEntries& other, Cause cause,
               std::string summary) {
    comparison_.saved_gaps.push_back({.iteration = file.finished() - 1,
                                      .finding = {.cause = cause,
                                                  .ranks = {other.log->rank},
                                                  .step = comparison_.step_of(std::max(0, file.finished() - 1)),
                                                  .phase = Phase::kSave,
                                                  .name = event.name,
                                                  .model = owner_of_state(*other.first),
                                                  .shape = whole_shape(event),
                                                  .summary = std::move(summary),
                                                  .source = other.first->origin}});
  }

  void add_entry(const SavedEntries& file, const TensorEvent& event, const std::vector<const SavedEntries*>& others,
                 bool must_be_whole) {
    const bool is_state =
        is_named_as_state(event.name) ||
        (tensor::is_floating(event.dtype) && tensor::numel_of(event.shape) > 1 && shapes_.contains(whole_shape(event)));
    TensorPair pair{.reference = TensorSum::of({comparison_.reference, file.log, &event}),
                    .phase = Phase::kSave,
                    .iteration = file.finished() - 1,
                    .step = comparison_.step_of(std::max(0, file.finished() - 1)),
                    .order = static_cast<double>(&event - file.log->tensors.data()),
                    .name = event.name,
                    .log = file.log,
                    .alignment = is_state ? Alignment::kDeclared : Alignment::kGuessed};
    for (const SavedEntries* other : others) {
      const auto found = other->entries.find(event.name);
      const TensorEvent* actual = found == other->entries.end() ? nullptr : found->second;
      const bool is_whole = actual != nullptr && actual->shape == event.shape;
      if (!is_whole && is_state && must_be_whole) {
        actual == nullptr ? add_gap(file, event, *other, Cause::kMissing, "one process saves it, and the ranks do not")
                          : add_gap(file, event, *other, Cause::kShape,
                                    fmt::format("the file has {}, of the shape {}",
                                                tensor::numel_of(actual->shape) < tensor::numel_of(event.shape)
                                                    ? "only a part of it"
                                                    : "it in another form",
                                                report::describe_shape(actual->shape)));
        return;
      }
      const bool is_same_tensor =
          must_be_whole || comparison_.layout.paired || (actual != nullptr && actual->placement) ||
          (is_named_as_state(event.name) &&
           comparison_.layout.ranks[other->log - comparison_.actual->ranks.data()].has_every_name);
      if (actual != nullptr && is_same_tensor && whole_shape(*actual) == whole_shape(event)) {
        pair.add(TensorSum::of({comparison_.actual, other->log, actual}), other->log->rank,
                 declared_overlap(*actual, event));
      }
    }
    if (!pair.measure()) {
      std::ranges::copy(pair.terms(), std::back_inserter(comparison_.unaligned));
      comparison_.unchecked.push_back({fmt::format("{} in {}", event.name, owner_of_state(event)), kUnalignedSketch});
    } else if (pair.shards.empty()) {
      comparison_.unchecked.push_back({fmt::format("{} in {}", event.name, owner_of_state(event)),
                                       "the ranks' files hold it in another form, or not at all"});
    } else if (!pair.covered && is_state) {
      add_gap(file, event, *others.front(), Cause::kShape, "the ranks' files together have only a part of it");
      std::vector<int> absent = comparison_.actual->rank_numbers();
      for (const Shard& shard : pair.shards) {
        std::erase_if(absent, [&](int rank) { return std::ranges::count(shard.ranks, rank) > 0; });
      }
      comparison_.saved_gaps.back().finding.ranks = std::move(absent);
    } else {
      comparison_.state.push_back(std::move(pair));
    }
  }

  Comparison& comparison_;
  std::vector<SavedEntries> of_ranks_;
  std::set<std::string> names_;
  std::set<tensor::Shape> shapes_;
};

}  // namespace

void add_saved_pairs(Comparison& comparison) { SavedPairBuilder(comparison).build(); }

}  // namespace rankwise::check
