#pragma once

#include <chrono>
#include <string>

#include "report/report.hpp"

namespace rankwise::cli {

/// Where a command's report goes besides the terminal.
struct Outputs {
  std::string json;  ///< "-" is standard output, and then the text goes to standard error.
  std::string html;

  /// Throws Error now if a file could not be written later, is one of `inputs`, or holds anything but a report.
  void require_writable(const std::vector<std::string>& inputs) const;
  void write_files(const report::Report& report) const;
  void write(const report::Report& report) const;
};

/// One line on standard error that is rewritten in place. Silent unless that is a terminal.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine() { clear(); }
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void show(const std::string& activity);
  void clear();

 private:
  bool is_terminal_;
  bool is_shown_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

void print_error(const std::string& message);

}  // namespace rankwise::cli
