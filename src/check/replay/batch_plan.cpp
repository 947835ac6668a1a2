#include "check/replay/batch_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/integers.hpp"
#include "check/align/data_ranges.hpp"

namespace rankwise::check {
namespace {

using nlohmann::json;

constexpr int kMaxTurn = 1 << 20;

struct Batch {
  const BatchEvent* event = nullptr;
  std::map<std::string, const TensorEvent*> tensors;
  const TensorEvent* samples = nullptr;
  std::vector<int> ranks;

  [[nodiscard]] std::string identity() const {
    std::string text = json(event->lists).dump(-1, ' ', false, json::error_handler_t::replace);
    for (const auto& [slot, tensor] : tensors) {
      text += tensor->hash;
    }
    // Objects that were not recorded may differ, so their batches are equal only if a sampler says so.
    const int part = event->sampler ? event->sampler->rank : ranks.front();
    return event->opaque && tensors.empty() ? text + std::to_string(part) : text;
  }

  // Under context parallelism, a collate_fn may keep another part of the same samples on each rank.
  [[nodiscard]] bool has_samples_of(const Batch& other) const {
    return (samples != nullptr && other.samples != nullptr && samples->hash == other.samples->hash) ||
           identity() == other.identity();
  }
};

// For each iterator and each of its batches in turn, the distinct ones in rank order. Tensor-parallel ranks read equal
// ones. An epoch's end has none.
using Loaders = std::map<std::string, std::vector<std::vector<Batch>>>;

Loaders loaders_of(const Run& run) {
  Loaders loaders;
  for (const RankLog& log : run.ranks) {
    std::map<std::string, Batch> own;
    for (const BatchEvent& event : log.batches) {
      own[event.id] = {.event = &event, .ranks = {log.rank}};
    }
    for (const TensorEvent& event : log.tensors) {
      if (event.role == Role::kBatch && own.contains(event.name)) {
        own[event.name].tensors[event.slot] = &event;
      } else if (event.role == Role::kSamples && own.contains(event.name)) {
        own[event.name].samples = &event;
      }
    }
    for (auto& [id, batch] : own) {
      auto& turns = loaders[batch.event->iterator()];
      // A resumed iterator starts at a later number, and the turns before it stay empty.
      const auto number =
          static_cast<size_t>(std::clamp(base::leading_integer(id.substr(id.rfind('/') + 1)), 0, kMaxTurn));
      turns.resize(std::max(turns.size(), number + 1));
      // Equal batches count as one only for ranks whose first batches were equal too.
      const auto is_same = [&](const Batch& other) {
        const auto has_both = [&](const Batch& first) {
          return std::ranges::count(first.ranks, log.rank) == std::ranges::count(first.ranks, other.ranks[0]);
        };
        return batch.has_samples_of(other) && (number == 0 || std::ranges::all_of(turns[0], has_both));
      };
      if (const auto same = std::ranges::find_if(turns[number], is_same); same != turns[number].end()) {
        same->ranks.push_back(log.rank);
      } else if (batch.event->rows > 0) {
        turns[number].push_back(std::move(batch));
      }
    }
  }
  return loaders;
}

// One rank may read the batches of all and send them on, as Accelerate's first does with a stream.
Loaders loaders_of_ranks(const Comparison& comparison, const Loaders& reference) {
  const Run& run = *comparison.actual;
  Loaders loaders = loaders_of(run);
  const auto readers = std::ranges::count_if(run.ranks, [](const RankLog& log) { return !log.batches.empty(); });
  const auto groups = static_cast<size_t>(run.count_data_groups());
  for (auto& [iterator, turns] : loaders) {
    const size_t own = readers == 1 && reference.contains(iterator) ? reference.at(iterator).size() : turns.size();
    if (turns.size() > own && turns.size() >= groups * (own - 1)) {
      Loaders::mapped_type dealt((turns.size() + groups - 1) / groups);
      for (size_t i = 0; i < turns.size(); ++i) {
        std::ranges::copy(turns[i], std::back_inserter(dealt[i / groups]));
      }
      turns = std::move(dealt);
    }
  }
  return loaders;
}

std::int64_t count_rows(const std::vector<Batch>& batches) {
  const auto add = [](std::int64_t rows, const Batch& batch) { return rows + batch.event->rows; };
  return std::accumulate(batches.begin(), batches.end(), std::int64_t{0}, add);
}

// DistributedSamplers split the data only if every part has a reader and all shuffle alike.
bool samplers_partition(const std::vector<Batch>& batches) {
  std::set<int> parts;
  const auto& first = batches.front().event->sampler;
  for (const Batch& batch : batches) {
    const auto& sampler = batch.event->sampler;
    if (!first || !sampler) {
      return true;
    }
    if (sampler->seed != first->seed || sampler->replicas != first->replicas) {
      return false;
    }
    parts.insert(sampler->rank);
  }
  return first && std::ssize(parts) == first->replicas;
}

// A loader that is read once in each pass takes the reference's turns. One that all ranks read alike does not, and nor
// does one whose batch is split into the passes.
Division division_of(const Comparison& comparison, const Loaders::mapped_type& own, const Loaders::mapped_type& ranks,
                     int turns) {
  Division division{.turns = own.size() > ranks.size() && ranks.front().size() > own.front().size() ? turns : 1,
                    .groups = std::vector(comparison.reference->world, 0)};
  for (const Batch& batch : own.front()) {
    for (const int rank : batch.ranks) {
      division.groups[rank] = static_cast<int>(&batch - own.front().data());
    }
  }
  return division;
}

// The digests of the samples that `log` has scanned in the epoch of `iterator`.
std::set<std::pair<double, double>> epoch_of(const Run& run, const RankLog& log, const std::string& iterator) {
  std::set<std::pair<double, double>> samples;
  for (const TensorEvent* event : log.with_role(Role::kEpoch)) {
    const tensor::Tensor digests = run.open(*event);
    for (std::int64_t i = 0; event->name == iterator && i + 1 < digests.numel(); i += 2) {
      samples.emplace(digests.at(i), digests.at(i + 1));
    }
  }
  return samples;
}

// Whether the ranks' epochs are disjoint, and together as long as the reference's. If all of that was scanned, they
// must also have its inputs. Their labels are left to the rules.
bool partition_epoch(const Comparison& comparison, const BatchEvent& own, const std::vector<Batch>& batches) {
  const auto expected = epoch_of(*comparison.reference, comparison.reference->ranks.front(), own.iterator());
  const bool is_scanned = std::ssize(expected) > (own.length - 1) * own.rows;
  std::set<std::pair<double, double>> seen;
  std::int64_t rows = 0;
  for (const Batch& batch : batches) {
    const auto samples = epoch_of(*comparison.actual, *comparison.actual->rank(batch.ranks[0]), own.iterator());
    const auto is_wrong = [&](const auto& sample) {
      const auto same_input = expected.lower_bound({sample.first, 0});
      return !seen.insert(sample).second ||
             (is_scanned && (same_input == expected.end() || same_input->first != sample.first));
    };
    if (samples.empty() || std::ranges::any_of(samples, is_wrong)) {
      return false;
    }
    rows += batch.event->length * batch.event->rows;
  }
  return batches.size() > 1 && std::abs(rows - (own.length * own.rows)) <= count_rows(batches);
}

// The epoch of an IterableDataset cannot be scanned. Ranks rightly get other samples from it than one process if its
// workers take turns, if each reads a range, or if each shuffles or packs its own share.
bool split_stream(const Comparison& comparison, const BatchEvent& own, const std::vector<Batch>& batches) {
  const auto mismatch = std::ranges::find(comparison.sample_mismatches, 0, &SampleMismatch::iteration);
  if (own.length >= 0 || batches.size() < 2 || mismatch == comparison.sample_mismatches.end() || mismatch->extra == 0) {
    return false;
  }
  // Ranks that shard the stream twice, or of which one is right, still have one rank's worth of the samples.
  const std::int64_t shared = mismatch->reference_samples - mismatch->missing;
  const bool shares_next_to_none = 2 * shared * std::ssize(batches) <= mismatch->reference_samples;
  return own.workers > 1 || shares_next_to_none || reads_own_ranges(comparison);
}

// The samples in an epoch that was read to its end, or else 0.
std::int64_t rows_in_epoch(const Loaders::mapped_type& turns) {
  std::int64_t rows = 0;
  std::ranges::for_each(turns, [&](const std::vector<Batch>& turn) { rows += count_rows(turn); });
  return !turns.front().empty() && std::ssize(turns) >= turns.front().front().event->length &&
                 turns.front().front().event->length > 0
             ? rows
             : 0;
}

// Whether the ranks' epoch has a few samples more or fewer than one process's, so that all ranks have as many.
bool is_evened_out(const Loaders::mapped_type& own, const Loaders::mapped_type& ranks) {
  const std::int64_t difference = std::abs(rows_in_epoch(own) - rows_in_epoch(ranks));
  return rows_in_epoch(own) > 0 && rows_in_epoch(ranks) > 0 && ranks.front().size() > 1 && difference > 0 &&
         difference < count_rows(ranks.front());
}

bool is_trained_on(const Run& run, const std::string& iterator) {
  const std::string site = iterator.substr(0, iterator.rfind('#') + 1);
  return std::ranges::any_of(run.ranks.front().with_role(Role::kEpoch),
                             [&](const TensorEvent* epoch) { return epoch->name.starts_with(site); });
}

json files_of(const Run& run, const std::vector<Batch>& batches) {
  json plan{{"samples", json::array()}, {"tensors", json::object()}, {"lists", json::object()}};
  for (const Batch& batch : batches) {
    plan["samples"].push_back(batch.samples == nullptr ? json()
                                                       : json(run.store.file_of(batch.samples->hash).string()));
    for (const auto& [slot, items] : batch.event->lists) {
      for (auto item = items.begin(); std::ssize(items) == batch.event->rows && item != items.end(); ++item) {
        plan["lists"][slot].push_back(*item);
      }
    }
    for (const auto& [slot, tensor] : batch.tensors) {
      plan["tensors"][slot].push_back(run.store.file_of(tensor->hash).string());
    }
  }
  return plan;
}

// A DistributedSampler deals samples out in turn, so taking them in turn restores one process's order. Draws between
// model calls are joined end to end, and would then lie beside other samples.
bool can_restore_order(const Comparison& comparison, const std::vector<Batch>& batches) {
  const auto is_drawn_between_calls = [&](const TensorEvent* draw) {
    return draw->call < 0 && draw->iteration >= batches.front().event->iteration;
  };
  for (size_t i = 0; i < batches.size(); ++i) {
    const auto& sampler = batches[i].event->sampler;
    if (!sampler || std::cmp_not_equal(sampler->rank, i) || sampler->replicas != std::ssize(batches)) {
      return false;
    }
  }
  return std::ranges::none_of(comparison.actual->ranks.front().with_role(Role::kDraw), is_drawn_between_calls);
}

}  // namespace

LoaderSummary summarise_loaders(const Comparison& comparison, int turns) {
  const Loaders reference = loaders_of(*comparison.reference);
  LoaderSummary summary;
  for (const auto& [iterator, batches] : loaders_of_ranks(comparison, reference)) {
    const auto own = reference.find(iterator);
    if (own == reference.end() || own->second.front().empty() || batches.front().empty()) {
      continue;
    }
    const BatchEvent& first = *own->second.front().front().event;
    const std::int64_t own_rows =
        count_rows(own->second.front()) * division_of(comparison, own->second, batches, turns).turns;
    const bool is_equal = count_rows(batches.front()) == own_rows;
    summary.is_partition &= samplers_partition(batches.front());
    summary.has_more_rows |= count_rows(batches.front()) > own_rows;
    summary.has_equal_rows |= is_equal;
    // A rank with a seed of its own may have generated a different dataset.
    const bool has_sampler = first.sampler || (first.random && batches.front().front().event->sampler);
    summary.is_augmented |=
        is_equal && (first.random || comparison.actual->seeds_differ()) && has_sampler && batches.front().size() > 1;
    summary.is_reordered |= is_equal && (partition_epoch(comparison, first, batches.front()) ||
                                         split_stream(comparison, first, batches.front()));
    summary.is_padded |= is_equal && is_evened_out(own->second, batches) && is_trained_on(*comparison.actual, iterator);
    const auto shape_of = [](const auto& entry) { return entry.second->shape; };
    for (const std::vector<Batch>& turn : batches) {
      summary.is_ragged |= std::ranges::any_of(turn, [&](const Batch& batch) {
        return !std::ranges::equal(batch.tensors, turn.front().tensors, {}, shape_of, shape_of);
      });
    }
  }
  return summary;
}

json plan_batches(const Comparison& comparison, int turns, Takes takes) {
  const Loaders reference = loaders_of(*comparison.reference);
  const Loaders actual = loaders_of_ranks(comparison, reference);
  json plans(comparison.reference->world, json::object());
  for (const auto& [iterator, batches] : actual) {
    // The ranks may have begun an epoch that the reference has not reached. It is divided as their first was.
    const std::string first = reference.contains(iterator) ? iterator : iterator.substr(0, iterator.rfind('#')) + "#0";
    if (!reference.contains(first) || !actual.contains(first) || reference.at(first).front().empty()) {
      continue;
    }
    // Samples that an evaluation repeats or drops falsify its result, which joining would hide.
    const bool is_evaluation = !is_trained_on(*comparison.actual, iterator);
    if (is_evaluation && is_evened_out(reference.at(first), actual.at(first))) {
      continue;
    }
    const Division division = division_of(comparison, reference.at(first), actual.at(first), turns);
    for (std::int64_t turn = 0; turn < std::ssize(batches) * division.turns; ++turn) {
      std::vector<Batch> all = batches[turn / division.turns];
      if (takes != Takes::kAllRanks && !all.empty()) {
        all.assign(all.size(), Batch(all.front()));
      }
      // Ranks that all read one batch, as in an evaluation that is not split, give it to each rank of the reference.
      all.resize(all.size() == 1 && division.turns == 1 ? std::ranges::max(division.groups) + 1 : all.size(),
                 all.empty() ? Batch{} : Batch(all.front()));
      for (int rank = 0; rank < comparison.reference->world; ++rank) {
        std::vector<Batch> share = share_of(all, division, turn, rank);
        if (share.empty() && !all.empty()) {
          return nullptr;
        }
        share.resize(takes == Takes::kFirstRankAlone ? 1 : share.size());
        json& plan = plans[rank][fmt::format("{}/{}", iterator, turn)];
        plan = all.empty() ? json() : files_of(*comparison.actual, share);
        if (is_evaluation && share.size() > 1) {
          plan["order"] = can_restore_order(comparison, share) ? "in_turn" : "unknown";
        }
      }
    }
  }
  return plans;
}

json plan_lengths(const Comparison& comparison, int turns) {
  const Loaders reference = loaders_of(*comparison.reference);
  const Loaders actual = loaders_of_ranks(comparison, reference);
  std::map<std::int64_t, std::set<std::int64_t>> lengths;
  for (const auto& [iterator, own] : reference) {
    const auto ranks = actual.find(iterator);
    if (own.front().empty() || ranks == actual.end() || ranks->second.front().empty()) {
      continue;
    }
    const std::int64_t length = own.front().front().event->length;
    const bool is_joined = is_trained_on(*comparison.actual, iterator) || !is_evened_out(own, ranks->second);
    const std::int64_t joined =
        ranks->second.front().front().event->length * division_of(comparison, own, ranks->second, turns).turns;
    lengths[length].insert(is_joined ? joined : length);
  }
  json plan = json::object();
  for (const auto& [length, joined] : lengths) {
    if (joined.size() == 1 && *joined.begin() > 0 && *joined.begin() < length) {
      plan[std::to_string(length)] = *joined.begin();
    }
  }
  return plan;
}

}  // namespace rankwise::check
