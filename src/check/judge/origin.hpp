#pragma once

#include "check/judge/judged_pair.hpp"

// Tells the tensors at which a fault began from those that are wrong as its consequence.
namespace rankwise::check {

/// Follows the error of a wrong output through the reference's call graph.
class ErrorFlow {
 public:
  ErrorFlow(const Comparison& comparison, const std::vector<JudgedPair>& all);

  enum class Reach : std::uint8_t {
    kCleared,         ///< Right results are computed from the output, which may be another form of the reference's.
    kRightElsewhere,  ///< As kCleared, but is_right_elsewhere() holds, so the error is real.
    kEndOfPass        ///< The error reaches the end of its pass through no call with a right result.
  };
  Reach reach_of(const JudgedPair& judged);

  /// Whether a wrong output is right in another step or in other elements, and so is the same quantity in both runs.
  [[nodiscard]] bool is_right_elsewhere(const JudgedPair& judged) const;

 private:
  struct Call {
    int parent = -1;
    std::vector<int> consumers;
    double ratio = -1;  // Of the call's worst output. Negative if none was compared.
    double error = 0;

    /// Whether the call's results are right although an input had the relative error `earlier`.
    [[nodiscard]] bool clears(double earlier) const;
  };
  using Graph = std::map<int, Call>;

  std::map<std::pair<const RankLog*, int>, Graph> graphs_;  // By log and iteration.
  const Comparison& comparison_;
  std::map<TensorPair::Series, int> last_right_iteration_;
};

/// When the output of an inner module is a fault although no model output and no gradient is wrong.
enum class InnerFaults : std::uint8_t {
  kNever,          ///< Two different programs may give one module's name to different things.
  kUnlessCleared,  ///< Unless a right result is computed from it.
  kAlways
};

/// The input or output at which the fault of an iteration began, or none if its forward pass is right.
JudgedPairs forward_origin(const JudgedPairs& iteration, InnerFaults inner, ErrorFlow& flow);

/// The wrong gradients that are not merely a consequence of others, earliest first. Gradients from before clipping are
/// preferred, since clipping changes or hides a factor.
JudgedPairs backward_origins(const JudgedPairs& iteration);

}  // namespace rankwise::check
