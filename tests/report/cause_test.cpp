#include "report/cause.hpp"

#include <gtest/gtest.h>

#include <map>

namespace rankwise::report {
namespace {

// Scripts read these names from reports. A cause that is added, removed or renamed must show up here.
TEST(Cause, EveryCauseHasItsReleasedName) {
  using enum Cause;
  // clang-format off
  const std::map<Cause, std::string_view> released{
      {kNonFinite, "non_finite"}, {kUnreduced, "unreduced"}, {kReplicas, "replicas"}, {kStale, "stale"},
      {kPrecision, "precision"}, {kScale, "scale"}, {kOffset, "offset"}, {kZeros, "zeros"}, {kTranspose, "transpose"},
      {kPermutation, "permutation"}, {kShard, "shard"}, {kRounding, "rounding"}, {kValues, "values"},
      {kCollective, "collective"}, {kTransport, "transport"}, {kRace, "race"}, {kNondeterminism, "nondeterminism"},
      {kCompiler, "compiler"}, {kOperator, "operator"}, {kIndependent, "independent"},
      {kData, "data"}, {kSameDraws, "same_draws"}, {kUninitialised, "uninitialised"}, {kUncleared, "uncleared"},
      {kWeighting, "weighting"}, {kRecompute, "recompute"}, {kFrozen, "frozen"}, {kReported, "reported"},
      {kMissing, "missing"}, {kShape, "shape"}, {kDtype, "dtype"}, {kBits, "bits"},
      {kException, "exception"}, {kSignal, "signal"}, {kExit, "exit"}, {kMemory, "memory"}, {kHang, "hang"},
      {kMismatch, "mismatch"}, {kUnknown, "unknown"}};
  // clang-format on
  for (int value = 0; value <= UINT8_MAX; ++value) {
    const auto cause = static_cast<Cause>(value);
    EXPECT_EQ(to_string(cause), released.contains(cause) ? released.at(cause) : "") << value;
  }
}

}  // namespace
}  // namespace rankwise::report
