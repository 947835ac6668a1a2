#pragma once

#include <cstdint>
#include <filesystem>

#include "failure/blame/rank_status.hpp"
#include "process/outer_launcher.hpp"

// The folder that `record --watch` and `run --out` keep: a manifest, and subfolders of evidence. See
// docs/reference/formats.md.
namespace rankwise::failure {

/// What the process that started a rank knows of it.
struct RankRecord {
  process::LaunchedAs launched{};
  double started = 0;
  double seen = 0;    ///< When the record was written: every few seconds while the rank runs.
  bool hung = false;  ///< The launcher ended the job for making no progress.
  std::int64_t peak_memory = 0;
  /// From the rank's exit and output alone. Python's evidence and the call logs are in other files.
  RankStatus status{};
  std::filesystem::path folder{};  ///< The subfolder that holds this record and those files.
};

/// Creates `folder` with its manifest, unless it has one. Any number of hosts may do so at once. Throws Error if it
/// holds something else.
void begin_evidence(const std::filesystem::path& folder);

/// Writes the manifest, whatever else the folder holds.
void write_evidence_manifest(const std::filesystem::path& folder);

/// Whether `path` has the manifest of an evidence folder. Throws Error if the manifest is damaged or of a later
/// version.
bool is_evidence_folder(const std::filesystem::path& path);

/// Replaces the rank's record atomically.
void write_rank_record(const RankRecord& record);

/// The records in all subfolders. Throws an Error that names a damaged file.
std::vector<RankRecord> read_rank_records(const std::filesystem::path& folder);

/// Groups records by launch, oldest first: a folder may hold restarts and other jobs. Each launch is sorted by rank. Of
/// several copies of one record, the latest is kept.
std::vector<std::vector<RankRecord>> launches_among(std::vector<RankRecord> records);

}  // namespace rankwise::failure
