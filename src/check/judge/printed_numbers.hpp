#pragma once

#include <cmath>
#include <string>
#include <vector>

// A reduced number that is right when it is read may still be divided by the number of ranks once too often, or not at
// all. Only the printed text shows that.
namespace rankwise::check {

/// What each side printed, on all its ranks.
struct PrintedText {
  std::string reference;
  std::string actual;
};

/// Holds the values that a line has read so far, and so any average of them that the program may print.
struct ValueRange {
  double low = HUGE_VAL;
  double high = 0;

  const ValueRange& widen(const std::vector<double>& values, double tolerance);
};

class Misprints {
 public:
  /// `counts` are the numbers of ranks that a program may divide by.
  Misprints(const PrintedText& printed, const std::vector<double>& counts);

  /// Describes a number in `range` that one process prints, and for which the ranks print a multiple. Otherwise "".
  [[nodiscard]] std::string find(const ValueRange& range) const;

 private:
  struct Misprint {
    double expected;
    double precision;
    double factor;
  };
  std::vector<Misprint> misprints_;
};

}  // namespace rankwise::check
