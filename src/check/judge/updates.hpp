#pragma once

#include "check/judge/comparison.hpp"

namespace rankwise::check {

/// The norm of an update's error, without the elements whose gradients were too near zero to have a sure sign.
///
/// Adam moves such an element a full step either way. In a small tensor there may be just one, which a few noise runs
/// can all miss. The gradients themselves must have been found right.
double error_beside_sign_flips(const Comparison& comparison, const Target& update);

}  // namespace rankwise::check
