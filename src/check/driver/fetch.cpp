// Records whole the tensors for which sketches are not enough.

#include <fmt/format.h>

#include <algorithm>

#include "base/describe_bytes.hpp"
#include "check/align/tuning.hpp"
#include "check/driver/fetch_plan.hpp"
#include "check/driver/stages.hpp"

namespace rankwise::check {
namespace {

std::uintmax_t free_bytes(const CheckRuns& runs) { return std::filesystem::space(runs.workspace.path()).available; }

// Kernels that add in no fixed order change the last bits of a repeat. In a weight those bits are the update.
bool stands_for(const RecordedTensor& repeated, const RecordedTensor& original) {
  const Role role = original.event->role;
  if (repeated.event->hash == original.event->hash) {
    return true;
  }
  const std::optional<tensor::Distance> error =
      role == Role::kGradient || role == Role::kOutput || role == Role::kOutputGradient
          ? distance_between(repeated.values(), original.values())
          : std::nullopt;
  const double limit = tuning::kFactorFloor * tensor::unit_roundoff(original.event->dtype);
  return error && error->non_finite == 0 && error->error2 <= limit * limit * error->expected2;
}

struct Fetched {
  bool has_any = false;
  std::vector<std::pair<Run*, std::string>> with_other_bits;  ///< By the original's run and hash.
};

void take_whole_tensors(const std::vector<RecordedTensor>& tensors, const std::vector<Run>& repeat,
                        std::vector<Run>& runs, Fetched& fetched) {
  for (size_t i = 0; i < std::min(runs.size(), repeat.size()); ++i) {
    for (const RecordedTensor& tensor : tensors) {
      const std::optional<RecordedTensor> again =
          tensor.run == &runs[i] ? tensor.find_in(repeat[i], tensor.log->rank) : std::nullopt;
      if (again && again->has_whole() && stands_for(*again, tensor)) {
        runs[i].fetched[tensor.event->hash] = repeat[i].store.file_of(again->event->hash);
        fetched.has_any = true;
        if (again->event->hash != tensor.event->hash) {
          fetched.with_other_bits.emplace_back(&runs[i], tensor.event->hash);
        }
      }
    }
  }
}

auto place_of(const report::Report& report) {
  const report::Finding first = is_mismatch(report) ? report.findings.front() : report::Finding{};
  return std::tuple(first.step, first.phase, first.name, first.ranks);
}

// The first repeat of a mismatch also tells whether it is a race, so it is the one that repeat_mismatch needs.
Recording repeat_actual(CheckRuns& runs, const Judgement& judgement, std::vector<std::string> keys) {
  RecordSettings settings = runs.settings;
  settings.whole = std::move(keys);
  settings.synchronous = is_mismatch(judgement.report) && !runs.synchronous_repeat;
  if (settings.synchronous) {
    return *(runs.synchronous_repeat = runs.try_actual("again", settings));
  }
  return runs.try_actual(fmt::format("actual-whole-{}", runs.fetches), settings);
}

Recording repeat_reference(CheckRuns& runs, const std::vector<RecordedTensor>& tensors, std::vector<std::string> keys) {
  RecordSettings settings = runs.settings;
  settings.whole = std::move(keys);
  int last = 0;
  std::ranges::for_each(
      tensors, [&](const RecordedTensor& each) { last = std::max(last, each.log->step_of(each.event->iteration)); });
  // A recording's last step is read a little differently.
  settings.steps = std::min(settings.steps, last + 2);
  return runs.try_reference(fmt::format("reference-whole-{}", runs.fetches), settings);
}

Fetched fetch(CheckRuns& runs, const Judgement& judgement, const Comparison& comparison,
              const std::vector<RecordedTensor>& tensors) {
  ++runs.fetches;
  Fetched fetched;
  if (std::vector<std::string> keys = keys_of(tensors, comparison.actual); !keys.empty()) {
    take_whole_tensors(tensors, repeat_actual(runs, judgement, std::move(keys)).runs, runs.actual, fetched);
  }
  if (std::vector<std::string> keys = keys_of(tensors, comparison.reference); !keys.empty()) {
    take_whole_tensors(tensors, repeat_reference(runs, tensors, std::move(keys)).runs, runs.reference, fetched);
  }
  return fetched;
}

// Makes later recordings of `side` store its part of `tensors` whole. Returns false if they do not fit the disk.
bool keep_whole(CheckRuns& runs, Side side, const std::vector<RecordedTensor>& tensors, const char* purpose) {
  const std::vector<Run>& recorded = side == Side::kActual ? runs.actual : runs.reference;
  std::map<std::string, std::uintmax_t> sizes;
  std::vector<RecordedTensor> own;
  for (const RecordedTensor& tensor : tensors) {
    if (!tensor.has_whole() && std::ranges::any_of(recorded, [&](const Run& run) { return &run == tensor.run; })) {
      sizes[tensor.event->hash] = whole_bytes(*tensor.event);
      own.push_back(tensor);
    }
  }
  std::uintmax_t bytes = 0;
  std::ranges::for_each(sizes, [&](const auto& size) { bytes += size.second; });
  // They may be assembled into a second copy, and the other side may need as much.
  if (3 * bytes > free_bytes(runs)) {
    runs.notes.push_back(
        fmt::format("{} needs {} of whole tensors, for which the disk has no room; choose another --out", purpose,
                    base::describe_bytes(bytes)));
    return false;
  }
  std::ranges::copy(keys_of(own, nullptr, /*in_every_step=*/true), std::back_inserter(runs.whole[side]));
  runs.whole[side] = shortened(runs.whole[side]);
  return true;
}

}  // namespace

bool record_ranks_whole(CheckRuns& runs, Phase phase, const char* purpose) {
  std::vector<RecordedTensor> tensors;
  for (const TensorPair& pair : runs.comparison()->pairs) {
    const bool is_needed = pair.phase == phase && (phase != Phase::kInit || !pair.total.same_bits);
    std::ranges::copy(is_needed ? pair.terms() : std::vector<RecordedTensor>{}, std::back_inserter(tensors));
  }
  if (keys_of(tensors, runs.comparison()->actual).empty()) {
    return true;
  }
  if (!keep_whole(runs, Side::kActual, tensors, purpose)) {
    return false;
  }
  runs.record_actual();
  if (runs.comparison() == nullptr) {
    runs.notes.push_back(fmt::format("{} needs a repeat of the ranks, which took another course", purpose));
  }
  return runs.comparison() != nullptr;
}

void align_sketches(CheckRuns& runs) {
  constexpr const char* kPurpose = "finding the shards in the reference's tensors";
  for (int round = 0; round < tuning::kFetches; ++round) {
    const std::vector<RecordedTensor> tensors = runs.traces().unaligned();
    std::vector<Side> sides;
    for (const Side side : {Side::kReference, Side::kActual}) {
      const std::vector<std::string> before = runs.whole[side];
      if ((side == Side::kActual || !runs.kept_reference) && !keep_whole(runs, side, tensors, kPurpose)) {
        return;
      }
      if (runs.whole[side] != before) {
        sides.push_back(side);
      }
    }
    if (sides.empty()) {
      return;
    }
    std::ranges::for_each(sides,
                          [&](Side side) { side == Side::kActual ? runs.record_actual() : runs.record_reference(); });
  }
}

bool keep_undecided_whole(CheckRuns& runs, const Judgement& judgement) {
  std::vector<RecordedTensor> tensors = runs.traces().unaligned();
  if (judgement.comparison != nullptr && !is_mismatch(judgement.report)) {
    std::ranges::copy(plan_fetch(*judgement.comparison, judgement, free_bytes(runs)).decisive,
                      std::back_inserter(tensors));
  }
  return keep_whole(runs, Side::kReference, tensors, "the comparison") &&
         keep_whole(runs, Side::kActual, tensors, "the comparison") && !runs.whole[Side::kActual].empty();
}

void fetch_suspects(CheckRuns& runs, Decision& decision) {
  for (int round = 0; round < tuning::kFetches; ++round) {
    const Comparison* comparison = decision.judgement.comparison;
    if (comparison == nullptr) {
      return;
    }
    FetchPlan plan = plan_fetch(*comparison, decision.judgement, free_bytes(runs));
    const auto was_tried = [&](const RecordedTensor& tensor) {
      return !runs.tried_to_fetch.insert(tensor.event->hash).second;
    };
    const bool has_decisive = std::ranges::count_if(plan.decisive, std::not_fn(was_tried)) > 0;
    const bool has_helpful = std::ranges::count_if(plan.helpful, std::not_fn(was_tried)) > 0;
    std::ranges::copy(plan.helpful, std::back_inserter(plan.decisive));
    const bool is_worth_it = has_decisive || (has_helpful && runs.fetches == 0);
    const Fetched fetched = is_worth_it ? fetch(runs, decision.judgement, *comparison, plan.decisive) : Fetched{};
    if (!fetched.has_any) {
      return;
    }
    const auto before = place_of(decision.judgement.report);
    const bool was_mismatch = is_mismatch(decision.judgement.report);
    runs.compare_again();
    decision.judgement = runs.judge();
    // A repeat with other bits may lack the fault, so it can explain a finding and never withdraw one.
    if (was_mismatch && !fetched.with_other_bits.empty() && place_of(decision.judgement.report) != before) {
      std::ranges::for_each(fetched.with_other_bits, [](const auto& each) { each.first->fetched.erase(each.second); });
      runs.compare_again();
      decision.judgement = runs.judge();
    }
    measure_noise(runs, decision);
  }
}

}  // namespace rankwise::check
