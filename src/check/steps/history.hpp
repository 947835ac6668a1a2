#pragma once

#include <filesystem>
#include <map>

#include "base/descriptor.hpp"
#include "check/steps/step_record.hpp"
#include "report/report.hpp"

// Two bytes of each tensor's digest in each step of a watched rank, by which two jobs can be compared. When the file is
// full, every second step is dropped from it, and from those to come.
namespace rankwise::check {

inline constexpr const char* kHistoryExtension = ".history";

/// A phase `init` stands for a weight as the step found it.
using HistoryName = std::pair<report::Phase, std::string>;

struct HistoryStep {
  std::string optimizer;
  std::int64_t step = 0;
  std::vector<std::uint32_t> names;  ///< Into History::names, in the order of execution.
  std::vector<std::uint16_t> digests;
};

struct History {
  std::vector<HistoryName> names;
  std::vector<HistoryStep> steps;
};

/// Throws Error if the file is damaged.
History read_history(const std::filesystem::path& file);

/// Throws Error if it cannot write.
class HistoryWriter {
 public:
  static constexpr size_t kMostBytes = size_t{16} << 20U;

  /// `file` must be empty.
  explicit HistoryWriter(std::filesystem::path file, size_t most_bytes = kMostBytes);
  void append(const StepRecord& record);

 private:
  std::string encode(const HistoryStep& step);
  void thin_out();
  void open();

  std::filesystem::path path_;
  size_t most_bytes_;
  base::Descriptor file_;
  size_t bytes_ = 0;
  std::int64_t stride_ = 1;
  std::map<HistoryName, std::uint32_t> numbers_;
  std::vector<HistoryName> unwritten_names_;
  std::map<std::string, std::vector<std::uint32_t>> last_names_;  // By optimizer.
};

}  // namespace rankwise::check
