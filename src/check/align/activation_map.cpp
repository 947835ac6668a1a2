#include "check/judge/fit.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <utility>

#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

constexpr int kProbes = tuning::kProbes;
constexpr double kSame = tuning::kSameValues;
constexpr double kRelated = tuning::kRelatedValues;

struct Choice {
  IndexMap map;  ///< Empty for the identity.
  bool known = true;
  bool samples = false;
  bool borrowed = false;  ///< It is known as another tensor's cut.
};

// A dimension that is the samples merged with another, with either one outermost.
std::vector<Choice> sample_choices(std::int64_t size, std::int64_t whole, const Share& share) {
  const std::int64_t count = std::ssize(share.samples);
  if (count == 0 || size % count != 0 || size / count * share.expected_samples != whole) {
    return {};
  }
  const std::int64_t each = size / count;
  IndexMap outer(size);
  IndexMap inner(size);
  for (std::int64_t i = 0; i < size; ++i) {
    const std::int64_t first = share.samples[i / each];
    const std::int64_t second = share.samples[i % count];
    outer[i] = first == kNowhere ? kNowhere : (first * each) + (i % each);
    inner[i] = second == kNowhere ? kNowhere : (i / count * share.expected_samples) + second;
  }
  if (each == 1) {
    return {{.map = outer, .known = true, .samples = true}};
  }
  return {{.map = outer, .known = false, .samples = true}, {.map = inner, .known = false, .samples = true}};
}

std::vector<Choice> choices_for(std::int64_t size, std::int64_t whole, const Share& share,
                                const std::vector<KnownCut>& known) {
  std::vector<Choice> choices = sample_choices(size, whole, share);
  if (size == whole) {
    choices.emplace_back();
    return choices;
  }
  for (auto cut = known.rbegin(); cut != known.rend(); ++cut) {
    if (cut->whole == whole && std::ssize(cut->cut) == size) {
      choices.push_back({.map = cut->cut, .borrowed = !cut->is_declared});
    }
  }
  for (IndexMap& cut : common_cuts(size, whole)) {
    if (std::ranges::find(choices, cut, &Choice::map) == choices.end()) {
      choices.push_back({.map = std::move(cut), .known = false});
    }
  }
  return choices;
}

// The relative error on a fixed sample of elements, or less when only a factor is amiss.
double score_of(const tensor::TensorView& actual, const tensor::TensorView& expected,
                const std::vector<const Choice*>& trial) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): every trial must probe the same elements.
  double error2 = 0;
  double actual2 = 0;
  double expected2 = 0;
  int probes = 0;
  for (int attempt = 0; probes < kProbes && attempt < kProbes * 64; ++attempt) {
    std::int64_t mine = 0;
    std::int64_t theirs = 0;
    for (size_t dim = 0; dim < trial.size() && theirs != kNowhere; ++dim) {
      const auto index = static_cast<std::int64_t>(random() % actual.shape[dim]);
      const std::int64_t to = trial[dim]->map.empty() ? index : trial[dim]->map[index];
      mine = (mine * actual.shape[dim]) + index;
      theirs = to == kNowhere ? kNowhere : (theirs * expected.shape[dim]) + to;
    }
    if (theirs != kNowhere && std::isfinite(actual.at(mine)) && std::isfinite(expected.at(theirs))) {
      error2 += std::pow(actual.at(mine) - expected.at(theirs), 2);
      actual2 += std::pow(actual.at(mine), 2);
      expected2 += std::pow(expected.at(theirs), 2);
      ++probes;
    }
  }
  if (probes == 0 || actual2 == 0 || expected2 == 0) {
    return probes > 0 && error2 == 0 ? 0 : 2;
  }
  const double along = (actual2 + expected2 - error2) / 2;
  const double angle = std::sqrt(std::max(0.0, 1 - (along * along / (actual2 * expected2))));
  return std::min(std::sqrt(error2 / expected2), kSame + angle);
}

struct Trial {
  std::vector<const Choice*> choices;
  double score = std::numeric_limits<double>::infinity();
  bool known = false;
  bool samples = false;
  double rival = std::numeric_limits<double>::infinity();  ///< The best score of any other trial.

  // A guess that fits may only show that the rank took the wrong part, and wrong values fit nothing well. So what is
  // known comes first, unless the values are plainly another cut's.
  [[nodiscard]] std::pair<int, double> rank() const {
    const std::array merits{known && score < kSame, known && samples, score < kSame, known};
    return {static_cast<int>(std::ranges::find(merits, true) - merits.begin()), score};
  }
};

