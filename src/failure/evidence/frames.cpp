#include "failure/evidence/frames.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

namespace rankwise::failure {
namespace {

constexpr size_t kMostFrames = 24;

bool begins_with_any(const std::string& text, std::initializer_list<std::string_view> beginnings) {
  return std::ranges::any_of(beginnings, [&](std::string_view beginning) { return text.starts_with(beginning); });
}

// LibTorch's names run to thousands of characters with their parameters and template arguments.
std::string function_name(const std::string& versioned) {
  std::string symbol = versioned.substr(0, versioned.find('@'));
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr) : nullptr, std::free);
  if (!demangled) {
    return symbol.substr(0, symbol.find('.'));  // The compiler's ".cold" and ".constprop.0".
  }
  std::string name;
  int depth = 0;
  for (const char c : std::string_view(demangled.get())) {
    if (depth == 0 && name.ends_with("operator") && c != ' ') {
      break;
    }
    depth += c == '<' || c == '(' || c == '[' ? 1 : 0;
    name.append(depth == 0 ? 1 : 0, c);
    depth -= depth > 0 && (c == '>' || c == ')' || c == ']') ? 1 : 0;
  }
  for (const std::string_view qualifier : {" const", " &&", " &"}) {
    for (size_t at = 0; (at = name.find(qualifier)) != std::string::npos;) {
      name.erase(at, qualifier.size());
    }
  }
  name.erase(name.find_last_not_of(' ') + 1);
  if (name.find("operator ") == std::string::npos) {
    name.erase(0, name.rfind(' ') + 1);  // A template's return type.
  }
  // What is left of "(anonymous namespace)::".
  for (size_t at = 0; (at = name.find("::::")) != std::string::npos;) {
    name.erase(at, 2);
  }
  return name.starts_with("::") ? name.substr(2) : name;
}

bool is_boilerplate(const Frame& frame) {
  return frame.symbol == "_start" ||
         begins_with_any(frame.symbol, {"__libc_start", "_PyEval_", "PyEval_Eval", "ffi_call", "__pthread_kill",
                                        "__syscall_cancel", "__internal_syscall_cancel"});
}

}  // namespace

std::vector<Frame> below_signal_handlers(std::vector<Frame> frames) {
  const auto calls = [&](std::initializer_list<std::string_view> names) {
    constexpr std::ptrdiff_t kWithin = 4;
    return std::any_of(frames.begin(), frames.begin() + std::min(kWithin, std::ssize(frames)),
                       [&](const Frame& frame) { return begins_with_any(frame.symbol, names); });
  };
  // A handler such as Python's faulthandler passes the signal on by raising it again.
  for (bool in_handler = true; in_handler && !frames.empty();
       in_handler = calls({"raise", "gsignal", "__GI_raise"}) && !calls({"abort", "__GI_abort"})) {
    const auto trampoline =
        std::find_if(frames.begin() + 1, frames.end(), [](const Frame& f) { return f.interrupted; });
    if (trampoline == frames.end()) {
      break;
    }
    const bool is_marked_twice = trampoline + 1 != frames.end() && trampoline[1].interrupted;
    frames.erase(frames.begin(), trampoline + (is_marked_twice ? 1 : 0));
  }
  return frames;
}

std::vector<std::string> describe_frames(const std::vector<Frame>& frames) {
  std::vector<std::string> lines;
  bool has_met_interpreter = false;
  for (const Frame& frame : frames) {
    // Keep only the interpreter's innermost frame. The Python stack shows the rest better.
    const bool is_interpreter = begins_with_any(frame.library, {"python", "libpython"});
    // A nameless libc frame is kept only if the program called it directly, as with an optimised memcpy.
    const bool is_called_directly =
        &frame == frames.data() && (frames.size() == 1 || frames[1].library != frame.library);
    const bool is_nameless_libc = frame.symbol.empty() && frame.library.starts_with("libc.") && !is_called_directly;
    if ((is_interpreter && std::exchange(has_met_interpreter, true)) || is_boilerplate(frame) || is_nameless_libc) {
      continue;
    }
    std::string line = fmt::format("{} ({}){}{}", frame.symbol.empty() ? "?" : function_name(frame.symbol),
                                   frame.library.empty() ? "no library" : frame.library,
                                   frame.source.empty() ? "" : " at ", frame.source);
    if (lines.size() < kMostFrames && (lines.empty() || lines.back() != line)) {
      lines.push_back(std::move(line));
    }
  }
  return lines;
}

}  // namespace rankwise::failure
