#include "cli/output.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/descriptor.hpp"
#include "base/host.hpp"

namespace rankwise::cli {
namespace {

namespace fs = std::filesystem;

bool is_terminal(int fd) { return ::isatty(fd) == 1 && base::variable("TERM") != "dumb"; }

// The descriptor that a name such as - or /dev/stderr stands for, or -1. Reopening the name would truncate a log to
// which the stream is redirected.
int stream_named(const std::string& name) {
  return name == "-" || name == "/dev/stdout" ? STDOUT_FILENO : (name == "/dev/stderr" ? STDERR_FILENO : -1);
}

// Throws unless the file is absent, empty or an earlier report. Only its beginning is tested, since a full disk may
// have truncated the report.
void require_replaceable(const std::string& name) {
  constexpr size_t kSniffedBytes = 400;
  std::error_code ignored;
  if (!fs::is_regular_file(name, ignored) || fs::is_empty(name, ignored)) {
    return;
  }
  std::string text(kSniffedBytes, '\0');
  std::ifstream(name).read(text.data(), kSniffedBytes);
  std::erase_if(text, [](unsigned char c) { return std::isspace(c) != 0; });
  const bool is_json = text.starts_with(R"({"schema":1,"verdict":")") && text.find(R"(","reason":)") != text.npos;
  const bool is_page = text.starts_with("<!doctypehtml>") && text.find("<title>Rankwise:") != text.npos;
  const bool is_junit = text.starts_with("<?xml") && text.find(R"(<testsuitename="rankwise"tests=)") != text.npos;
  if (!is_json && !is_page && !is_junit) {
    throw base::Error(fmt::format("cannot write the report to {}: that file exists, and is no earlier report", name));
  }
}

void write_file(const std::string& name, const std::string& text) {
  if (const int stream = stream_named(name); stream >= 0) {
    base::write_all(stream, text, "cannot write to standard output");
    return;
  }
  const base::Descriptor file(::open(name.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file) {
    base::throw_errno("cannot write " + name);
  }
  ::flock(file.get(), LOCK_EX);  // Every rank of `record` may have been given this name.
  require_replaceable(name);     // The program may have made a file of that name in the meantime.
  std::error_code not_regular;
  fs::resize_file(name, 0, not_regular);
  base::write_all(file.get(), text, "cannot write " + name);
}

}  // namespace

void Outputs::require_writable(const std::vector<std::string>& inputs) const {
  for (const std::string& name : {json, html, junit}) {
    if (name.empty() || stream_named(name) >= 0) {
      continue;
    }
    if (fs::is_directory(name) || name.ends_with(".py")) {
      throw base::Error(
          fmt::format("cannot write the report to {}: it is a {}", name, name.ends_with(".py") ? "script" : "folder"));
    }
    const auto is_same = [&](const std::string& other) {
      std::error_code ignored;
      return fs::exists(name) ? fs::is_regular_file(name) && fs::equivalent(name, other, ignored)
                              : fs::weakly_canonical(fs::absolute(name)) ==
                                    fs::weakly_canonical(fs::absolute(other, ignored), ignored);
    };
    if (std::ranges::any_of(inputs, is_same) || is_same("/dev/stdin")) {
      throw base::Error(
          fmt::format("cannot write the report to {}: the command also reads that file, or names it", name));
    }
    if (std::ranges::count_if(std::array{json, html, junit}, is_same) > 1) {
      throw base::Error(fmt::format("{} and {} both name {}", is_same(json) ? "--json" : "--html",
                                    is_same(junit) ? "--junit" : "--html", name));
    }
    require_replaceable(name);
    if (::access((fs::exists(name) ? fs::path(name) : fs::absolute(name).parent_path()).c_str(), W_OK) != 0) {
      base::throw_errno("cannot write " + name);
    }
  }
}

void Outputs::write_files(const report::Report& report) const {
  if (!json.empty()) {
    write_file(json, report::render_json(report));
  }
  if (!html.empty()) {
    write_file(html, report::render_html(report));
  }
  if (!junit.empty()) {
    write_file(junit, report::render_junit(report, strict));
  }
}

int Outputs::text_stream() const { return json == "-" || html == "-" || junit == "-" ? STDERR_FILENO : STDOUT_FILENO; }

void Outputs::print(const std::string& text) const {
  try {
    base::write_all(text_stream(), text, "cannot write the report");
  } catch (const base::Error&) {
    // A reader such as `head` may leave early, which changes neither the files nor the exit status.
    if (errno != EPIPE) {
      throw;
    }
  }
}

void Outputs::write(const report::Report& report) const {
  print(report::render_text(report, is_terminal(text_stream()) && std::getenv("NO_COLOR") == nullptr));
  write_files(report);
}

void Outputs::write(const std::string& text, const std::string& json_text) const {
  print(report::printable(text));
  if (!json.empty() && !json_text.empty()) {
    write_file(json, json_text);
  }
}

ProgressLine::ProgressLine() : is_terminal_(is_terminal(STDERR_FILENO)) {}

void ProgressLine::show(const std::string& activity) {
  if (is_terminal_) {
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(std::chrono::steady_clock::now() - start_);
    std::fputs(fmt::format("\r\x1b[K{:3} s  {}", seconds.count(), activity).c_str(), stderr);
    is_shown_ = true;
  }
}

ProgressLine::~ProgressLine() {
  if (is_shown_) {
    std::fputs("\r\x1b[K", stderr);
  }
}

void print_error(const std::string& message) {
  std::fputs(("rankwise: " + report::printable(message) + "\n").c_str(), stderr);
}

}  // namespace rankwise::cli
