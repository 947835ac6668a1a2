#pragma once

#include <chrono>
#include <string>

#include "report/report.hpp"

// Everything that the command writes: reports, progress and errors.
namespace rankwise::cli {

/// Where a command's report goes besides the terminal.
struct Outputs {
  std::string json;  ///< "-" is standard output, and then the text goes to standard error.
  std::string html;
  std::string junit;
  bool strict = false;

  /// Called before the command runs. Throws Error if a report file is not writable, is one of `inputs`, or holds
  /// anything but an earlier report.
  void require_writable(const std::vector<std::string>& inputs) const;
  void write_files(const report::Report& report) const;
  /// Prints the text report, then writes the files.
  void write(const report::Report& report) const;
  /// The same for a report that another host has made, and of which this one writes only the JSON.
  void write(const std::string& text, const std::string& json_text) const;

 private:
  [[nodiscard]] int text_stream() const;
  void print(const std::string& text) const;
};

/// One line on standard error that is rewritten in place. Silent unless that is a terminal.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void show(const std::string& activity);

 private:
  bool is_terminal_;
  bool is_shown_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

void print_error(const std::string& message);

}  // namespace rankwise::cli
