#include "check/judge/state.hpp"

#include "check/align/name_map.hpp"
#include "check/align/tuning.hpp"
#include "check/judge/unequal_reference.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

constexpr const char* kOwnBuffer = "it is each rank's own, and training does not read it";

// A queue of samples may rightly hold them in another order, since the ranks' samples are gathered rank by rank.
bool has_same_values_in_other_order(const JudgedPair& judged) {
  if (!judged.pair->want_whole()) {
    return false;
  }
  const auto sorted = [](const tensor::Tensor& values) {
    std::vector<double> list(values.numel());
    for (std::int64_t i = 0; i < values.numel(); ++i) {
      list[i] = std::isnan(values.at(i)) ? 0 : values.at(i);
    }
    std::ranges::sort(list);
    return list;
  };
  const std::vector<double> expected = sorted(judged.pair->reference.open());
  return std::ranges::all_of(judged.pair->shards, [&](const Shard& shard) {
    const std::vector<double> actual = sorted(shard.value.open());
    double error2 = actual.size() == expected.size() ? 0 : HUGE_VAL;
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
      error2 += std::pow(actual[i] - expected[i], 2);
    }
    return std::sqrt(error2) <= judged.limit.whole;
  });
}

bool adds_up(const JudgedPair& judged) {
  const StoredValues reference = judged.pair->reference.values();
  return std::ranges::all_of(judged.pair->copies(), [&](const Shards& copies) {
    return judged.limit.ratio(reduce_copies(copies, reference).distance) <= 1;
  });
}

class StateJudge {
 public:
  StateJudge(const Comparison& comparison, const StateContext& context)
      : comparison_(comparison), context_(context), is_resumed_(comparison.has_fact(facts::kResumed)) {
    own_buffers_ = comparison.own_statistics;
  }

