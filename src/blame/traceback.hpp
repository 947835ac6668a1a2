#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankwise {

struct Traceback {
  std::string exception{};  ///< Its first line, such as "ValueError: bad record".
  std::string where{};      ///< The innermost frame, as "file:line in function".
  bool lost_peer = false;   ///< It reports a lost connection or a timeout of Gloo, NCCL or the store.
  size_t lines_after = 0;   ///< A program that printed much afterwards had handled the exception.
};

/// The lines that are not blank, without colours or "[rank2]: " prefixes.
std::vector<std::string> clean_lines(const std::string& log);

/// The last Python traceback, even if its beginning is cut off. Those that Python says it ignored do not count.
std::optional<Traceback> last_traceback(const std::vector<std::string>& lines);

/// Whether the text is a backend's report of a lost connection or a timeout.
bool reports_lost_peer(const std::string& text);

bool reports_timeout(const std::string& text);

}  // namespace rankwise
