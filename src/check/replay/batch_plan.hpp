#pragma once

#include "check/replay/plan.hpp"

// Which of the ranks' batches each batch of the reference is joined from.
namespace rankwise::check {

/// How the ranks' loaders compare with the reference's.
struct LoaderSummary {
  bool is_partition = true;    ///< No DistributedSampler leaves a part unread, or shuffles in a way of its own.
  bool has_more_rows = false;  ///< Some loader gives the ranks more samples in a step than the reference.
  bool has_equal_rows = false;
  bool is_augmented = false;  ///< With equal rows: the ranks' samples are their own, or drawn anew by each.
  bool is_reordered = false;  ///< With equal rows: each has its own block of the reference's epoch, or of a stream.
  bool is_padded = false;     ///< A sampler has repeated or dropped the last samples of a training epoch.
  bool is_ragged = false;     ///< The ranks' batches differ in shape.
};

/// The reference takes `turns` passes for each of a rank's.
LoaderSummary summarise_loaders(const Comparison& comparison, int turns);

/// For each rank of the reference and each batch id, the files to join, or null for the end of an epoch. An
/// evaluation's results may be saved, so its batches also say whether one process's `order` can be restored.
/// Null if the ranks' batches do not divide evenly among the reference's.
nlohmann::json plan_batches(const Comparison& comparison, int turns, Takes takes);

/// Schedules follow len(loader), so the reference is given the joined length. A loader is known by its own length,
/// since it has no name until it is read.
nlohmann::json plan_lengths(const Comparison& comparison, int turns);

}  // namespace rankwise::check