  StateJudgement run(const std::vector<JudgedPair>& all) {
    for (const JudgedPair& judged : all) {
      const TensorPair& pair = *judged.pair;
      const bool is_first = result_.origins.empty() || (result_.origins[0]->pair->iteration == pair.iteration &&
                                                        result_.origins[0]->pair->phase == pair.phase);
      if (!judged.is_wrong()) {
        continue;
      }
      const bool is_early = is_first && pair.iteration < context_.fault_iteration.value_or(pair.iteration + 1);
      if (const char* why = excuse(judged, is_early)) {
        result_.excused[&judged] = why;
        if (pair.state_role() == Role::kBuffer) {
          own_buffers_.insert(pair.name);
        }
      } else if (is_early) {
        result_.origins.push_back(&judged);
      }
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool has_consequence() const { return context_.fault_iteration.has_value(); }

  // Why a difference is no fault, or null.
  const char* excuse(const JudgedPair& judged, bool is_early) {
    const TensorPair& pair = *judged.pair;
    const Role role = pair.state_role();
    if (is_resumed_ && pair.iteration < 0) {
      const bool is_meant_to_be_saved = role != Role::kBuffer || pair.reference.terms[0].event->held;
      return is_meant_to_be_saved || has_consequence() ? nullptr : "it is not restored, and nothing depends on it";
    }
    if (!context_.has_reference) {
      return "the reference is no equal of the ranks";
    }
    if (role == Role::kSaved) {
      return excuse_saved(judged);
    }
    if (role == Role::kBuffer) {
      return pair.iteration < 0 ? excuse_constant(judged) : excuse_buffer(judged, is_early);
    }
    return role == Role::kOptimizerState && !context_.same_program && !has_consequence()
               ? "the two programs keep it in other forms, and their updates agree"
               : nullptr;
  }

  [[nodiscard]] const char* excuse_saved(const JudgedPair& judged) const {
    const std::string& name = judged.pair->name;
    const auto is_this_buffer = [&](const std::string& buffer) {
      return name == buffer || name.ends_with("." + buffer);
    };
    if (std::ranges::any_of(own_buffers_, is_this_buffer)) {
      return "it is a buffer that is each rank's own";
    }
    // Results for all samples must be in the order of the dataset, if the reference's are.
    const bool is_misordered = tensor::is_floating(judged.pair->reference.dtype()) &&
                               !comparison_.has_fact(facts::kReordered) && has_same_values_in_other_order(judged);
    return judged.pair->alignment == Alignment::kGuessed && !is_misordered
               ? "it differs, but it is no weight, and may be a rank's own"
               : nullptr;
  }

  // A buffer may be a rank's own from the start, as a shard's offset is. It is blamed for a wrong first output of its
  // module, if that is wrong on just its ranks.
  [[nodiscard]] const char* excuse_constant(const JudgedPair& judged) const {
    const TensorPair* origin = context_.origin == nullptr ? nullptr : context_.origin->pair;
    const bool explains = origin != nullptr && origin->phase == Phase::kForward && origin->iteration == 0 &&
                          origin->model == judged.pair->model &&
                          is_submodule(origin->name, parent_of({0, judged.pair->name}).second) &&
                          context_.origin->ranks_over_limit() == judged.ranks_over_limit();
    return explains ? nullptr : "it differs from the start, so it is taken for each rank's own";
  }

  const char* excuse_buffer(const JudgedPair& judged, bool is_early) {
    const TensorPair& pair = *judged.pair;
    if (!is_early) {
      return own_buffers_.contains(pair.name) ? kOwnBuffer : nullptr;
    }
    if (pair.shards.size() == 1 && has_same_values_in_other_order(judged)) {
      return "it has the reference's values in another order";
    }
    if (!comparison_.layout.paired && has_own_draws(comparison_, pair.iteration)) {
      return "it may hold numbers that each rank has drawn for itself";
    }
    const bool is_shared = pair.shards.size() == 1 && pair.shards[0].ranks.size() > 1;
    if (is_shared && pair.reference.terms[0].event->held && tensor::is_floating(pair.reference.dtype()) &&
        pair.total.count > 1) {
      return nullptr;
    }
    if (!has_consequence() && !comparison_.layout.paired &&
        (judged.limit.ratio(pair.shards[0].distance) <= 1 || adds_up(judged))) {
      return "it is each rank's own, and a broadcast or a reduction would make it the reference's";
    }
    const auto tested = context_.is_read.find(pair.name);
    if (tested == context_.is_read.end()) {
      result_.untested_buffers.insert(pair.name);
      return context_.fault_iteration == pair.iteration + 1 ? nullptr : "it differs, and may be each rank's own";
    }
    return tested->second ? nullptr : kOwnBuffer;
  }

  const Comparison& comparison_;
  const StateContext& context_;
  bool is_resumed_;
  std::set<std::string> own_buffers_;
  StateJudgement result_;
};

}  // namespace

std::optional<OtherRate> find_other_rate(const Comparison& comparison, double tolerance) {
  std::map<int, std::vector<double>> expected;
  for (const RankLog& log : comparison.reference->ranks) {
    for (const StepEvent& step : log.steps) {
      std::ranges::copy(step.learning_rates, std::back_inserter(expected[step.iteration]));
    }
  }
  std::map<int, OtherRate> found;
  for (const RankLog& log : comparison.actual->ranks) {
    for (const StepEvent& step : log.steps) {
      const std::vector<double>& rates = expected[step.iteration];
      for (size_t group = 0; group < step.learning_rates.size() && !rates.empty(); ++group) {
        const double rate = step.learning_rates[group];
        const auto is_equal = [&](double other) { return std::abs(rate - other) <= tolerance * std::abs(other); };
        if (step.iteration < comparison.iterations && std::ranges::none_of(rates, is_equal)) {
          const OtherRate other{step.iteration, {}, rate, rates[std::min(group, rates.size() - 1)]};
          std::vector<int>& ranks = found.try_emplace(step.iteration, other).first->second.ranks;
          if (std::ranges::count(ranks, log.rank) == 0) {
            ranks.push_back(log.rank);
          }
        }
      }
    }
  }
  return found.empty() ? std::nullopt : std::optional(found.begin()->second);
}

StateJudgement judge_state(const Comparison& comparison, const std::vector<JudgedPair>& judged,
                           const StateContext& context) {
  return StateJudge(comparison, context).run(judged);
}

}  // namespace rankwise::check