Trial best_trial(const tensor::TensorView& actual, const tensor::TensorView& expected,
                 const std::vector<std::vector<Choice>>& choices) {
  Trial best;
  std::vector<size_t> picks(choices.size(), 0);
  bool first = true;
  for (size_t count = 0; count < tuning::kMostTrials; ++count) {
    Trial trial;
    for (size_t dim = 0; dim < choices.size(); ++dim) {
      trial.choices.push_back(&choices[dim][picks[dim]]);
    }
    if (const auto uses = std::ranges::count(trial.choices, true, &Choice::samples); uses <= 1) {
      trial.samples = uses == 1;
      trial.known = std::ranges::all_of(trial.choices, &Choice::known);
      trial.score = score_of(actual, expected, trial.choices);
      if (std::exchange(first, false) || trial.rank() < best.rank()) {
        trial.rival = std::min(best.rival, best.score);
        best = trial;
      } else {
        best.rival = std::min(best.rival, trial.score);
      }
    }
    size_t dim = choices.size();
    while (dim > 0 && ++picks[dim - 1] == choices[dim - 1].size()) {
      picks[--dim] = 0;
    }
    if (dim == 0 || (best.score == 0 && best.known)) {
      break;
    }
  }
  return best;
}

// Rows that a router has sent here in an order of its own.
std::optional<Fit> fit_rows(const tensor::TensorView& actual, const tensor::TensorView& expected) {
  if (actual.shape.size() != 2 || !agree_beside(actual.shape, expected.shape, 0)) {
    return std::nullopt;
  }
  IndexMap rows(actual.shape[0], kNowhere);
  match_nearly(actual, {expected}, 0, rows);
  if (count_mapped(rows) * 2 < std::min(actual.shape[0], expected.shape[0])) {
    return std::nullopt;
  }
  return Fit{.spans = spans_of(actual.shape, expected.shape, {rows, {}}), .alignment = Alignment::kProved};
}

Alignment grade(const Trial& best, std::int64_t elements) {
  if (best.known) {
    const auto is_declared = [](const Choice* choice) { return !choice->samples && !choice->borrowed; };
    return std::ranges::all_of(best.choices, is_declared) ? Alignment::kDeclared : Alignment::kProved;
  }
  // A score of kSame or more may be that much plus the angle between the two, so a mere factor is no reason to doubt.
  const auto residue = [&](double score) { return best.score < kSame ? score : std::max(0.0, score - kSame); };
  const bool is_unique = residue(best.rival) > tuning::kLeadOfProof * residue(best.score);
  return best.score < kRelated && is_unique && elements >= tuning::kFewestForProof ? Alignment::kProved
                                                                                   : Alignment::kGuessed;
}

}  // namespace

std::optional<Fit> fit_activation(const tensor::TensorView& actual, const tensor::TensorView& expected,
                                  const Share& share, std::vector<KnownCut>& known) {
  if (actual.shape.size() != expected.shape.size() || actual.numel() == 0 || expected.numel() == 0) {
    return std::nullopt;
  }
  std::vector<std::vector<Choice>> choices;
  for (size_t dim = 0; dim < actual.shape.size(); ++dim) {
    choices.push_back(choices_for(actual.shape[dim], expected.shape[dim], share, known));
    if (choices.back().empty()) {
      return fit_rows(actual, expected);
    }
  }
  const Trial best = best_trial(actual, expected, choices);
  if (auto rows = best.score < kSame ? std::nullopt : fit_rows(actual, expected); rows && !best.samples) {
    return rows;
  }
  if (best.choices.size() != choices.size()) {
    return std::nullopt;
  }
  std::vector<IndexMap> maps;
  for (size_t dim = 0; dim < choices.size(); ++dim) {
    const Choice& choice = *best.choices[dim];
    maps.push_back(choice.map);
    if (!choice.known && !choice.samples && best.score < kSame && actual.numel() >= kProbes) {
      known.push_back({.cut = choice.map, .whole = expected.shape[dim]});
    }
  }
  const bool per_batch = !share.samples.empty() && !best.samples;
  return Fit{
      .spans = spans_of(actual.shape, expected.shape, maps),
      .alignment = grade(best, actual.numel()),
      .contested = best.score >= kSame && best.rival < kSame && std::ranges::any_of(best.choices, &Choice::borrowed),
      .per_batch = per_batch};
}

}  // namespace rankwise::check
