#include "check/explain/loss.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "check/align/line_tensors.hpp"
#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"
#include "check/trace/facts.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

/// One rank's part of the gradient of one of the last outputs.
struct LossPart {
  const OutputGradient* gradient;
  const OutputGradient::Part* part;
};

struct LossFault {
  const OutputGradient* gradient = nullptr;
  Cause cause = Cause::kValues;
  std::string summary;
  std::vector<int> ranks;
  const char* advice = nullptr;
};

std::vector<int> ranks_in(const std::vector<LossPart>& parts) {
  std::set<int> ranks;
  std::ranges::for_each(parts, [&](const LossPart& each) { ranks.insert(each.part->rank); });
  return {ranks.begin(), ranks.end()};
}

/// What a loss may have averaged over, read off the gradient that it gave an output.
struct TermCounts {
  std::int64_t rows = 0;      ///< With any gradient. Padding and ignored labels get none.
  std::int64_t elements = 0;  ///< With a gradient.
};

TermCounts count_terms(const RecordedTensor& output, const RankLog& log) {
  const RecordedTensor gradient{output.run, &log, output_gradient(log, *output.event)};
  // A row's sums are zero only if the row is. They do not count its elements, so those are fetched if they are few.
  std::ignore = gradient.want_whole();
  const tensor::Tensor values = whole_or_row_sums(gradient);
  const std::int64_t width = values.shape.size() > 1 ? tensor::row_length_of(values.shape) : 1;
  TermCounts counts;
  for (std::int64_t row = 0; row < values.numel(); row += width) {
    const std::int64_t before = counts.elements;
    for (std::int64_t i = row; i < row + width; ++i) {
      counts.elements += values.at(i) != 0 ? 1 : 0;
    }
    counts.rows += counts.elements > before ? 1 : 0;
  }
  return counts;
}

TermCounts count_terms(const OutputGradient::Part& part) {
  const RecordedTensor& output = part.shard->value.terms.front();
  return count_terms(output, *output.run->rank(part.rank));
}

std::string describe_shares(const LossPart& first, const std::string& of_first, const LossPart& second,
                            const std::string& of_second) {
  return first.part->rank == second.part->rank
             ? fmt::format("rank {} averaged over {} in one microbatch and over {} in another", first.part->rank,
                           of_first, of_second)
             : fmt::format("rank {} averaged over {} and rank {} over {}", first.part->rank, of_first,
                           second.part->rank, of_second);
}

// An output that both the loss and later layers read, as a router's logits are, while those layers' gradients are
// right.
bool is_shared_with_loss(const OutputGradient& gradient, const std::vector<OutputGradient>& all) {
  const RecordedTensor& output = gradient.outermost->reference.terms.front();
  const TensorEvent* recorded = output_gradient(*output.log, *output.event);
  return recorded != nullptr && recorded->held && !gradient.is_partial && !gradient.downstream.empty() &&
         std::ranges::all_of(gradient.downstream, [&](size_t later) { return all[later].wrong_ranks().empty(); });
}

class LossExaminer {
 public:
  LossExaminer(const Comparison& comparison, const std::vector<OutputGradient>& gradients)
      : comparison_(comparison), tolerance_(tuning::factor_tolerance(precision_of(*comparison.reference))) {
    for (const OutputGradient& gradient : gradients) {
      if (is_shared_with_loss(gradient, gradients)) {
        shared_.push_back(&gradient);
      }
      if (gradient.downstream.empty() && !gradient.is_partial && !precedes_right_weight(gradient)) {
        last_.push_back(&gradient);
        for (const OutputGradient::Part& part : gradient.parts) {
          if (part.factor != 0) {
            by_output_[name_of(gradient)].push_back({&gradient, &part});
          }
        }
      }
    }
  }

  [[nodiscard]] std::optional<LossFault> wrong_values() const { return wrong_values_in(last_); }
  [[nodiscard]] std::optional<LossFault> wrong_auxiliary_term() const { return wrong_values_in(shared_); }

