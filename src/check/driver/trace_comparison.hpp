#pragma once

#include <optional>
#include <vector>

#include "check/judge/verdict.hpp"

namespace rankwise::check {

/// Two traces compared run by run. Most hold one run; a program that spawns ranks several times holds more.
/// The runs must outlive it.
class Pairing {
 public:
  Pairing(const std::vector<Run>& reference, const std::vector<Run>& actual);

  /// `runs` repeat the reference with noise of `units`.
  void add_noise(const std::vector<Run>& runs, int units = 1);

  /// The gravest verdict of any pair, with all the counts.
  [[nodiscard]] Judgement judge(const Standard& standard) const;

  /// The comparison, when there is just one.
  [[nodiscard]] const Comparison* only() const { return comparisons_.size() == 1 ? comparisons_.data() : nullptr; }

 private:
  std::vector<Comparison> comparisons_;
  std::vector<Noise> noises_;
  std::string obstacle_;
};

/// Lists the legitimate differences that the recorder removed from either run.
void add_neutralised(const std::vector<Run>& reference, const std::vector<Run>& actual, report::Report& report);

/// Whether one program ran twice on the same number of ranks.
bool is_repeat(const std::vector<Run>& reference, const std::vector<Run>& actual, const Standard& standard);

/// Sets the report's basis. The headline of a repeat that passes says what it does not show.
void add_basis(const std::vector<Run>& reference, const std::vector<Run>& actual, const Standard& standard,
               report::Report& report);

/// The detail of a fact that any of the runs noticed.
std::optional<std::string> fact_of(const std::vector<Run>& runs, const std::string& name);

}  // namespace rankwise::check
