#pragma once

#include <cstdint>

// The numbers that bound a recording and size its noise.
namespace rankwise::check::tuning {

/// Training passes recorded per module and iteration: room for gradient accumulation and pipeline microbatches.
inline constexpr int kMaxRecordedPasses = 64;
/// A program that calls one module this often without a step is stopped, since it may never take one.
inline constexpr int kMaxIdlePasses = 2048;
/// Batches recorded per process, or kMaxRecordedPasses for each step if that is more, so that a scan of the whole data
/// set does not fill the disk.
inline constexpr int kMaxBatches = 512;
/// Reads of a number at one place in one iteration: enough for one in each batch of a long evaluation.
inline constexpr int kMaxReads = 16384;
/// A tensor with this many elements is sketched. A small model's whole trace takes little room and needs no fetching,
/// so there the bound is higher.
inline constexpr std::int64_t kLeastSketched = std::int64_t{1} << 14;
inline constexpr std::int64_t kLeastSketchedInSmallModel = std::int64_t{1} << 20;
inline constexpr std::uintmax_t kMaxBytesOfSmallModel = std::uintmax_t{4} << 20U;
/// A sketch on a device works through this many elements at a time, which bounds its memory.
inline constexpr std::int64_t kElementsSketchedAtOnce = std::int64_t{1} << 22;
/// A sum of fewer squares rounds too little to matter.
inline constexpr std::int64_t kMinLongSumTerms = 1024;
/// A noise run moves a clipping norm by this share of its known error, which the margin makes eight times that error.
inline constexpr double kNormNoiseShare = 0.25;
/// Scales a norm to below any clipping limit. A power of two changes no rounding.
inline constexpr double kUnclippedNormFactor = 0x1p-30;

/// Streams get one of this many delays, which are multiples of at least this time.
inline constexpr int kStreamDelays = 4;
inline constexpr double kMinStreamDelaySeconds = 0.03;
/// Each switch of streams and each wait for the device costs a delay. After half of this time they get shorter, and
/// then they end.
inline constexpr double kMaxSecondsLostToDelays = 60;
/// Tensors that are copied on their device, so as not to wait for it, are read once they take up this much.
inline constexpr std::int64_t kMaxUnreadElements = std::int64_t{1} << 28;

}  // namespace rankwise::check::tuning