  // A loss that gathers outputs spreads one rank's fault to some gradients of all. The others still single it out.
  [[nodiscard]] static std::optional<LossFault> wrong_values_in(const std::vector<const OutputGradient*>& outputs) {
    std::map<OutputName, std::set<int>> wrong;
    std::optional<LossFault> fault;
    for (const OutputGradient* gradient : outputs) {
      std::ranges::copy(gradient->wrong_ranks(),
                        std::inserter(wrong[name_of(*gradient)], wrong[name_of(*gradient)].end()));
    }
    for (const OutputGradient* gradient : outputs) {
      const std::set<int>& ranks = wrong[name_of(*gradient)];
      if (!gradient->wrong_ranks().empty() && (!fault || ranks.size() < fault->ranks.size())) {
        const bool is_finite =
            std::ranges::none_of(gradient->parts, [](auto& part) { return part.error.non_finite > 0; });
        fault = {.gradient = gradient,
                 .cause = is_finite ? Cause::kValues : Cause::kNonFinite,
                 .summary = fmt::format("the output is right, and the gradient that the loss gives it is {}",
                                        is_finite ? "not" : "NaN or infinite"),
                 .ranks = {ranks.begin(), ranks.end()},
                 .advice = "look at the labels, the masks, and any collective between the output and backward()"};
      }
    }
    return fault;
  }

  [[nodiscard]] std::optional<LossFault> uneven_factors() const {
    for (const auto& [name, parts] : by_output_) {
      if (!is_even(parts, [](const LossPart& each) { return each.part->factor; })) {
        std::optional<LossFault> fault = by_counts(parts);
        fault = fault ? fault : by_shares(parts);
        fault = fault ? fault : by_trend(parts);
        return fault ? fault : by_odd_ranks(parts);
      }
    }
    return std::nullopt;
  }

  // One factor on all ranks is the loss's fault if it is none that a right loss has, and a right one would do.
  [[nodiscard]] std::optional<LossFault> wrong_factor(const TensorPair& origin) const {
    const double effect = tensor::best_factor(origin.total);
    const double groups = comparison_.actual->count_data_groups();
    for (const auto& [name, parts] : by_output_) {
      const auto& [gradient, part] = parts.front();
      const double own_mean = static_cast<double>(tensor::numel_of(gradient->pair->reference.shape)) /
                              static_cast<double>(part->error.count);
      const bool is_averaged = comparison_.actual->fact(facts::kDataParallel).has_value();
      const auto is_usual = [&](double factor) {
        return is_near(factor, groups) || (!is_averaged && (is_near(factor, 1) || is_near(factor, own_mean)));
      };
      if (!is_usual(part->factor) && is_usual(part->factor / effect) && !is_near(effect, 1)) {
        return LossFault{gradient, Cause::kScale,
                         fmt::format("the loss is {:.3f} times what it should be, and so are the gradients", effect),
                         ranks_in(parts),
                         effect < 1 && is_averaged
                             ? "gradients are averaged over the ranks, so each rank's loss must "
                               "be a mean over its own samples, or be multiplied by their number; if it gathers from "
                               "other ranks, the gather's backward pass must sum over them"
                             : nullptr};
      }
    }
    return std::nullopt;
  }

 private:
  using OutputName = std::tuple<int, std::string, std::string>;

  static OutputName name_of(const OutputGradient& gradient) {
    return {gradient.pair->model, gradient.pair->name, gradient.pair->slot};
  }

  [[nodiscard]] bool is_near(double value, double target) const { return std::abs((value / target) - 1) <= tolerance_; }

  template <typename Measure>
  [[nodiscard]] bool is_even(const std::vector<LossPart>& parts, const Measure& measure) const {
    const double first = measure(parts.front());
    return std::ranges::all_of(parts, [&](const LossPart& each) { return is_near(measure(each), first); });
  }

