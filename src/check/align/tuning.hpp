#pragma once

#include <cstddef>
#include <cstdint>

#include "check/trace/weight_change.hpp"

// The numbers that decide how runs are aligned and judged. bench/mutations.py measures a change to any but the rules'.
namespace rankwise::check::tuning {

// ---- How many runs and steps

/// The largest of three distances is a stable enough measure of the noise, given the margin.
inline constexpr int kNoiseRuns = 3;
/// The second and third only raise limits, and never by this factor unless a value jumps.
inline constexpr double kNearMiss = 100;
/// They seldom do so by more than this.
inline constexpr double kSpreadOfNoise = 3;
/// The bytes that a repeat stores whole: to explain a verdict besides its first suspect, and to reach one.
inline constexpr std::uintmax_t kBytesFetchedToExplain = std::uintmax_t{32} << 20U;
inline constexpr std::uintmax_t kBytesFetchedToDecide = std::uintmax_t{4} << 30U;
/// Whole tensors may show another suspect, or that other sketches cannot be aligned.
inline constexpr int kFetches = 3;
/// The steps whose losses are weighted anew after a `weighting` mismatch. Each takes a run of the ranks.
inline constexpr int kReweightedSteps = 3;
/// Two runs that are perturbed in opposite directions flip a borderline ReLU or router about half of the time.
inline constexpr int kProbingPairs = 2;
/// A tiny tensor, or a tiny error, fits a cause by chance, so such a finding is probed whatever its cause.
inline constexpr std::int64_t kFewElements = 16;
inline constexpr double kSlightError = 1e-4;
/// A sensitivity, in unit roundoffs, above which the reference may differ from itself. Correct programs stay under a
/// tenth of it.
inline constexpr double kSuspectSensitivity = 2e4;
/// The relative error that sums in no fixed order can cause, once they flip roundings to TF32 or float16: ten of those.
inline constexpr double kMagnifiedReordering = 5e-3;
/// A rank's gradient can be several times the whole batch's, so the loss scale is capped this far below an overflow.
inline constexpr double kLossScaleHeadroom = 8;
/// Long enough for the start of a usual warm-up, and short enough that two correct runs do not drift apart.
inline constexpr int kMaxSteps = 50;
/// Each added step costs as much again in every run, so beyond kStepsWithoutRestart a trace may grow only to this size.
inline constexpr std::uintmax_t kBytesOfAddedSteps = std::uintmax_t{128} << 20U;
/// Steps added when a rank waits for a stopped one: one for its collective to complete, and one for the effect.
inline constexpr int kStepsAfterWait = 2;

/// Two correct runs drift apart, so beyond this many steps the reference takes the ranks' weights after each.
inline constexpr int kStepsWithoutRestart = 8;
/// Steps that the check has added itself are restarted only if drift has made the sensitivity this coarse.
inline double drifted_sensitivity(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.3 : 0.01; }
/// Each test of whether training reads a buffer costs a run.
inline constexpr int kBufferTests = 4;
/// A program may save its best weights before the checkpoint that it resumes from.
inline constexpr int kCheckpointsTried = 3;

// ---- Limits

/// A limit is this multiple of the noise. A noise run moves every value by a whole unit, which bounds the rounding in
/// 16 bits, where kernels add in float32. In 32 and 64 bits the order of a long sum adds more.
inline double margin(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 4 : 32; }
/// Three runs measure the noise of a smaller tensor poorly, so its margin grows with the root of the ratio.
inline constexpr double kMinElementsForMargin = 32;
/// The least limit on an update, relative to its change. A fused Adam's 1 - 0.999 in float32 is off by up to 6e-5.
inline constexpr double kChangeFloor = 1e-4;
/// A wrong factor is an error along the reference. From this size on, rounding has next to none in that direction.
inline constexpr double kMinElementsForFactor = 256;
/// The limit along the reference is at least this fraction of the whole limit, and this many unit roundoffs.
inline constexpr double kFactorFraction = 1.0 / 3;
inline constexpr double kFactorFloor = 4;
/// The least row limit of an update, over its whole limit: all the elements whose sign Adam flips may lie in one row.
inline constexpr double kUpdateRowFraction = 0.5;
/// A copy or an average of trained weights may have their accepted error, and as much again of its own.
inline constexpr double kInheritedError = 2;
/// State is computed from gradients and weights that may each be just under their limits, and squares them.
inline constexpr double kStateMargin = 4;
/// Learning rates may be computed from tensors. If an update is wrong, a far smaller difference explains it.
inline constexpr double kRateTolerance = 1e-3;
inline constexpr double kFineRateTolerance = 1e-5;
/// How far a statistic of a small batch may be from that of all ranks' samples.
inline constexpr double kOwnStatisticError = 0.25;
/// A number that changes by more than this in a repeat is taken for a time.
inline double unsteady_number(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.05 : 1e-3; }
/// A number that is taken for a time in one of this many first steps that read it is a time in all.
inline constexpr int kReadsThatShowATime = 3;
/// Reads in one line and step that are matched whatever their order, as a logger's are.
inline constexpr size_t kMaxReorderedReads = 256;
/// Printed numbers are grouped by this many letters before them. The first few of a group are compared, to this
/// relative error beyond their last digit.
inline constexpr size_t kLabelLength = 12;
inline constexpr size_t kPrintedNumbersCompared = 8;
inline constexpr double kPrintedError = 1e-4;
/// A number that the program reads is often a long sum, which each rank adds up in another order.
inline double number_tolerance(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.02 : 1e-4; }
/// Two runs of the same ranks differ only where a kernel adds in another order, which stays below this.
inline double change_limit(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.02 : 1e-4; }
/// In later steps that grows, so a change must also be this many times the difference from a plain repeat.
inline constexpr double kChangeOverRepeat = 20;
/// With a sensitivity beyond this, a gradient that is half of what it should be would pass.
inline constexpr double kMaxSensitivity = 0.5;
/// A gradient that is zero in theory has a limit far above the others. A limit of this many times the median is listed
/// as unchecked, and does not count for the sensitivity.
inline constexpr double kOutlyingLimit = 8;

/// Relative tolerances for when no noise was measured: a few times the largest errors of the correct test programs.
inline double tolerance(tensor::DType precision) {
  using enum tensor::DType;
  return precision == kBF16 ? 0.15 : (precision == kF16 ? 0.05 : (precision == kF64 ? 1e-9 : 1e-4));
}
/// Without noise, a gradient that is zero in theory is measured against this fraction of a typical gradient.
inline constexpr double kSmallGradient = 1.0 / 8;
/// Adam turns a relative error e of a gradient into wrong signs for about that fraction of its elements. The update is
/// then off by this multiple of the root of e, and at most by two steps.
inline constexpr double kSignFlipGrowth = 8;
inline constexpr double kOppositeSteps = 2;

/// The relative difference from which a gradient's element is more rounding than signal.
inline constexpr double kUncertainGradient = 0.1;
/// The most steps by which a flipped sign moves a weight: two, plus bias correction and the weights' rounding.
inline constexpr double kStepsApart = 4;

// ---- Finding the first fault

/// A tensor under this fraction of its limit is clearly right. A diluted error leaves a tensor nearer to its limit.
inline constexpr double kClearlyRight = 0.5;
/// An activation with this relative error and right results after it is the same quantity in another form, such as a
/// shard's masked lookup.
inline constexpr double kLargeError = 0.3;
/// An error below kLargeError is harmless only if the next result's is this many times smaller. Pooling dilutes less.
inline constexpr double kMaxDilution = 300;
/// Copies are partial sums only if their sum is this many times nearer to the reference than they are.
inline constexpr double kPartialSumGain = 5;
/// How near the gradient of a rank's loss must be to the reference's, or to that of a mean over the rank's samples.
inline double loss_tolerance(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.1 : 1e-3; }

/// A factor is fitted to all elements, so it is far more certain than each of them.
inline double factor_tolerance(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.01 : 1e-3; }

// ---- Naming the cause

/// Error leaks between shards, so a rank with under this fraction of the worst rank's error is no culprit.
inline constexpr double kCulpritFraction = 0.01;
/// A shard under its limit shares the others' factor if its own is within this fraction of that factor's gap to 1.
inline constexpr double kSharedFactor = 0.1;
/// Two factors within this fraction of each other count as equal.
inline constexpr double kSameFactor = 0.02;
/// Classifying a tensor reads it several times, and the rest of a long list seldom has a new cause.
inline constexpr size_t kMaxExplained = 24;

// ---- Aligning parameters

/// Hashing the slices of a longer dimension would take more memory than the tensor.
inline constexpr std::int64_t kMaxHashedDimension = std::int64_t{1} << 22;
/// Single values match by chance, so a vector that matches in more separate runs than this counts as unmatched.
inline constexpr size_t kMaxRunsInVector = 16;
/// The cosine from which two gradients are those of one parameter.
inline constexpr double kMinGradientCosine = 0.9;
/// A gate that starts at zero leaves a gradient zero for a step or two.
inline constexpr int kIterationsSearched = 4;
/// The elements by which a flat buffer is searched: enough to be unique in bfloat16, whose single values repeat.
inline constexpr std::int64_t kFlatWindow = 8;
/// Each failed search of a flat buffer reads the whole model, and after several the runs have little in common.
inline constexpr int kMaxFlatMisses = 8;

// ---- Aligning samples and activations

/// The elements on which a split is scored. Unrelated values agree on so many with negligible probability.
inline constexpr int kProbes = 96;
/// Similar values on fewer elements than this do not prove an alignment.
inline constexpr std::int64_t kMinElementsForProof = 24;
/// Bounds the time for a tensor that is split along many dimensions.
inline constexpr size_t kMaxTrials = 4096;
/// Relative errors below which two tensors count as equal (rounding in bfloat16 included) and as related.
inline constexpr double kSameValues = 0.1;
inline constexpr double kRelatedValues = 0.5;
/// A split is proved by its values only if every other split leaves this many times its error.
inline constexpr double kProofRatio = 3;
/// A dimension in more parts than this has too many splits to try.
inline constexpr std::int64_t kMaxParts = 128;
/// Bounds the search among equal slices, such as padding.
inline constexpr size_t kMaxTies = 256;
/// Slices that differ by rounding are matched on this many elements. Very short or very many slices are not matched.
inline constexpr std::int64_t kSliceElements = 48;
inline constexpr std::int64_t kMinSliceElements = 4;
inline constexpr std::int64_t kMaxSlicePairs = std::int64_t{1} << 23;
/// The most that the squared distance to the nearest slice may be, over that to the second nearest and over the slice's
/// own squared norm. Short slices are near by chance, so their bound is tighter.
inline double nearest_slice_ratio(std::int64_t elements) { return elements < 16 ? 0.002 : 0.1; }
/// The calls of a pipeline stage that are searched for samples. The first may have none, as in a position embedding.
inline constexpr size_t kCallsTried = 3;

// ---- Initial weights that the reference takes from the ranks

/// Random weights have another spread if their root mean square is off by this fraction, and by this many of its
/// standard errors.
inline constexpr double kOtherSpread = 0.15;
inline constexpr double kSpreadErrors = 6;

// ---- Rules

/// The relative error from which a rule is broken. Rounding gives 1e-7, a reduction in bfloat16 2e-3, and faults 0.3.
inline double rule_limit(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.05 : 0.01; }
/// A recomputation may use other kernels, but the same inputs.
inline double recomputation_limit(tensor::DType precision) { return tensor::size_of(precision) == 2 ? 0.02 : 1e-4; }
/// A gradient below this fraction of the median one may be zero in theory, and rightly move nothing.
inline constexpr double kNegligibleGradient = 1e-3;
/// A multiple counts as N or 1/N within this fraction, which leaves room for ranks with unequal numbers of tokens.
inline constexpr double kNearFactor = 0.1;
/// Data may hold equal samples. Ranks overlap only if they share this many times more than either repeats by itself.
inline constexpr std::int64_t kOverlapOverRepeats = 4;
/// Fewer samples than this, or than this fraction of those that were looked at, show no fault in the data.
inline constexpr std::int64_t kMinFaultySamples = 4;
inline constexpr double kFaultyFraction = 0.25;

// ---- Clipping that the recorder cannot see

/// Gradients that are clipped in every step keep their norm this closely, in bfloat16 too. Others seldom do.
inline constexpr double kClippedNormSpread = 0.01;
/// A loss factor that takes any gradient below its clipping limit. A power of two changes no rounding.
inline constexpr double kSmallLossFactor = 0x1p-24;

}  // namespace rankwise::check::tuning
