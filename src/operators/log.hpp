#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>

#include "base/descriptor.hpp"
#include "report/report.hpp"

// The file in which each process tells the command what it found out about its operators.
namespace rankwise::operators {

/// An operator's counts so far, in one process.
struct Tally {
  report::OperatorRow row;
  std::string why_unchecked{};  ///< The reason for the latest call that could not be judged.
  std::string allowance{};      ///< A lower precision that the program allowed it, such as "TF32".
};

/// The first wrong or unrepeatable call of an operator.
struct Fault {
  report::Finding finding;
  bool is_warning = false;
  double time = 0;
  std::string reproducer{};  ///< A folder, or empty.
};

/// Fills in the finding of a fault whose diagnosis was cut short, for the reason `why`.
void describe_briefly(const std::string& name, bool is_warning, const std::string& why, report::Finding& finding);

/// The result of one operator in the traced step, as sums over its finite elements.
struct TracedResult {
  std::string name;
  std::string module;
  std::string source;
  int pass = 0;               ///< The number of the outermost module's call.
  std::vector<int> inputs{};  ///< The earlier results of this process that it reads, by their number.
  double count = 0;
  double non_finite = 0;
  double sum = 0;
  double magnitudes = 0;
  double squares = 0;
  double fourth_powers = 0;
  double unit = 0;  ///< The unit roundoff of its dtype.
};

/// Appends to a file of this process's own. Not thread-safe. Throws Error.
class LogWriter {
 public:
  explicit LogWriter(const std::filesystem::path& folder);

  /// Replaces any earlier tally of that operator.
  void add(const Tally& tally) const;
  void add(const Fault& fault) const;
  void add(const TracedResult& result) const;

  /// A path beside the log, which no other process uses.
  [[nodiscard]] std::filesystem::path own_path(const std::string& suffix) const { return stem_ + suffix; }

 private:
  void write(const char* kind, nlohmann::json fields) const;

  std::string stem_;
  base::Descriptor file_;
};

struct ProcessLog {
  std::map<std::string, Tally> tallies;
  std::vector<Fault> faults;
  std::vector<TracedResult> results;
};

/// Empty if there is no such folder. Throws an Error that names a damaged file.
std::vector<ProcessLog> read_logs(const std::filesystem::path& folder);

/// One fault for each operator, with all the ranks that have it, the earliest first. It includes any that a process
/// counted and did not live to describe.
std::vector<Fault> merge_faults(const std::vector<ProcessLog>& logs);

}  // namespace rankwise::operators