  // A later layer may have an output too large to keep. If its weight's gradient is right, so is the loss.
  [[nodiscard]] bool precedes_right_weight(const OutputGradient& gradient) const {
    const TensorPair& output = *gradient.outermost;
    const double tolerance = tuning::loss_tolerance(precision_of(*comparison_.reference));
    return std::ranges::any_of(output.log->calls, [&](const CallEvent& call) {
      return call.pass == output.call->pass && call.id > output.call->id &&
             std::ranges::count(call.sources, output.call->id) > 0 &&
             std::ranges::any_of(comparison_.pairs, [&](const TensorPair& pair) {
               return pair.phase == Phase::kBackward && pair.iteration == output.iteration &&
                      parent_of({pair.model, pair.name}) == ModulePath{call.model, call.name} &&
                      pair.relative_error(pair.total) <= tolerance;
             });
    });
  }

  // Each rank's mean gives its terms the weight 1 / count.
  [[nodiscard]] std::optional<LossFault> by_counts(const std::vector<LossPart>& parts) const {
    std::map<const OutputGradient::Part*, std::pair<TermCounts, TermCounts>> counts;
    for (const auto& [gradient, part] : parts) {
      const RecordedTensor& whole = gradient->pair->reference.terms.front();
      counts[part] = {count_terms(*part), count_terms(whole, *whole.log)};
    }
    for (const auto unit : {&TermCounts::rows, &TermCounts::elements}) {
      const auto count_of = [&](const LossPart& each) { return counts[each.part].first.*unit; };
      const auto over_own_mean = [&](const LossPart& each) {
        return each.part->factor * static_cast<double>(count_of(each)) /
               static_cast<double>(counts[each.part].second.*unit);
      };
      const auto over_whole_mean = [&](const LossPart& each) {
        return each.part->factor * static_cast<double>(count_of(each));
      };
      auto other = std::ranges::find_if(parts, [&](const LossPart& each) {
        return count_of(each) != count_of(parts[0]) && each.part->rank != parts[0].part->rank;
      });
      if (other == parts.end()) {
        other = std::ranges::find_if(parts, [&](const LossPart& each) { return count_of(each) != count_of(parts[0]); });
      }
      if (other != parts.end() && (is_even(parts, over_own_mean) || is_even(parts, over_whole_mean))) {
        const char* noun =
            unit == &TermCounts::elements ? "elements" : (has_tokens(*parts[0].gradient) ? "tokens" : "samples");
        return weighting(parts, describe_shares(parts[0], fmt::format("{} {}", count_of(parts[0]), noun), *other,
                                                std::to_string(count_of(*other))));
      }
    }
    return std::nullopt;
  }

  // With weights for classes or samples, a mean divides by their sum. The ranks' shares of it then add up to one.
  [[nodiscard]] std::optional<LossFault> by_shares(const std::vector<LossPart>& parts) const {
    std::map<const Shard*, double> shares;
    std::ranges::for_each(parts, [&](const LossPart& each) { shares[each.part->shard] = 1 / each.part->factor; });
    double total = 0;
    std::ranges::for_each(shares, [&](const auto& share) { total += share.second; });
    if (!is_near(total, 1)) {
      return std::nullopt;
    }
    const auto percent = [](const LossPart& each) { return fmt::format("{:.1f}%", 100 / each.part->factor); };
    return weighting(parts, describe_shares(parts[0], percent(parts[0]) + " of the batch's weight", parts.back(),
                                            percent(parts.back())));
  }

  // A factor that is computed from a rank's own counts is right on no rank, and largest where it has the fewest terms.
  [[nodiscard]] std::optional<LossFault> by_trend(const std::vector<LossPart>& parts) const {
    const double groups = comparison_.actual->count_data_groups();
    const auto [least, most] = std::ranges::minmax(parts, {}, [](const LossPart& each) { return each.part->factor; });
    const auto rows_of = [](const LossPart& each) { return count_terms(*each.part).rows; };
    if (is_near(least.part->factor, groups) || is_near(most.part->factor, groups) || least.part->factor > groups ||
        most.part->factor < groups || rows_of(most) >= rows_of(least)) {
      return std::nullopt;
    }
    return weighting(
        parts,
        fmt::format("each of the {} {} of rank {} counts {:.3g} times, and each of the {} of rank {} {:.3g} times",
                    rows_of(most), has_tokens(*most.gradient) ? "tokens" : "samples", most.part->rank,
                    most.part->factor / groups, rows_of(least), least.part->rank, least.part->factor / groups));
  }

