#include "report/cause.hpp"

namespace rankwise::report {

std::string_view to_string(Cause cause) {
  // clang-format off
  switch (cause) {
    case Cause::kNonFinite: return "non_finite";
    case Cause::kUnreduced: return "unreduced";
    case Cause::kReplicas: return "replicas";
    case Cause::kStale: return "stale";
    case Cause::kPrecision: return "precision";
    case Cause::kScale: return "scale";
    case Cause::kOffset: return "offset";
    case Cause::kZeros: return "zeros";
    case Cause::kTranspose: return "transpose";
    case Cause::kPermutation: return "permutation";
    case Cause::kShard: return "shard";
    case Cause::kRounding: return "rounding";
    case Cause::kValues: return "values";
    case Cause::kCollective: return "collective";
    case Cause::kTransport: return "transport";
    case Cause::kRace: return "race";
    case Cause::kNondeterminism: return "nondeterminism";
    case Cause::kCompiler: return "compiler";
    case Cause::kIndependent: return "independent";
    case Cause::kMissing: return "missing";
    case Cause::kShape: return "shape";
    case Cause::kDtype: return "dtype";
    case Cause::kBits: return "bits";
    case Cause::kException: return "exception";
    case Cause::kSignal: return "signal";
    case Cause::kExit: return "exit";
    case Cause::kMemory: return "memory";
    case Cause::kHang: return "hang";
    case Cause::kMismatch: return "mismatch";
    case Cause::kUnknown: return "unknown";
    case Cause::kNone: break;
  }
  // clang-format on
  return "";
}

}  // namespace rankwise::report
