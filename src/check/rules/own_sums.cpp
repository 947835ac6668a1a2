#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "check/align/comparison.hpp"
#include "check/align/tuning.hpp"
#include "check/rules/multiple.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using Elements = std::vector<double>;  // The sampled elements of one parameter's gradient.

double dot(const Elements& a, const Elements& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

/// How a gradient that the optimizer saw follows from the ranks' own.
struct Fit {
  RecordedTensor gradient;
  std::vector<int> ranks;
  bool is_clipped = false;
  double residual = HUGE_VAL;  ///< Relative to the gradient.
  double multiple = 0;         ///< Of the mean of the ranks' own. Zero if they cancel out.
  int extra_passes = 0;        ///< Earlier steps' backward passes in it. If negative, this step's that it lacks.

  [[nodiscard]] bool holds() const { return residual <= tuning::rule_limit(gradient.event->dtype); }
};

/// One parameter of the ranks that have it under one name.
class OwnSum {
 public:
  void add_own(const RecordedTensor& own) { own_.push_back(own); }
  void add_initial(const RecordedTensor& initial) { initial_.push_back(initial); }
  [[nodiscard]] bool has_own() const { return !own_.empty(); }

  /// One fit for each distinct gradient, or one for all the shards of a gradient that declares them.
  [[nodiscard]] std::vector<Fit> fits(int iteration, bool unclipped) const {
    std::vector<RecordedTensor> all;
    std::map<std::string, std::vector<RecordedTensor>> groups;
    for (const RecordedTensor& initial : initial_) {
      const TensorEvent* event = parameter_event(initial, Role::kGradient, iteration, unclipped);
      // A rank that has no shard of the gradient has still added its own to it.
      if (event != nullptr) {
        all.push_back({initial.run, initial.log, event});
      }
      if (event != nullptr && !event->hash.empty() && event->placement.value_or(Placement{}).summed_over.empty() &&
          std::to_string(tensor::numel_of(whole_shape(*event))) == own_.front().event->slot) {
        groups[event->placement ? "" : event->hash].push_back(all.back());
      }
    }
    std::vector<Fit> found;
    for (const auto& [hash, group] : groups) {
      if (std::ranges::any_of(group, [](const RecordedTensor& gradient) { return gradient.event->held; })) {
        // A sharded optimizer may reduce each gradient to its owner alone.
        Fit fit = fit_of(group, group);
        found.push_back(fit.holds() || group.size() == all.size() ? fit
                                                                  : std::min(fit, fit_of(group, all), by_residual));
        found.back().is_clipped = !unclipped;
      }
    }
    return found;
  }

  /// The sum of the first rank's own gradients in the first iteration.
  [[nodiscard]] Elements first_of_first_rank() const {
    Elements sum;
    for (const RecordedTensor& own : own_) {
      if (own.log == own.run->ranks.data() && own.event->iteration == 0) {
        add_to(sum, own);
      }
    }
    return sum;
  }

 private:
  static bool by_residual(const Fit& a, const Fit& b) { return a.residual < b.residual; }

  // Returns the squared norm of what it added.
  static double add_to(Elements& sum, const RecordedTensor& own) {
    const tensor::Tensor values = own.open();
    sum.resize(std::max<size_t>(sum.size(), values.numel()));
    double norm2 = 0;
    for (std::int64_t i = 0; i < values.numel(); ++i) {
      sum[i] += values.at(i);
      norm2 += values.at(i) * values.at(i);
    }
    return norm2;
  }

  // The sampled elements that `gradients` hold between them. The others are NaN.
  static Elements elements_of(const std::vector<RecordedTensor>& gradients) {
    const tensor::Shape& whole = whole_shape(*gradients.front().event);
    const std::int64_t stride = own_gradient_stride(tensor::numel_of(whole));
    Elements elements((tensor::numel_of(whole) + stride - 1) / stride, NAN);
    for (const RecordedTensor& gradient : gradients) {
      for (const auto& [number, value] : sampled_elements(gradient)) {
        elements[number] = value;
      }
    }
    return elements;
  }

  // The program may have cleared the gradient after any backward pass, so the last few are tried, in growing number.
  [[nodiscard]] Fit fit_of(const std::vector<RecordedTensor>& gradients,
                           const std::vector<RecordedTensor>& ranks) const {
    Fit best{.gradient = gradients.front()};
    std::map<int, std::vector<RecordedTensor>, std::greater<>> passes;
    for (const RecordedTensor& gradient : ranks) {
      best.ranks.push_back(gradient.log->rank);
      for (const RecordedTensor& own : own_) {
        if (own.log == gradient.log && own.event < gradient.event) {
          passes[own.event->call].push_back(own);
        }
      }
    }
    const int previous = previous_iteration(gradients.front());
    int extra = -static_cast<int>(
        std::ranges::count_if(passes, [&](const auto& pass) { return pass.second[0].event->iteration > previous; }));
    const Elements seen = elements_of(gradients);
    Elements sum(seen.size());
    double parts2 = 0;
    for (auto pass = passes.begin(); pass != passes.end() && !(best.holds() && extra >= 0); ++pass) {
      std::ranges::for_each(pass->second, [&](const RecordedTensor& own) { parts2 += add_to(sum, own); });
      const auto [factor, residual, cancels] = fit_multiple(seen, sum, parts2);
      if (++extra;
          residual < best.residual || (extra == 0 && residual <= tuning::rule_limit(best.gradient.event->dtype))) {
        best.residual = residual;
        best.multiple = cancels ? 0 : factor * static_cast<double>(ranks.size());
        best.extra_passes = extra;
      }
    }
    best.residual = passes.empty() ? 0 : best.residual;
    return best;
  }

  static int previous_iteration(const RecordedTensor& gradient) {
    int iteration = gradient.event->iteration - 1;
    for (; iteration >= 0; --iteration) {
      if (const TensorEvent* event = parameter_event(gradient, Role::kGradient, iteration); event && event->held) {
        break;
      }
    }
    return iteration;
  }

  std::vector<RecordedTensor> initial_;
  std::vector<RecordedTensor> own_;
};

std::map<ModulePath, OwnSum> own_sums_of(const Run& run) {
  std::map<ModulePath, OwnSum> sums;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      if (event.role == Role::kInitial) {
        sums[path_of(event)].add_initial({&run, &log, &event});
      } else if (event.role == Role::kOwnGradient) {
        sums[path_of(event)].add_own({&run, &log, &event});
      }
    }
  }
  std::erase_if(sums, [](const auto& entry) { return !entry.second.has_own(); });
  return sums;
}