  [[nodiscard]] std::optional<LossFault> by_odd_ranks(const std::vector<LossPart>& parts) const {
    const double groups = comparison_.actual->count_data_groups();
    const auto has = [&](double factor) {
      return std::ranges::any_of(parts, [&](const LossPart& each) { return is_near(each.part->factor, factor); });
    };
    const double right = has(groups) || !has(1) ? groups : 1;
    std::vector<LossPart> odd;
    std::ranges::copy_if(parts, std::back_inserter(odd),
                         [&](const LossPart& each) { return !is_near(each.part->factor, right); });
    // Factors on both sides of the right one may be near it, and not near each other.
    if (odd.empty()) {
      return std::nullopt;
    }
    return LossFault{
        odd[0].gradient, Cause::kScale,
        fmt::format("the ranks' losses have different factors: that of rank {} is {:.3f} times what it should be",
                    odd[0].part->rank, odd[0].part->factor / right),
        ranks_in(odd)};
  }

  static LossFault weighting(const std::vector<LossPart>& parts, std::string summary) {
    return {parts[0].gradient, Cause::kWeighting, std::move(summary), ranks_in(parts),
            "a mean of means is not the mean; divide each sum by the count over all ranks and microbatches"};
  }

  static bool has_tokens(const OutputGradient& gradient) {
    const TensorPair& pair = *gradient.pair;
    return pair.reference.shape.size() == 3 || std::ranges::any_of(pair.log->with_role(Role::kInput), [&](auto* input) {
             return input->call == pair.call->pass && input->shape.size() == 2 && !tensor::is_floating(input->dtype) &&
                    tensor::numel_of(input->shape) == pair.reference.shape.front();
           });
  }

  const Comparison& comparison_;
  double tolerance_;
  std::vector<const OutputGradient*> last_;
  std::vector<const OutputGradient*> shared_;
  std::map<OutputName, std::vector<LossPart>> by_output_;
};

}  // namespace

std::string backward_source(const Run& run, int iteration, const std::vector<int>& ranks) {
  for (const RankLog& log : run.ranks) {
    if (log.backward_sources.contains(iteration) && (ranks.empty() || log.rank >= ranks.front())) {
      return log.backward_sources.at(iteration);
    }
  }
  return "";
}

std::optional<report::Finding> find_wrong_loss(const Comparison& comparison,
                                               const std::vector<OutputGradient>& gradients, const TensorPair& origin,
                                               const report::Finding& effect) {
  if (effect.cause == Cause::kUnreduced || effect.cause == Cause::kPrecision) {
    return std::nullopt;
  }
  const LossExaminer examiner(comparison, gradients);
  std::optional<LossFault> fault = examiner.wrong_values();
  fault = fault ? fault : examiner.uneven_factors();
  fault = fault || effect.cause != Cause::kScale ? fault : examiner.wrong_factor(origin);
  fault = fault ? fault : examiner.wrong_auxiliary_term();
  if (!fault) {
    return std::nullopt;
  }
  const TensorPair& output = *fault->gradient->outermost;
  report::Finding finding{.cause = fault->cause,
                          .ranks = fault->ranks,
                          .step = origin.step,
                          .phase = Phase::kLoss,
                          .name = output.display_name(),
                          .shape = output.reference.shape,
                          .summary = fault->summary,
                          .source = backward_source(*comparison.actual, origin.iteration, fault->ranks),
                          .error = effect.error,
                          .noise = effect.noise};
  if (!output.slot.empty()) {
    finding.details.push_back({"result", output.slot});
  }
  finding.details.push_back(
      {"effect",
       fmt::format("the gradient of {} is the first that differs; the size is that of its error", effect.name)});
  if (fault->advice != nullptr) {
    finding.details.push_back({"advice", fault->advice});
  }
  return finding;
}

}  // namespace rankwise::check
