#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"
#include "process/outer_launcher.hpp"

// The folder that `record --watch` and `run --out` keep: a manifest, and subfolders of evidence. See docs/formats.md.
namespace rankwise::failure {

/// What the process that started a rank knows of it.
struct RankRecord {
  process::LaunchedAs launched{};
  double started = 0;
  double seen = 0;    ///< When this was written, which while the rank runs is every few seconds.
  bool hung = false;  ///< The launcher ended the job for making no progress.
  std::int64_t peak_memory = 0;
  /// From its end and its output alone. Python's evidence and the calls are in files of their own.
  RankStatus story{};
  std::filesystem::path folder{};  ///< The subfolder that holds those files and this record.
};

/// Creates `folder` with its manifest, unless it has one. Any number of hosts may do so at once. Throws Error if it
/// holds something else.
void begin_evidence(const std::filesystem::path& folder);

/// Writes the manifest, whatever else the folder holds.
void write_evidence_manifest(const std::filesystem::path& folder);

/// Whether `path` has the manifest of such a folder. Throws Error if that is damaged or of a later version.
bool is_evidence_folder(const std::filesystem::path& path);

/// Replaces the rank's record in one step, so that a reader never sees a part of it.
void write_rank_record(const RankRecord& record);

/// Throws an Error that names a damaged file.
std::vector<RankRecord> read_rank_records(const std::filesystem::path& folder);

/// Sorts records into the launches that they are of, oldest first: restarts, and other jobs that had the same folder.
/// Each launch is in the order of its ranks. Of copies of one record, the latest is kept.
std::vector<std::vector<RankRecord>> launches_among(std::vector<RankRecord> records);

}  // namespace rankwise::failure
