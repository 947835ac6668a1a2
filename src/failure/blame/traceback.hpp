#pragma once

#include <optional>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

struct Traceback {
  RankError error{};
  size_t lines_after = 0;  ///< A program that printed much afterwards had handled the exception.
};

/// The lines that are not blank, without colours or "[rank2]: " prefixes.
std::vector<std::string> clean_lines(const std::string& log);

/// "train.py:41 in step" from `  File "train.py", line 41, in step`. A syntax error's frame names no function.
std::optional<std::string> parse_traceback_frame(const std::string& line);

/// The last Python traceback, even if its beginning is cut off. Those that Python says it ignored do not count.
std::optional<Traceback> last_traceback(const std::vector<std::string>& lines);

/// What an error's text says of its cause: above all, whether it is a backend's report of a lost peer or a timeout.
RankError::Kind kind_of(const std::string& text);

}  // namespace rankwise::failure
