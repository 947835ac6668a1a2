#pragma once

#include <optional>

#include "tensor/diagnose/evidence.hpp"
#include "tensor/diagnose/region.hpp"

// The detectors of patterns in a difference. Each answers only if chance would hardly have left the same evidence. All
// but find_non_finite need every difference to be finite.
namespace rankwise::tensor {

std::optional<Pattern> find_non_finite(const Evidence& evidence);

/// Zeros on one side, where the other has none.
std::optional<Pattern> find_zeros(const Evidence& evidence, const Region& region);

/// A constant factor or offset. Where the two fit equally well, the cause is "values".
std::optional<Pattern> find_factor_or_offset(const Evidence& evidence);

/// The expected elements in other places: a transpose, or blocks that are swapped, rotated or repeated.
std::optional<Pattern> find_rearrangement(Evidence& evidence);

/// One side has fewer digits than the other, and the error is of the size that this explains.
std::optional<Pattern> find_lost_precision(const Evidence& evidence);

/// An error without structure, of the size of rounding in the dtype or in a narrower one.
std::optional<Pattern> find_rounding(const Evidence& evidence, const Region& region);

/// The first answer of the detectors above, apart from find_rounding, in the order in which they are reliable.
std::optional<Pattern> find_structure(Evidence& evidence, const Region& region);

}  // namespace rankwise::tensor
