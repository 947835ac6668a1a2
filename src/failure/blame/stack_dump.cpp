#include "failure/blame/stack_dump.hpp"

#include <algorithm>
#include <charconv>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <optional>

namespace rankwise::failure {
namespace {

constexpr size_t kAbsent = std::string::npos;

// faulthandler writes ASCII, with \xNN, \uNNNN and \UNNNNNNNN for all else.
std::string unescaped(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t kind = text.size() > 1 && text[0] == '\\' ? std::string_view("xuU").find(text[1]) : kAbsent;
    const size_t length = kind == kAbsent ? 0 : 2 + (size_t{2} << kind);
    std::uint32_t point = 0;
    if (length > 0 && length <= text.size() &&
        std::from_chars(&text[2], &text[2] + length - 2, point, 16).ptr == &text[2] + length - 2 &&
        (point < 0xD800 || (point > 0xDFFF && point < 0x110000))) {
      result += std::filesystem::path(std::u32string(1, point)).string();  // A path converts UTF-32 to UTF-8.
      text.remove_prefix(length);
    } else {
      result += text[0];
      text.remove_prefix(1);
    }
  }
  return result;
}

// "train.py:41 in step" from `  File "train.py", line 41 in step`.
std::optional<std::string> parse_frame(const std::string& line) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  const size_t quote = line.rfind(kLine);
  if (!line.starts_with(kFile) || quote == kAbsent || quote < kFile.size() || line.find(", in ", quote) != kAbsent) {
    return std::nullopt;
  }
  return unescaped(line.substr(kFile.size(), quote - kFile.size()) + ":" + line.substr(quote + kLine.size()));
}

int fatal_signal_in(const std::string& line) {
  constexpr std::string_view kLead = "Fatal Python error: ";
  const size_t at = line.find(kLead);
  const std::string_view text = at == kAbsent ? "" : std::string_view(line).substr(at + kLead.size());
  for (const int signal : {SIGSEGV, SIGABRT, SIGBUS, SIGILL, SIGFPE}) {
    if (text == strsignal(signal)) {
      return signal;
    }
  }
  return text == "Floating-point exception" ? SIGFPE : 0;
}

std::optional<StackDump::Thread> parse_heading(const std::string& line) {
  if (!line.ends_with("(most recent call first):")) {
    return std::nullopt;
  }
  StackDump::Thread thread{.took_the_signal = !line.starts_with("Thread ")};
  if (const size_t at = line.find(" 0x"); at != kAbsent) {
    std::from_chars(line.data() + at + 3, line.data() + line.size(), thread.id, 16);
  }
  return thread;
}

bool serves_a_call(const StackDump::Thread& thread) {
  return !waits_for_peers(thread.frames) && std::ranges::any_of(thread.frames, [](const std::string& frame) {
    return frame.ends_with(" in _run_function");
  });
}

}  // namespace

std::vector<StackDump> stack_dumps(const std::vector<std::string>& lines) {
  std::vector<StackDump> dumps;
  for (const std::string& line : lines) {
    if (const int signal = fatal_signal_in(line); signal != 0) {
      dumps.push_back({.fatal_signal = signal});
    } else if (const auto thread = parse_heading(line)) {
      // Only fatal dumps have a title, so a thread that appears again marks the start of the next dump.
      const auto is_repeated = [&](const StackDump::Thread& earlier) {
        return earlier.id == thread->id || earlier.id == 0 || thread->id == 0;
      };
      if (dumps.empty() || std::ranges::any_of(dumps.back().threads, is_repeated)) {
        dumps.emplace_back();
      }
      dumps.back().threads.push_back(*thread);
    } else if (const auto frame = parse_frame(line); frame && !dumps.empty() && !dumps.back().threads.empty()) {
      dumps.back().threads.back().frames.push_back(*frame);
    }
  }
  return dumps;
}

bool waits_for_peers(const std::vector<std::string>& frames) {
  // RPC's barriers and its shutdown wait on a threading.Event.
  const auto caller =
      std::ranges::find_if(frames, [](const std::string& frame) { return frame.find("/threading.py:") == kAbsent; });
  return caller != frames.end() &&
         (caller->find("torch/distributed/") != kAbsent || caller->find("torch/futures/") != kAbsent);
}

std::vector<std::string> relevant_stack(const StackDump& dump, std::uint64_t main_thread) {
  const auto& threads = dump.threads;
  auto chosen = dump.fatal_signal != 0 ? std::ranges::find_if(threads, &StackDump::Thread::took_the_signal)
                                       : std::ranges::find_if(threads, serves_a_call);
  if (chosen == threads.end()) {
    chosen = std::ranges::find(threads, main_thread, &StackDump::Thread::id);
  }
  if (chosen != threads.end()) {
    return chosen->frames;
  }
  return threads.empty() ? std::vector<std::string>{} : threads.back().frames;
}

}  // namespace rankwise::failure
