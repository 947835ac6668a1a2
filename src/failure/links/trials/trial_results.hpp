#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

// One rank's results, written as a line of JSON for each event, so that they can be read up to the moment the rank
// died.
namespace rankwise::failure {

struct RankIdentity {
  int world = 0;
  std::string backend{};
  std::string host{};
  std::string device{};
  std::string cpus{};  ///< The affinity, as "0-3,8".
};

/// Wrong elements in one part of a rank's memory.
struct Damage {
  enum class Kind : std::uint8_t {
    kData,
    kOutside,  ///< Memory before, behind or between a tensor's elements was written.
    kInput,    ///< A tensor that is only to be read was changed.
    kEarly     ///< A barrier let the rank through before the last one had come.
  };

  Kind kind = Kind::kData;
  int sender = -1;  ///< -1 unless the data comes from one rank.
  std::int64_t wrong = 0;
  std::int64_t elements = 0;
  std::int64_t first = 0;
  /// The first wrong element's bits, in hexadecimal.
  std::string expected{};
  std::string actual{};
};

struct TrialOutcome {
  enum class Kind : std::uint8_t {
    kDone,
    kRefused,  ///< The backend raised an error of its own.
    kLostPeer,
    kTimedOut,
    kStuck  ///< The call outlasted the timeout, and the rank ended itself.
  };

  Kind kind = Kind::kDone;
  std::string error{};
  std::vector<Damage> damage{};
  /// Set by the sender of a timed trial.
  double latency_seconds = 0;
  double bytes_per_second = 0;
};

struct RankResults {
  RankIdentity identity{};
  /// By index in the list of trials. Lacks the trials in which the rank had no part, and those that were skipped.
  std::map<size_t, TrialOutcome> outcomes{};
  std::optional<size_t> unfinished{};  ///< The trial that the rank entered and never left.
  bool complete = false;
};

std::string identity_line(const RankIdentity& identity);
std::string begin_line(size_t trial);
std::string outcome_line(size_t trial, const TrialOutcome& outcome);
std::string end_line();

std::filesystem::path results_path(const std::filesystem::path& folder, int rank);

/// A missing file gives empty results, and an incomplete last line is ignored.
RankResults read_results(const std::filesystem::path& file);

}  // namespace rankwise::failure
