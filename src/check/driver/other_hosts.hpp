#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

#include "process/workspace.hpp"

// torchrun and accelerate are started on each host, and so is a check of them. The check on one host leads. Those on
// the others only start their own launcher whenever it asks, through files in the shared output folder.
namespace rankwise::check {

/// What the leading host has found.
struct LeadersReport {
  std::string text;
  std::string json;  ///< Empty if the check ended with an error.
  int status = 0;
};

/// The leader's side. Throws Error if a host does not join, or is lost.
class OtherHosts {
 public:
  /// Waits for `count` hosts, which have `command` but for their own number.
  OtherHosts(process::Workspace& workspace, int count, const std::vector<std::string>& command,
             std::function<void(const std::string&)> progress);
  /// Tells them of an error, unless `finish` has been called.
  ~OtherHosts();
  OtherHosts(const OtherHosts&) = delete;
  OtherHosts& operator=(const OtherHosts&) = delete;

  /// Each host starts `wrapper`, its own command, and the words that `command` has gained.
  void begin_run(const std::vector<std::string>& wrapper, const std::vector<std::string>& command);
  /// Returns when they have ended their processes.
  void end_run();
  /// To be called often.
  void keep_in_touch();
  void finish(const LeadersReport& report);

 private:
  void publish();
  [[nodiscard]] bool have_obeyed() const;

  std::filesystem::path folder_;
  std::vector<std::string> command_;
  std::function<void(const std::string&)> progress_;
  nlohmann::json order_;
  std::chrono::steady_clock::time_point published_;
  std::map<std::string, std::pair<nlohmann::json, std::chrono::steady_clock::time_point>> answers_;  // And their times.
};

/// The other hosts' side: follows the leader in `out` to the end of its check. Throws Error if there is none.
LeadersReport follow_leader(const std::filesystem::path& out, const std::vector<std::string>& command,
                            const std::function<void(const std::string&)>& progress);

}  // namespace rankwise::check