// In order of steps, with the gradients before clipping first. Clipping by value keeps no multiple.
std::vector<Fit> fits_of(const Run& run) {
  const std::map<ModulePath, OwnSum> sums = own_sums_of(run);
  std::vector<Fit> fits;
  for (int iteration = 0; iteration < finished_iterations(run); ++iteration) {
    const bool is_clipped = std::ranges::any_of(run.ranks, [&](const RankLog& log) {
      return std::ranges::any_of(log.tensors,
                                 [&](auto& event) { return event.iteration == iteration && is_unclipped(event); });
    });
    for (const bool unclipped : {true, false}) {
      for (auto sum = sums.begin(); sum != sums.end() && (unclipped || (is_clipped && !run.fact(facts::kClamped)));
           ++sum) {
        std::ranges::copy(sum->second.fits(iteration, unclipped), std::back_inserter(fits));
      }
    }
  }
  return fits;
}

// The median multiple of the first iteration's gradients before clipping, or zero.
double usual_multiple(const std::vector<Fit>& fits) {
  std::vector<double> multiples;
  for (const Fit& fit : fits) {
    if (fit.gradient.event->iteration == 0 && !fit.is_clipped && fit.holds() && fit.multiple != 0) {
      multiples.push_back(fit.multiple);
    }
  }
  return upper_median(multiples);
}

bool is_near(double value, double target) { return std::abs((value / target) - 1) < tuning::kNearFactor; }

report::Finding finding_of(const Fit& fit, Cause cause, std::string summary) {
  return finding_in(*fit.gradient.log, *fit.gradient.event, Phase::kBackward, cause, std::move(summary), fit.ranks);
}

report::Finding describe_broken(const Fit& fit) {
  if (fit.holds()) {
    return finding_of(fit, Cause::kValues,
                      fmt::format("the gradient lacks the first {} of the step's backward passes", -fit.extra_passes));
  }
  report::Finding finding = fit.is_clipped ? finding_of(fit, Cause::kScale, rule_texts::kClippedApart)
                                           : finding_of(fit, Cause::kValues, rule_texts::kNoMultiple);
  finding.error = fit.residual;
  if (!fit.is_clipped) {
    finding.details.push_back({"advice", rule_texts::kAdviceOnSums});
  }
  return finding;
}

