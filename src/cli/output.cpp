#include "cli/output.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "tensor/descriptor.hpp"

namespace rankwise {
namespace {

bool is_terminal(int fd) {
  const char* kind = std::getenv("TERM");
  return ::isatty(fd) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

void write_file(const std::string& name, const std::string& text) {
  if (name == "-") {
    write_all(STDOUT_FILENO, text, "cannot write to standard output");
    return;
  }
  const Descriptor file(::open(name.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file) {
    throw_errno("cannot write " + name);
  }
  write_all(file.get(), text, "cannot write " + name);
}

}  // namespace

void Outputs::require_writable() const {
  namespace fs = std::filesystem;
  for (const std::string& name : {json, html}) {
    if (name.empty() || name == "-") {
      continue;
    }
    if (fs::is_directory(name) || name.ends_with(".py")) {
      throw Error(
          fmt::format("cannot write the report to {}: it is a {}", name, name.ends_with(".py") ? "script" : "folder"));
    }
    if (::access((fs::exists(name) ? fs::path(name) : fs::absolute(name).parent_path()).c_str(), W_OK) != 0) {
      throw_errno("cannot write " + name);
    }
  }
}

void Outputs::write_files(const Report& report) const {
  if (!json.empty()) {
    write_file(json, render_json(report));
  }
  if (!html.empty()) {
    write_file(html, render_html(report));
  }
}

void Outputs::write(const Report& report) const {
  const int fd = json == "-" || html == "-" ? STDERR_FILENO : STDOUT_FILENO;
  try {
    write_all(fd, render_text(report, is_terminal(fd) && std::getenv("NO_COLOR") == nullptr),
              "cannot write the report");
  } catch (const Error&) {
    // A reader such as `head` may leave early, which changes neither the files nor the exit status.
    if (errno != EPIPE) {
      throw;
    }
  }
  write_files(report);
}

ProgressLine::ProgressLine() : is_terminal_(is_terminal(STDERR_FILENO)) {}

void ProgressLine::show(const std::string& activity) {
  if (is_terminal_) {
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(std::chrono::steady_clock::now() - start_);
    std::fputs(fmt::format("\r\x1b[K{:3} s  {}", seconds.count(), activity).c_str(), stderr);
    is_shown_ = true;
  }
}

void ProgressLine::clear() {
  if (std::exchange(is_shown_, false)) {
    std::fputs("\r\x1b[K", stderr);
  }
}

void print_error(const std::string& message) { std::fputs(("rankwise: " + printable(message) + "\n").c_str(), stderr); }

}  // namespace rankwise
