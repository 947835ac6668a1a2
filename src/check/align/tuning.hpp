#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "tensor/distance.hpp"
#include "tensor/dtype.hpp"

// Every number that decides how runs are aligned and judged. bench/mutations.py measures a change to any of them.
namespace rankwise::check::tuning {

// ---- How many runs and steps

/// The largest of three distances is a stable enough measure of the noise, given the margin.
inline constexpr int kNoiseRuns = 3;
/// A pair of runs that are pushed opposite ways flips a branch on its edge about half of the time.
inline constexpr int kProbingPairs = 2;
/// A few numbers, or an error near the limit, fit a cause by chance, so such a finding is probed whatever its cause.
inline constexpr std::int64_t kFewElements = 16;
inline constexpr double kSlightError = 1e-4;
/// In unit roundoffs. Correct programs stay under a tenth of this, so above it the reference may differ from itself.
inline constexpr double kSuspectSensitivity = 2e4;
/// A rank's gradient can be several times the whole batch's, so the loss scale is capped this far below an overflow.
inline constexpr double kLossScaleRoom = 8;
/// Long enough for the start of a usual warm-up, and short enough that two correct runs do not drift apart.
inline constexpr int kMostSteps = 50;
/// Added when a rank waits for one that has been stopped: one step for its call to be met, and one for the effect.
inline constexpr int kStepsAfterWait = 2;

// ---- Limits

/// A noise run moves every value by a whole unit, which is more than rounding does. In 16 bits that is all there is,
/// since kernels add in float32. In 32 and 64 bits the order of a long sum matters as well.
inline double margin(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 4 : 32; }
/// A few runs say little about the spread of fewer numbers than this, so the margin grows with the root of the ratio.
inline constexpr double kEnoughElements = 32;
/// In unit roundoffs: an optimizer rounds a stored weight once more.
inline constexpr double kWeightFloor = 2;
/// A share of each step's change. A fused or compiled Adam takes 1 - 0.999 in float32, which is off by up to 6e-5.
inline constexpr double kChangeFloor = 1e-4;
/// Shorter sums round too little to matter.
inline constexpr std::int64_t kFewestInLongSum = 1024;
/// A noise run moves a clipping norm by this share of its known error, which the margin makes eight times that error.
inline constexpr double kNormNoiseShare = 0.25;
/// A wrong factor is an error along the reference. From this size on, rounding has next to none in that direction.
inline constexpr double kEnoughForFactor = 256;
/// The limit on that error is at least this share of the whole limit, and this many unit roundoffs.
inline constexpr double kFactorShare = 1.0 / 3;
inline constexpr double kFactorFloor = 4;
/// Adam moves the few elements whose gradient is near zero by a full step either way, and they may lie in one row.
inline constexpr double kUpdateRowShare = 0.5;
/// A copy or an average of trained weights may have their accepted error, and as much again of its own.
inline constexpr double kInheritedError = 2;
/// With a sensitivity beyond this, a gradient that is half of what it should be would pass.
inline constexpr double kCoarsestSensitivity = 0.5;
/// A gradient that is zero in theory has a limit far above the others. One this many times the median is listed as
/// unchecked, and does not count for the sensitivity.
inline constexpr double kOutlyingLimit = 8;

/// Relative tolerances for when no noise was measured: a few times the largest errors of the correct test programs.
inline double tolerance(tensor::DType precision) {
  return precision == tensor::DType::kBF16
             ? 0.15
             : (precision == tensor::DType::kF16 ? 0.05 : (precision == tensor::DType::kF64 ? 1e-9 : 1e-4));
}
/// Without noise, a gradient that is zero in theory is measured against this share of a typical one.
inline constexpr double kSmallGradient = 1.0 / 8;
/// Adam turns a relative error e of a gradient into wrong signs for about that share of its elements. The update is
/// then off by this multiple of the root of e, and at most by two steps.
inline constexpr double kSignFlipGrowth = 8;
inline constexpr double kOppositeSteps = 2;

/// The relative difference from which a gradient's element is more rounding than signal.
inline constexpr double kUnsureGradient = 0.1;
/// Opposite steps are two apart, and bias correction and the rounding of the weights add to that.
inline constexpr double kStepsApart = 4;

/// Whether a weight's `change` is more than rounding can make or withhold. A 32-bit weight must move by four times the
/// floor. A 16-bit one may never do that, so it must move as if 16 elements, or a quarter of them, had changed.
inline bool is_real_change(const tensor::Distance& change, tensor::DType dtype) {
  const double unit = kWeightFloor * tensor::unit_roundoff(dtype);
  const double share = tensor::size_of(dtype) > 2 ? 16 : std::min(0.25, 16 / static_cast<double>(change.count));
  return change.non_finite > 0 || change.error2 > share * unit * unit * change.expected2;
}

// ---- Finding the first fault

/// A tensor under this share of its limit is right. An error that has merely been diluted leaves it nearer.
inline constexpr double kClean = 0.5;
/// An activation that is off by this much of its norm, with right results after it, is another form of the same thing,
/// such as a shard's masked lookup.
inline constexpr double kGrossError = 0.3;
/// A smaller error has had no effect only if the next result is this many times nearer. Pooling dilutes by less.
inline constexpr double kMostDilution = 300;
/// Copies are partial sums only if their sum is this many times nearer to the reference than they are.
inline constexpr double kPartialSumGain = 5;
/// How near a rank's loss gradient must be to a natural multiple of the reference's.
inline double loss_tolerance(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.1 : 1e-3; }

// ---- Naming the cause

/// An explanation must leave at most this share of the error, and about the limit.
inline constexpr double kLeftByExplanation = 0.5;
/// Under --exact there is no limit, so it may leave this share of the norm.
inline constexpr double kLeftAtLeast = 1e-6;
/// The difference of two sums is only as exact as the distance kernel's float32 partial sums.
inline constexpr double kCancellation = 1e-5;
/// Error leaks between shards, so a rank with under this share of the worst one's is no culprit.
inline constexpr double kCulpritShare = 0.01;
/// A factor that leaves only this share of the error explains it, however far that is over the limit. The rest may be a
/// rounding to 16 bits inside a module.
inline constexpr double kNearlyAll = 0.05;
/// A shard under the limit has the others' factor if its own is nearer to that than this share of the way to 1.
inline constexpr double kSharedFactor = 0.1;
/// Fewer non-zero values fit a narrower dtype by chance.
inline constexpr std::int64_t kFewestForPrecision = 8;
/// In the narrower dtype's unit roundoffs: a larger error is not its rounding.
inline constexpr double kPrecisionError = 32;
/// Two factors within this share of each other are called the same.
inline constexpr double kSameFactor = 0.02;
/// Explaining a tensor reads it several times, and the rest of a long list seldom has a new cause.
inline constexpr size_t kMostExplained = 24;
/// The error is said to lie in some slices if they are under this share of all, and the others have this little of it.
inline constexpr double kMostSlicesNamed = 0.8;
inline constexpr double kErrorOutside = 0.05;

// ---- Aligning parameters

/// Hashing the slices of a longer dimension would take more memory than the tensor.
inline constexpr std::int64_t kLongestDimension = std::int64_t{1} << 22;
/// Single values are found by chance, so a vector that is found in more runs than this has not been found.
inline constexpr size_t kMostRunsInVector = 16;
/// The cosine from which two gradients are those of one parameter.
inline constexpr double kLikeGradient = 0.9;
/// A gate that starts at zero leaves a gradient zero for a step or two.
inline constexpr int kRoundsSearched = 4;
/// Long enough to be unique in bfloat16, whose single values repeat.
inline constexpr std::int64_t kFlatWindow = 8;
/// Each failed search of a flat buffer reads the whole model, and after several the runs have little in common.
inline constexpr int kMostFlatMisses = 8;

// ---- Aligning samples and activations

/// The elements on which a cut is tried. Unrelated values agree on so many with negligible probability.
inline constexpr int kProbes = 96;
/// On fewer elements than this, values that are merely alike prove nothing.
inline constexpr std::int64_t kFewestForProof = 24;
/// Bounds the time for a tensor that is cut along many dimensions.
inline constexpr size_t kMostTrials = 4096;
/// Relative errors. Below the first the values are the same, rounding in bfloat16 included; below the second, related.
inline constexpr double kSameValues = 0.1;
inline constexpr double kRelatedValues = 0.5;
/// A cut is proved by its values only if every other leaves this many times its error.
inline constexpr double kLeadOfProof = 3;
/// More parts than this make too many cuts to try.
inline constexpr std::int64_t kMostParts = 128;
/// Bounds the search among equal slices, such as padding.
inline constexpr size_t kMostTies = 256;
/// Slices that differ by rounding are compared on this many elements, if they have the fewest and are not too many.
inline constexpr std::int64_t kSliceElements = 48;
inline constexpr std::int64_t kShortestSlice = 4;
inline constexpr std::int64_t kMostSlicePairs = std::int64_t{1} << 23;
/// The squared distance to the nearest slice, over that to the next and over its own size. Short ones meet by chance.
inline double nearest_share(std::int64_t elements) { return elements < 16 ? 0.002 : 0.1; }
/// A stage's first calls may not depend on the samples, as a position embedding does not.
inline constexpr size_t kCallsTried = 3;

/// Gradients that are clipped in every step keep their norm this closely, in bfloat16 too. Others seldom do.
inline constexpr double kClippedNormSpread = 0.01;
/// Takes any gradient below its clipping limit. A power of two changes no rounding.
inline constexpr double kSmallLossFactor = 0x1p-24;

}  // namespace rankwise::check::tuning
