#include "failure/blame/traceback.hpp"

#include <algorithm>
#include <sstream>

namespace rankwise::failure {
namespace {

constexpr size_t kNone = std::string::npos;
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kNameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.<>";
constexpr int kMostLinesAfterFrame = 24;

void strip_colours(std::string& line) {
  for (size_t at = line.find("\x1b["); at != kNone; at = line.find("\x1b[", at)) {
    const size_t last = line.find_first_not_of("0123456789;?", at + 2);
    line.erase(at, last == kNone ? kNone : last - at + 1);
  }
}

void strip_rank_prefix(std::string& line) {
  constexpr std::string_view kOpening = "[rank";
  const size_t close = line.find_first_not_of(kDigits, kOpening.size());
  if (line.starts_with(kOpening) && close != kNone && line.compare(close, 2, "]:") == 0) {
    line.erase(0, close + (line.compare(close, 3, "]: ") == 0 ? 3 : 2));
  }
}

// "train.py:41 in step" from `File "train.py", line 41, in step`. A syntax error's frame names no function, and a frame
// without the second comma belongs to a faulthandler dump.
std::optional<std::string> parse_python_frame(std::string_view line, std::string_view opening) {
  constexpr std::string_view kLine = "\", line ";
  const size_t quote = line.starts_with(opening) ? line.rfind(kLine) : kNone;
  if (quote == kNone || quote < opening.size()) {
    return std::nullopt;
  }
  std::string rest(line.substr(quote + kLine.size()));
  if (const size_t comma = rest.find_first_not_of(kDigits); comma != kNone) {
    if (rest[comma] != ',') {
      return std::nullopt;
    }
    rest.erase(comma, 1);
  }
  return std::string(line.substr(opening.size(), quote - opening.size())) + ":" + rest;
}

// "train.py:41 in step" from "train.py:41: in step".
std::optional<std::string> parse_pytest_frame(std::string_view line) {
  const size_t colon = line.find(": in ");
  const std::string_view location = line.substr(0, colon);
  const std::string_view file = location.substr(0, location.find_last_not_of(kDigits) + 1);
  const bool is_frame = colon != kNone && file.ends_with(".py:") && file != location && !line.ends_with(' ') &&
                        std::ranges::count(line, ' ') == 2;
  return is_frame ? std::optional(std::string(line).erase(colon, 1)) : std::nullopt;
}

// Without indentation, only its name tells an exception from a line of code or from another process's output. A name
// with no usual suffix counts only if `is_due`, which says that the traceback has come to where its exception stands.
bool looks_like_exception(std::string_view line, std::string_view name, bool is_due) {
  const auto is_upper = [](char c) { return c >= 'A' && c <= 'Z'; };
  const auto is_lower = [](char c) { return c >= 'a' && c <= 'z'; };
  const std::string_view type = name.substr(name.rfind('.') + 1);
  const bool is_prose = name.starts_with("Error") || name.substr(0, name.find('.')).find("Warning") != kNone ||
                        line == "ChildFailedError" || name.starts_with('.') || name.find("..") != kNone;
  if (is_prose || type.empty() || type.find_first_of("<>") != kNone) {
    return false;
  }
  if ((is_upper(type[0]) || type[0] == '_') &&
      (type.ends_with("Error") || type.ends_with("Exception") || type.ends_with("Interrupt"))) {
    return true;
  }
  if (!is_due || (line.size() > name.size() + 1 && line[name.size() + 1] != ' ')) {
    return false;
  }
  if (type != name) {  // Such as queue.Empty, zlib.error or socket.timeout.
    const std::string_view bare = type.substr(type[0] == '_' ? 1 : 0);
    return (bare.size() > 1 && is_upper(bare[0]) && is_lower(bare[1])) || type.ends_with("error") || type == "timeout";
  }
  const auto begins_word = [&](char before, char c) { return is_lower(before) && is_upper(c); };
  return type == "Failed" ||
         (is_upper(type.front()) && is_lower(type.back()) &&  // Such as StopIteration.
          type.find_first_of("0123456789_") == kNone && std::ranges::adjacent_find(type, begins_word) != type.end());
}

}  // namespace

void TracebackParser::begin() {
  if (syntax_ == Syntax::kExact && is_open()) {
    return;  // Another thread's header interrupts a traceback, whose exception may still follow.
  }
  open_ += 1;
  lines_since_frame_ = 0;
  frames_.clear();
  source_.clear();
}

TracebackParser::Line TracebackParser::read(std::string_view line, bool is_marked, bool in_message) {
  const bool is_loose = syntax_ == Syntax::kLoose;
  if (line.ends_with("Traceback (most recent call last):")) {
    is_chained_ |= line.starts_with("Original");  // DataLoader's copy of a worker's traceback.
    begin();
    return Line::kHeader;
  }
  std::optional<std::string> frame = parse_python_frame(line, is_loose ? "File \"" : "  File \"");
  if (!frame && is_loose) {
    frame = parse_pytest_frame(line);
  }
  if (frame) {
    if (!is_open()) {
      begin();
    } else if (frames_.size() >= kMostFrames) {
      frames_.erase(frames_.begin() + kMostFrames / 2);
    }
    frames_.push_back(std::move(*frame));
    lines_since_frame_ = 0;
    return Line::kFrame;
  }
  // An exception's line is a dotted name, alone or before a colon. Other threads may print in the middle of a
  // traceback.
  const std::string_view name = line.substr(0, line.find(':'));
  const bool has_name = !name.empty() && name.find_first_not_of(kNameCharacters) == kNone;
  const bool is_due = is_open() && (lines_since_frame_ > 0 || is_marked);
  if ((has_name && (is_loose ? looks_like_exception(line, name, is_due) : is_open() && !frames_.empty())) ||
      (is_marked && line.starts_with("assert ") && !in_message)) {
    open_ = std::max(open_ - 1, 0);
    return Line::kException;
  }
  if (is_open() && (!is_loose || lines_since_frame_ < kMostLinesAfterFrame)) {
    if (lines_since_frame_++ == 0) {
      source_ = line;
    }
    return Line::kSource;
  }
  open_ = 0;
  const bool chains = line.starts_with("During handling of the above exception") ||
                      line.starts_with("The above exception was the direct cause");
  is_chained_ |= chains;
  return chains ? Line::kChainSeparator : Line::kOther;
}

std::vector<std::string> clean_lines(const std::string& log) {
  std::vector<std::string> lines;
  std::istringstream stream(log);
  for (std::string line; std::getline(stream, line);) {
    strip_colours(line);
    line.erase(line.find_last_not_of(" \t\r") + 1);
    line.erase(0, line.rfind('\r') + 1);  // A terminal shows only a progress bar's last state.
    strip_rank_prefix(line);
    if (!line.empty()) {
      lines.push_back(line);
    }
  }
  return lines;
}

std::optional<Traceback> last_traceback(const std::vector<std::string>& lines) {
  std::optional<Traceback> last;
  TracebackParser parser(TracebackParser::Syntax::kExact);
  bool ignored = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string& line = lines[i];
    const TracebackParser::Line kind = parser.read(line);
    if (kind == TracebackParser::Line::kHeader) {
      ignored = i > 0 && lines[i - 1].starts_with("Exception ignored");
    } else if (kind == TracebackParser::Line::kException && !std::exchange(ignored, false)) {
      // NCCL gives the reason on the line after the exception's.
      const bool continued = i + 1 < lines.size() && lines[i + 1].starts_with("nccl");
      last = {{kind_of(continued ? line + lines[i + 1] : line), line, parser.stack().front()}, lines.size() - i - 1};
    }
  }
  return last;
}

}  // namespace rankwise::failure
