#pragma once

#include <vector>

#include "check/judge/noise.hpp"

namespace rankwise::check {

/// A target with its limit applied.
struct Judged {
  const Target* target = nullptr;
  Limit limit;
  double ratio = 0;         ///< Above 1 when it is wrong.
  bool is_partial = false;  ///< The copies are wrong one by one, and right added up.
  /// A wrong output that is right in another step, or for other elements. It is the same quantity in both runs.
  bool is_right_elsewhere = false;

  [[nodiscard]] bool is_wrong() const { return ratio > 1; }
};

using Round = std::vector<const Judged*>;

/// Sets `is_right_elsewhere`.
void mark_right_elsewhere(std::vector<Judged>& all);

/// When an inner activation may raise the alarm by itself.
enum class InnerAlarm : std::uint8_t {
  kNever,          ///< Two programs may give one module's name to different things.
  kUnlessCleared,  ///< Unless a right result that is computed from it shows that its difference has no effect.
  kAlways
};

/// The inputs or outputs at which the fault of a round began: one, or none if its forward pass is right.
Round forward_origin(const Round& round, InnerAlarm inner);

/// The wrong gradients of a round that are not just others' consequence, earliest first. Those from before clipping
/// come first, since clipping changes or hides a factor.
Round backward_origins(const Round& round);

/// Whether a round has gradients and they are all right.
bool gradients_are_right(const Round& round);

}  // namespace rankwise::check
