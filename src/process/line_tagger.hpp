#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace rankwise::process {

/// Turns one stream of one rank into whole lines that begin with "[rank2]: ", in bounded memory.
///
/// Text that ends in a carriage return is one state of a progress bar. At most one state a second becomes a line, and
/// the final state always does.
class LineTagger {
 public:
  static constexpr size_t kLongestLine = size_t{1} << 20;  ///< A longer line is passed on in pieces.

  explicit LineTagger(int rank);

  /// Appends the lines that `bytes` complete to `lines`. `now` is in seconds.
  void feed(std::string_view bytes, double now, std::string& lines);

  /// Appends the unfinished line, if there is one.
  void finish(std::string& lines);

  /// The line that is still being written.
  [[nodiscard]] const std::string& unfinished() const { return partial_.empty() ? bar_ : partial_; }

 private:
  void emit(std::string_view line, std::string& lines) const;
  void end_line(std::string_view rest, std::string& lines);
  void end_state(std::string_view rest, double now, std::string& lines);

  std::string tag_;
  std::string partial_;
  std::string bar_;  // The progress bar's latest state, unless it has been shown.
  bool is_in_bar_ = false;
  double next_state_ = 0;
};

}  // namespace rankwise::process
