#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "failure/blame/error_kind.hpp"

// The grammar of Python's tracebacks, for the output of live ranks and for saved logs alike. It uses no RE2, which the
// command loads only to read logs.
namespace rankwise::failure {

/// Follows the tracebacks in the output of one process, line by line.
class TracebackParser {
 public:
  /// kExact is what Python printed. kLoose is a saved or pasted log: the indentation is gone, pytest may have rewritten
  /// the frames, and the tracebacks of several processes may be interleaved.
  enum class Syntax : std::uint8_t { kExact, kLoose };
  enum class Line : std::uint8_t { kHeader, kFrame, kSource, kException, kChainSeparator, kOther };

  explicit TracebackParser(Syntax syntax) : syntax_(syntax) {}

  /// A traceback needs no header, which may be cut off. `is_marked` says that the line had pytest's "E" before it. A
  /// marked `assert` statement is an exception, unless `in_message` says that it continues the message of one.
  Line read(std::string_view line, bool is_marked = false, bool in_message = false);

  /// Whether a traceback has begun, and has not yet reached its exception.
  [[nodiscard]] bool is_open() const { return open_ > 0; }
  /// The latest traceback's frames, innermost first, as "file:line in function". A deep stack loses its middle.
  [[nodiscard]] std::vector<std::string> stack() const { return {frames_.rbegin(), frames_.rend()}; }
  /// The line of code under the innermost frame.
  [[nodiscard]] const std::string& source() const { return source_; }
  /// Whether the output has chained another exception to the previous one since the last call.
  bool take_chained() { return std::exchange(is_chained_, false); }

  static constexpr size_t kMostFrames = 48;

 private:
  void begin();

  Syntax syntax_;
  int open_ = 0;
  int lines_since_frame_ = 0;
  bool is_chained_ = false;
  std::vector<std::string> frames_;  // Outermost first.
  std::string source_;
};

struct Traceback {
  RankError error{};
  size_t lines_after = 0;  ///< Much output after a traceback shows that the program handled the exception.
};

/// The lines that are not blank, without colours or "[rank2]: " prefixes.
std::vector<std::string> clean_lines(const std::string& log);

/// The last traceback in one rank's output, apart from those that Python says it ignored.
std::optional<Traceback> last_traceback(const std::vector<std::string>& lines);

}  // namespace rankwise::failure
