#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "failure/logs/log_reader.hpp"
#include "failure/logs/plain_text.hpp"

namespace rankwise::failure {

/// Cuts one stream of text into the lines that a LogSink takes. How the text comes in pieces makes no difference.
///
/// Nothing is overwritten as it would be on a terminal. What a carriage return sets apart, and what follows a progress
/// bar, is a line of its own with the same number. Only redrawn bars are left out.
class LineSplitter {
 public:
  /// Of a longer line, the beginning and the end are kept.
  static constexpr size_t kLongestLine = size_t{32} << 10U;

  /// `returns_end_lines`: a carriage return counts as a newline.
  explicit LineSplitter(LogSink& sink, bool returns_end_lines = false)
      : sink_(sink), returns_end_lines_(returns_end_lines) {}

  void feed(std::string_view text);
  /// Gives the last line. Returns whether it was unfinished.
  bool finish();

 private:
  void hold(std::string_view text);
  void release_held();
  void take_part(std::string_view raw);
  void give(std::string_view text);
  void end_part(char terminator);

  LogSink& sink_;
  bool returns_end_lines_;
  std::int64_t number_ = 1;
  bool after_return_ = false;  ///< This line has had a carriage return.
  bool has_text_ = false;      ///< This line has had more than spaces and colours.
  bool shortened_ = false;
  char last_terminator_ = '\n';
  std::string held_;  ///< The raw beginning of a part that the next piece continues.
  PlainText plain_;
  std::string labels_;  ///< What a launcher or CI put before this line's first bar. It holds for the whole line.
  std::string labelled_;
  std::string last_bar_title_;
};

/// Whether text that begins so ends its lines with carriage returns alone, as against redrawing one line.
bool ends_lines_with_returns(std::string_view head);

}  // namespace rankwise::failure