// Shards and experts may rightly be summed where copies are averaged, so this is only a warning.
std::optional<report::Finding> find_other_multiple(const Run& run, const std::vector<Fit>& fits,
                                                   const std::vector<Fit>& alone) {
  const double usual = usual_multiple(fits);
  const auto is_odd = [](const Fit& fit, double common) {
    return fit.gradient.event->iteration == 0 && !fit.is_clipped && fit.multiple != 0 && !is_near(fit.multiple, common);
  };
  const double usual_alone = usual_multiple(alone);
  if (run.count_data_groups() != run.world ||
      std::ranges::any_of(alone, [&](const Fit& fit) { return is_odd(fit, usual_alone); })) {
    return std::nullopt;
  }
  for (const Fit& fit : fits) {
    if (std::ssize(fit.ranks) == run.world && is_odd(fit, usual)) {
      return finding_of(fit, Cause::kScale,
                        fmt::format("the reduction makes it {:.3g} times as large as it makes the other gradients",
                                    fit.multiple / usual));
    }
  }
  return std::nullopt;
}

}  // namespace

void check_own_sums(const Run& run, const Run* alone, RuleResults& results) {
  // Stages may give different layers one name, tie a weight under two, or take its gradient apart from backward().
  if (const bool has_stages = is_pipeline(run); has_stages || run.fact(facts::kPassesLeftOut)) {
    results.unchecked.push_back({"the reduction of the gradients", has_stages
                                                                       ? "own sums are not checked in a pipeline"
                                                                       : "a step has too many passes to record"});
    return;
  }
  const std::vector<Fit> fits = fits_of(run);
  const std::vector<Fit> fits_alone = alone == nullptr ? std::vector<Fit>{} : fits_of(*alone);
  std::set<ModulePath> edited;
  std::set<ModulePath> cleared_early;
  for (const Fit& fit : fits_alone) {
    if (!fit.holds() || fit.extra_passes < 0) {
      (fit.holds() ? cleared_early : edited).insert(path_of(*fit.gradient.event));
    }
  }
  for (const Fit& fit : fits) {
    const ModulePath path = path_of(*fit.gradient.event);
    if (edited.contains(path)) {
      results.unchecked.push_back(
          {"the reduction of " + path.second, "the program changes this gradient on one rank too"});
    } else if (!fit.holds() || (fit.extra_passes < 0 && alone != nullptr && !cleared_early.contains(path))) {
      // A hook may compress gradients on purpose.
      const bool may_be_meant = run.fact(facts::kCustomGradients) && !fit.is_clipped;
      (may_be_meant ? results.warnings : results.faults).push_back(describe_broken(fit));
      return;
    } else {
      results.checked += fit.ranks.size() > 1 ? 1 : 0;
    }
  }
  if (fits.empty() && finished_iterations(run) > 0) {
    results.unchecked.push_back({"the reduction of the gradients", "the ranks' own gradients could not be read"});
  }
  if (auto warning = find_other_multiple(run, fits, fits_alone)) {
    results.warnings.push_back(std::move(*warning));
  }
}

void check_gradient_scale(const Run& run, const Run& repeated, RuleResults& results) {
  const std::vector<Fit> fits = fits_of(run);
  const std::map<ModulePath, OwnSum> expected = own_sums_of(repeated);
  double product = 0;
  double own2 = 0;
  double expected2 = 0;
  for (const auto& [path, sum] : own_sums_of(run)) {
    const Elements own = sum.first_of_first_rank();
    const Elements other = expected.contains(path) ? expected.at(path).first_of_first_rank() : Elements{};
    if (own.size() == other.size()) {
      product += dot(own, other);
      own2 += dot(own, own);
      expected2 += dot(other, other);
    }
  }
  const double multiples = ratio_to(usual_multiple(fits), usual_multiple(fits_of(repeated)));
  if (!(product * product > (1 - std::pow(tuning::kNearFactor, 2)) * own2 * expected2) || !std::isnormal(multiples)) {
    results.unchecked.push_back({"the scale of the loss", "one process did not repeat the first rank's gradient"});
    return;
  }
  const double factor = product / expected2 * multiples;
  const double groups = run.count_data_groups();
  if (groups > 1 && (is_near(factor, groups) || is_near(factor, 1 / groups))) {
    results.warnings.push_back(finding_of(
        fits.front(), Cause::kScale,
        fmt::format("gradients are {:.3g} times what one process computes from the first rank's samples: {}", factor,
                    factor > 1 ? "summed over the ranks, not averaged" : "divided by the ranks once too often")));
  }
}

}  // namespace rankwise::check
