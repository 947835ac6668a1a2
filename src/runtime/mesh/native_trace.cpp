#include "runtime/mesh/native_trace.hpp"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <iostream>

#include "process/outer_launcher.hpp"

namespace rankwise::runtime {
namespace {

std::unique_ptr<check::Recorder> start_recorder() {
  const auto rank_and_world = [] {
    const auto self = process::launched_in_known_world();
    return std::pair(self.rank, self.world);
  };
  const auto fail = [](const std::string& message) {
    fmt::print(stderr, "\nrankwise: {}\n", message);
    exit_without_cleanup(check::kRecorderFailed);
  };
  auto recorder = check::Recorder::from_environment({.rank_and_world = rank_and_world, .fail = fail});
  if (recorder && recorder->settings().threads > 0) {
    at::set_num_threads(recorder->settings().threads);
  }
  return recorder;
}

}  // namespace

check::Recorder* native_trace() {
  static const std::unique_ptr<check::Recorder> recorder = start_recorder();
  static const auto end_at_exit = c10::make_scope_exit([] { recorder ? recorder->end(/*stopped=*/false) : void(); });
  return recorder.get();
}

void exit_without_cleanup(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace rankwise::runtime
