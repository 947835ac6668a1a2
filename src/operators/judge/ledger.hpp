#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <unordered_map>

#include "operators/log.hpp"

namespace rankwise::operators {

/// One process's counts, and its choice of the calls to judge. Thread-safe. Throws Error if it cannot write its log.
class Ledger {
 public:
  explicit Ledger(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Counts a call with this signature, and returns its number from 1. It is 0 once the signature has been closed.
  std::int64_t count(const std::string& name, std::uint64_t signature);
  /// No further call with this signature will be judged.
  void close(std::uint64_t signature);
  void update(const std::string& name, const std::function<void(Tally&)>& change);

  /// True for the first fault of an operator, and for its first warning.
  bool is_first(const std::string& name, bool is_warning);
  /// A new path beside the log.
  std::filesystem::path new_folder();
  void add(const Fault& fault);
  void add(const TracedResult& result);
  void flush();

 private:
  LogWriter& log();
  Tally& changed_tally(const std::string& name);
  void write_tallies();

  std::mutex mutex_;
  std::filesystem::path folder_;
  std::optional<LogWriter> log_;  // Opened late, since most of a job's processes call no operator.
  std::unordered_map<std::uint64_t, std::int64_t> calls_;
  std::unordered_map<std::string, Tally> tallies_;
  std::set<const Tally*> unwritten_;
  std::set<std::pair<std::string, bool>> reported_;
  double written_at_ = 0;
  int folders_ = 0;
};

}  // namespace rankwise::operators
