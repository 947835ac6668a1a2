#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "base/descriptor.hpp"
#include "check/steps/history.hpp"

// A watched rank's latest records. They fill numbered files, of which the last two are kept.
namespace rankwise::check {

/// A rank of the `job`-th group of `world` ranks that a program has started.
struct WatchedRankId {
  int world = 1;
  int job = 0;
  int rank = 0;

  /// The id in the name of a rank's file, if it is one.
  static std::optional<WatchedRankId> of(const std::filesystem::path& file);
  [[nodiscard]] std::string stem() const;
  auto operator<=>(const WatchedRankId&) const = default;
};

/// Throws Error if it cannot write.
class StepLog {
 public:
  StepLog(std::filesystem::path folder, int rank, int world);
  void append(const StepRecord& record);

 private:
  [[nodiscard]] std::filesystem::path file_of(std::int64_t number) const;

  std::filesystem::path folder_;
  WatchedRankId id_;
  HistoryWriter history_;
  base::Descriptor file_;
  std::int64_t number_ = -1;
  size_t bytes_ = 0;
  int records_ = 0;
};

class StepLogReader {
 public:
  /// Visits some of the records that are new in `folders`, each rank's in order. Returns whether there were any.
  bool read(const std::vector<std::filesystem::path>& folders,
            const std::function<void(const WatchedRankId&, StepRecord)>& visit);

 private:
  struct Position {
    std::int64_t number = 0;
    std::uintmax_t offset = 0;
  };
  std::map<WatchedRankId, Position> positions_;
};

}  // namespace rankwise::check
