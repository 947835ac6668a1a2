#pragma once

#include <gmock/gmock.h>

#include <concepts>
#include <ostream>
#include <utility>

#include "rankwise/compare.hpp"

namespace at {

/// Keeps GoogleTest from printing every element of a tensor in a failure. This is a template so that a PrintTo of your
/// own takes precedence.
template <std::same_as<Tensor> T>
void PrintTo(const T& tensor, std::ostream* out) {
  if (!tensor.defined()) {
    *out << "an undefined tensor";
  } else if (tensor.is_nested()) {
    *out << "a nested tensor";
  } else {
    *out << "a " << tensor.scalar_type() << " tensor of shape " << tensor.sizes() << " on " << tensor.device();
  }
}

}  // namespace at

namespace rankwise {

/// A GoogleTest matcher: EXPECT_THAT(actual, rankwise::IsCloseTo(expected, {.rtol = 1e-3, .atol = 0}));
///
/// The matcher shares `expected`'s memory, and decides and throws as `compare` does.
class IsCloseTo {
 public:
  using is_gtest_matcher = void;

  explicit IsCloseTo(at::Tensor expected, const CompareOptions& options = {})
      : expected_(std::move(expected)), options_(options) {}

  bool MatchAndExplain(const at::Tensor& actual, std::ostream* out) const {
    const CompareResult result = compare(actual, expected_, options_);
    if (out != nullptr && !result) {
      *out << "and:\n" << result.message;
    }
    return result.close;
  }

  void DescribeTo(std::ostream* out) const { *out << "is close to " << ::testing::PrintToString(expected_); }
  void DescribeNegationTo(std::ostream* out) const {
    *out << "is not close to " << ::testing::PrintToString(expected_);
  }

 private:
  at::Tensor expected_;
  CompareOptions options_;
};

}  // namespace rankwise
