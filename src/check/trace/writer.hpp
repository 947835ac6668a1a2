#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/descriptor.hpp"

// Creates a trace's folder, its manifest and its ranks' logs.
namespace rankwise::check {

/// The exit status of a rank whose recorder could not write. Its last line of output says why.
inline constexpr int kRecorderFailed = 86;

/// What every rank of one recording agrees on.
struct Manifest {
  std::vector<std::string> command;
  int steps = 0;
  std::int64_t noise_seed = 0;  ///< 0 outside a noise run.

  /// The rest of what another run must share to be compared with this one. Null in version 1.
  nlohmann::json conditions{};

  /// Whether the two are recordings of one program.
  bool operator==(const Manifest& other) const {
    return std::tie(command, steps, noise_seed) == std::tie(other.command, other.steps, other.noise_seed);
  }
};

/// Makes `folder` a trace, or joins the ranks that already did. Throws Error if it holds other files, or a
/// recording with other settings.
void begin_trace(const std::filesystem::path& folder, const Manifest& manifest);

/// Throws Error if `folder` is not a trace, or is one of a later version.
Manifest read_manifest(const std::filesystem::path& folder);

/// The log of `rank` in the `job`-th group of `world` ranks that a program started.
std::string log_name(int rank, int world, int job);

/// Throws an Error that gives both sizes unless `bytes` are free in `folder`.
void require_space(const std::filesystem::path& folder, std::uintmax_t bytes);

/// One rank's append-only log. Each event is one line and one write, so a killed rank loses at most one event.
class EventLog {
 public:
  EventLog(const std::filesystem::path& folder, int rank, int world);

  void append(const nlohmann::json& event);
  [[nodiscard]] const std::filesystem::path& file() const { return file_; }

 private:
  std::filesystem::path file_;
  base::Descriptor fd_;
};

}  // namespace rankwise::check
