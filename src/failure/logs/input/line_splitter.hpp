#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "failure/logs/input/log_reader.hpp"
#include "failure/logs/input/plain_text.hpp"

namespace rankwise::failure {

/// Cuts one stream of text into the lines that a LogSink takes, however the text is divided into pieces.
///
/// Unlike on a terminal, nothing is overwritten: text after a carriage return or a progress bar is a line of its own
/// with the same number. Only redrawn bars are left out.
class LineSplitter {
 public:
  /// A longer line loses its middle.
  static constexpr size_t kLongestLine = size_t{32} << 10U;

  /// `returns_end_lines`: a carriage return counts as a newline.
  explicit LineSplitter(LogSink& sink, bool returns_end_lines = false)
      : sink_(sink), returns_end_lines_(returns_end_lines) {}

  void feed(std::string_view text);
  /// Passes on the last line. Returns whether it was unfinished.
  bool finish();

 private:
  void hold(std::string_view text);
  void release_held();
  void take_part(std::string_view raw);
  void emit(std::string_view text);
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
  std::string prefix_;  ///< The prefixes before this line's first progress bar. They apply to the whole line.
  std::string prefixed_;
  std::string last_bar_title_;
};

/// Whether the text that begins with `head` ends its lines with carriage returns alone, rather than redrawing one line.
bool ends_lines_with_returns(std::string_view head);

}  // namespace rankwise::failure
