#include "check/driver/pairing.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::check {
namespace {

bool has_model(const Run& run) {
  return std::ranges::any_of(run.ranks,
                             [](const RankLog& log) { return !log.calls.empty() || !log.model_types.empty(); });
}

std::vector<const Run*> with_models(const std::vector<Run>& runs) {
  std::vector<const Run*> found;
  for (const Run& run : runs) {
    if (has_model(run)) {
      found.push_back(&run);
    }
  }
  return found;
}

int gravity(report::Verdict verdict) {
  switch (verdict) {
    case report::Verdict::kIdentical:
      return 0;
    case report::Verdict::kInconclusive:
      return 2;
    case report::Verdict::kMismatch:
      return 3;
    default:
      return 1;
  }
}

}  // namespace

Pairing::Pairing(const std::vector<Run>& reference, const std::vector<Run>& actual) {
  const std::vector<const Run*> theirs = with_models(reference);
  const std::vector<const Run*> mine = with_models(actual);
  if (theirs.empty() || mine.empty()) {
    obstacle_ = fmt::format(
        "{} called no torch.nn.Module, so there is nothing to compare; call the model as model(x), or add a point of "
        "comparison with rankwise.mark",
        theirs.empty() && mine.empty() ? "the program" : (theirs.empty() ? "the reference" : "the actual run"));
  } else if (theirs.size() != mine.size()) {
    obstacle_ = fmt::format("the reference started {} groups of ranks and the actual run {}, so they cannot be paired",
                            theirs.size(), mine.size());
  }
  for (size_t i = 0; obstacle_.empty() && i < mine.size(); ++i) {
    comparisons_.push_back(compare_runs(*theirs[i], *mine[i]));
  }
  noises_.resize(comparisons_.size());
}

void Pairing::add_noise(const std::vector<Run>& runs, int units) {
  for (size_t i = 0; i < comparisons_.size(); ++i) {
    const Run& reference = *comparisons_[i].reference;
    for (const Run& run : runs) {
      if (run.world == reference.world && run.ranks.front().job == reference.ranks.front().job) {
        noises_[i].add(run, reference, units);
      }
    }
  }
}

Judgement Pairing::judge(const Standard& standard) const {
  Judgement gravest{.report = {.verdict = report::Verdict::kInconclusive, .reason = obstacle_}};
  std::int64_t compared = 0;
  std::int64_t not_compared = 0;
  std::vector<report::Unchecked> unchecked;
  for (size_t i = 0; i < comparisons_.size(); ++i) {
    Judgement judgement = check::judge(comparisons_[i], noises_[i], standard);
    compared += judgement.report.compared;
    not_compared += judgement.report.not_compared;
    std::ranges::copy(judgement.report.unchecked, std::back_inserter(unchecked));
    if (i == 0 || gravity(judgement.report.verdict) > gravity(gravest.report.verdict)) {
      gravest = std::move(judgement);
    }
  }
  gravest.report.compared = compared;
  gravest.report.not_compared = not_compared;
  report::remove_repeats(gravest.report.unchecked = std::move(unchecked));
  return gravest;
}

std::optional<std::string> fact_of(const std::vector<Run>& runs, const std::string& name) {
  for (const Run& run : runs) {
    if (auto detail = run.fact(name)) {
      return detail;
    }
  }
  return std::nullopt;
}

bool is_repeat(const std::vector<Run>& reference, const std::vector<Run>& actual, const Standard& standard) {
  return standard.same_program && !actual.empty() &&
         std::ranges::equal(reference, actual, {}, &Run::world, &Run::world);
}

void add_basis(const std::vector<Run>& reference, const std::vector<Run>& actual, const Standard& standard,
               report::Report& report) {
  report.basis = is_repeat(reference, actual, standard) ? report::Basis::kRepeat : report::Basis::kReference;
  if (report.basis == report::Basis::kRepeat && report::exit_status(report.verdict) == 0) {
    const int world = std::ranges::max_element(actual, {}, &Run::world)->world;
    report.headline =
        fmt::format("the run was only repeated, {}; {} ranks were not compared with one",
                    report.verdict == report::Verdict::kIdentical ? "with the same bits" : "and differs little",
                    world > 1 ? std::to_string(world) : "several");
  }
}

void add_neutralised(const std::vector<Run>& reference, const std::vector<Run>& actual, report::Report& report) {
  for (const auto& [fact, text] : {std::pair("dropout", "dropout was off in both runs (--keep-dropout leaves it on)"),
                                   {"unseeded", "the program sets no seed, so it was given one"},
                                   {"one_rank", "on one rank, every degree of the program's mesh was taken as 1"},
                                   {"learning_rate", "the reference took the ranks' learning rates"}}) {
    if (const auto detail = fact_of(reference, fact) ? fact_of(reference, fact) : fact_of(actual, fact)) {
      report.neutralised.push_back(detail->empty() ? text : fmt::format("{}: {}", text, *detail));
    }
  }
}

}  // namespace rankwise::check
