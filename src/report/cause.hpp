#pragma once

#include <cstdint>
#include <string_view>

namespace rankwise::report {

/// The cause of a finding. The manual's tables explain each, and report.cpp gives their names in reports.
enum class Cause : std::uint8_t {
  kNone,
  // Tensors that differ.
  kNonFinite,
  kUnreduced,
  kReplicas,
  kStale,
  kPrecision,
  kScale,
  kOffset,
  kZeros,
  kTranspose,
  kPermutation,
  kShard,
  kRounding,
  kValues,
  kWeighting,
  // Shown by the collectives, or by further runs.
  kCollective,
  kTransport,
  kRace,
  kNondeterminism,
  kCompiler,
  kOperator,
  kIndependent,
  // Shown by the rules, which need no reference.
  kData,
  kSameDraws,
  kUninitialised,
  kUncleared,
  kRecompute,
  kFrozen,
  // A number that the program reads.
  kReported,
  // Tensor files that differ in more than values.
  kMissing,
  kShape,
  kDtype,
  kBits,
  // Jobs that fail.
  kException,
  kSignal,
  kExit,
  kMemory,
  kHang,
  kMismatch,
  kUnknown,
};

/// The name in reports, such as "non_finite". Empty for kNone.
std::string_view to_string(Cause cause);
/// The reverse. kNone for any other word.
Cause cause_named(std::string_view name);

}  // namespace rankwise::report
