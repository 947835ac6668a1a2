#include "runtime/trainer/native_trace.hpp"

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fnmatch.h>

#include <fstream>
#include <iostream>

#include "base/error.hpp"
#include "check/driver/settings.hpp"
#include "process/outer_launcher.hpp"

namespace rankwise::parallel {
namespace {

using nlohmann::json;

/// The program's own clean-up would save a half-trained model, or wait for peers that are gone.
[[noreturn]] void leave(int status) {
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(status);
}

std::unique_ptr<NativeTrace> from_environment() {
  const char* settings = std::getenv(check::kSettingsVariable);
  return settings == nullptr ? nullptr : std::make_unique<NativeTrace>(json::parse(settings));
}

}  // namespace

NativeTrace::NativeTrace(json settings) : settings_(std::move(settings)) {
  if (const int threads = settings_["threads"]; threads > 0) {
    at::set_num_threads(threads);
  }
}

NativeTrace::~NativeTrace() {
  if (recorder_) {
    event("end", {{"stopped", false}});
  }
}

void NativeTrace::write(const std::function<void(check::Recorder&)>& action) {
  try {
    if (!recorder_) {
      const process::LaunchedAs self = process::launched_as();
      const std::vector<std::string> neighbours = settings_["neighbours"];
      const json& baseline = settings_["baseline"];
      recorder_.emplace(
          settings_["out"].get<std::string>(), self.rank, self.world,
          std::vector<std::filesystem::path>(neighbours.begin(), neighbours.end()),
          baseline.is_null() ? std::nullopt : std::optional<std::filesystem::path>(baseline.get<std::string>()),
          settings_["scouting"].get<bool>());
    }
    action(*recorder_);
  } catch (const base::Error& error) {
    fmt::print(stderr, "\nrankwise: {}\n", error.what());
    leave(check::kRecorderFailed);
  }
}

void NativeTrace::event(const std::string& kind, json fields) {
  fields.update({{"event", kind}, {"round", round}});
  write([&](check::Recorder& recorder) {
    recorder.add_event(fields.dump(-1, ' ', false, json::error_handler_t::replace));
  });
}

void NativeTrace::tensor(const std::string& key, const at::Tensor& data, json fields) {
  fields["round"] = round;
  const auto valid = [](const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); };
  write([&](check::Recorder& recorder) { recorder.add_tensor(json::parse(valid(key)), valid(fields), data); });
}

void NativeTrace::notice(const std::string& name, const std::string& detail) {
  if (facts_.insert(name).second) {
    event("fact", {{"name", name}, {"detail", detail}});
  }
}

bool NativeTrace::wants(const std::string& name) const {
  const auto matches = [&](const json& patterns) {
    return std::any_of(patterns.begin(), patterns.end(), [&](const json& each) {
      const std::string pattern = each;
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
             ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
    });
  };
  return (settings_["include"].empty() || matches(settings_["include"])) && !matches(settings_["exclude"]);
}

void NativeTrace::perturb(const at::Tensor& data, tensor::DType precision, const std::string& key) const {
  if (adds_noise()) {
    check::perturb_tensor(data, std::string(tensor::code_of(precision)), fmt::format("{}/{}", round, key),
                          settings_["noise_seed"], settings_["noise_units"]);
  }
}

void NativeTrace::stop(const std::function<void()>& meet) {
  event("end", {{"stopped", true}});
  meet();
  // A launcher such as mpirun takes ranks that leave without their clean-up for failed ones.
  if (settings_["spawns"]) {
    const std::ofstream created(settings_["out"].get<std::string>() + "/evidence/end");
  }
  leave(0);
}

NativeTrace* native_trace() {
  static const std::unique_ptr<NativeTrace> trace = from_environment();
  return trace.get();
}

}  // namespace rankwise::parallel
