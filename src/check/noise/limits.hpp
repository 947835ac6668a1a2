#pragma once

#include "check/align/comparison.hpp"
#include "check/noise/noise.hpp"

// How far each tensor may be from the reference's and still be right.
namespace rankwise::check {

/// Absolute norms of an error.
struct Limit {
  double noise = 0;  ///< The measured noise, or 0.
  double whole = 0;
  double row = 0;    ///< For any one row, since a few wrong rows are diluted in the whole.
  double along = 0;  ///< For the part of the error that is a multiple of the reference.

  /// Above 1 if `distance`, which covers `fraction` of the tensor, is over the limit.
  [[nodiscard]] double ratio(const tensor::Distance& distance, double fraction = 1) const;
};

/// One limit for each pair of `comparison`: a multiple of its noise, or a fixed tolerance where none was measured.
std::vector<Limit> limits_of(const Comparison& comparison, const Noise& noise);
/// The same for its `state`.
std::vector<Limit> limits_of_state(const Comparison& comparison, const Noise& noise);

}  // namespace rankwise::check
