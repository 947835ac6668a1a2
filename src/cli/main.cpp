#include <filesystem>

#include "check/diff.hpp"
#include "check/record.hpp"
#include "cli/arguments.hpp"
#include "launch/interrupt.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr int kBadUsage = 2;

// An installed script lies beside its environment's Python, except in a user or system prefix.
fs::path find_python() {
  const fs::path beside = fs::read_symlink("/proc/self/exe").parent_path() / "python";
  return fs::exists(beside) ? beside : fs::path(RANKWISE_BUILD_PYTHON);
}

Report run_check(CheckOptions options) {
  catch_interrupts();
  options.python = find_python();
  ProgressLine line;
  return check(options, {.progress =
                             [&](const std::string& activity) {
                               throw_if_interrupted();
                               line.show(activity);
                             },
                         .warn =
                             [&](const std::string& warning) {
                               line.clear();
                               print_error(warning);
                             }});
}

int run(const std::vector<std::string>& words) {
  const Invocation invocation = parse_arguments(words);
  invocation.outputs.require_writable();
  Report report;
  if (const auto* check = std::get_if<CheckOptions>(&invocation.command)) {
    report = run_check(*check);
  } else if (const auto* two = std::get_if<DiffOptions>(&invocation.command)) {
    report = diff(*two, find_python());
  } else if (const auto* one = std::get_if<RecordOptions>(&invocation.command)) {
    report = record_rank(find_python(), one->program, one->settings, invocation.outputs.json == "-");
  } else {
    return 0;
  }
  report.command = words;
  report.command.insert(report.command.begin(), "rankwise");
  // Under another launcher every rank would print the same line.
  if (report.verdict == Verdict::kOk) {
    invocation.outputs.write_files(report);
  } else {
    invocation.outputs.write(report);
  }
  return exit_status(report.verdict);
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  try {
    return rankwise::run({argv + 1, argv + argc});
  } catch (const rankwise::Interrupted& interruption) {
    rankwise::print_error("interrupted; the program's processes have been ended");
    return 128 + interruption.signal;
  } catch (const std::exception& failure) {
    rankwise::print_error(failure.what());
    return rankwise::kBadUsage;
  }
}
