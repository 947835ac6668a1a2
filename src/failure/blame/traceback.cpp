#include "failure/blame/traceback.hpp"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <sstream>
#include <string_view>

#include "failure/blame/backend_error_parser.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kNone = std::string::npos;

bool mentions(std::string text, std::initializer_list<std::string_view> phrases) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return std::ranges::any_of(phrases, [&](std::string_view phrase) { return text.find(phrase) != kNone; });
}

void strip_colours(std::string& line) {
  for (size_t at = line.find("\x1b["); at != kNone; at = line.find("\x1b[", at)) {
    const size_t last = line.find_first_not_of("0123456789;?", at + 2);
    line.erase(at, last == kNone ? kNone : last - at + 1);
  }
}

void strip_rank_prefix(std::string& line) {
  constexpr std::string_view kOpening = "[rank";
  const size_t close = line.find_first_not_of("0123456789", kOpening.size());
  if (line.starts_with(kOpening) && close != kNone && line.compare(close, 2, "]:") == 0) {
    line.erase(0, close + (line.compare(close, 3, "]: ") == 0 ? 3 : 2));
  }
}

// A dotted name, alone or before a colon; other threads may print in the middle of a traceback.
bool names_exception(const std::string& line) {
  const std::string name = line.substr(0, line.find(':'));
  return !name.empty() && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '<' || c == '>';
  });
}

}  // namespace

std::optional<std::string> parse_traceback_frame(const std::string& line) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  const size_t quote = line.rfind(kLine);
  if (!line.starts_with(kFile) || quote == kNone || quote < kFile.size()) {
    return std::nullopt;
  }
  std::string rest = line.substr(quote + kLine.size());
  if (const size_t comma = rest.find_first_not_of("0123456789"); comma != kNone) {
    if (rest[comma] != ',') {
      return std::nullopt;  // A faulthandler dump, which no exception follows.
    }
    rest.erase(comma, 1);
  }
  return line.substr(kFile.size(), quote - kFile.size()) + ":" + rest;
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
  std::string where;
  bool ignored = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string& line = lines[i];
    if (line.ends_with("Traceback (most recent call last):")) {
      ignored = i > 0 && lines[i - 1].starts_with("Exception ignored");
    } else if (const auto frame = parse_traceback_frame(line)) {
      where = *frame;
    } else if (!where.empty() && names_exception(line)) {
      if (!ignored) {
        // NCCL gives the reason on the line after its own name.
        const bool continued = i + 1 < lines.size() && lines[i + 1].starts_with("nccl");
        last = {{kind_of(continued ? line + lines[i + 1] : line), line, where}, lines.size() - i - 1};
      }
      where.clear();
      ignored = false;
    }
  }
  return last;
}

RankError::Kind kind_of(const std::string& text) {
  if (const std::optional<RankError::Kind> kind = kind_of_testimony(text)) {
    return *kind;
  }
  // No backend raises these, though a mistake in calling one may well mention "c10d" and "timeout".
  for (const char* type : {"AttributeError", "TypeError", "NameError", "KeyError", "IndexError", "ImportError",
                           "ModuleNotFoundError", "SyntaxError", "UnboundLocalError", "NotImplementedError"}) {
    if (text.starts_with(type)) {
      return RankError::Kind::kOwn;
    }
  }
  // A data loader's broken download is the rank's own failure, so the wording alone is not enough.
  const bool from_backend =
      mentions(text, {"gloo", "nccl", "tcpstore", "c10d", "distnetworkerror", "diststoreerror", "distbackenderror",
                      "pair.cc", "unbound_buffer.cc", "oneccl", "xccl", "tensorpipe", "rpcerr:", "monitoredbarrier",
                      "store based barrier", "ccl_error", "ccl::"});
  const bool lost = mentions(text, {"connection closed",
                                    "connection reset",
                                    "connection refused",
                                    "broken pipe",
                                    "socket closed",
                                    "socket unexpectedly closed",
                                    "failed to recv",
                                    "remote process",
                                    "ncclremoteerror",
                                    "communicator was aborted",
                                    "connectfullmesh",
                                    "this error originated at",
                                    "econnreset",
                                    "econnrefused",
                                    "epipe",
                                    "pipe closed",
                                    "remote peer",
                                    "remote rank",
                                    "endpoint is not connected",
                                    "successfully reached monitoredbarrier"});
  if ((from_backend && !text.starts_with("ValueError") &&
       mentions(text, {"timed out", "timeout", "failed to pass monitoredbarrier in"})) ||
      mentions(text, {"runtimeerror: socket timeout", "timed out in _all_gather", "timed out waiting in _all_gather",
                      "watchdog got stuck", "monitored barrier encountered error"})) {
    return RankError::Kind::kTimeout;
  }
  if ((from_backend && lost) ||
      mentions(text, {"connection closed by peer", "runtimeerror: connection reset by peer"})) {
    return RankError::Kind::kLostPeer;
  }
  if (mentions(text, {"memoryerror", "out of memory", "can't allocate memory", "std::bad_alloc", "out of shared memory",
                      "out_of_device_memory", "status_alloc_failed"})) {
    return RankError::Kind::kMemory;
  }
  return mentions(text,
                  {"tensor-likes are not", "scalars are not close", "scalars are not equal",
                   "failed to compare as equal", "tensors are not close", "not equal to tolerance", "arrays are not"})
             ? RankError::Kind::kComparison
             : RankError::Kind::kOwn;
}

}  // namespace rankwise::failure
