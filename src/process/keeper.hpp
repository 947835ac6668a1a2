#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace rankwise::process {

/// Those that the calling process has open.
std::vector<int> open_descriptors();

/// Makes a fresh child fit to outlive its client and clean up: deaf to signals, adopting orphans, and holding none of
/// the client's private descriptors but those `kept`.
void become_keeper(const std::vector<int>& kept);

/// In a keeper's child, before exec: it gets its signals back, and dies if the keeper does.
void leave_keeper();

struct KeeperDescriptors {
  int lifeline;  ///< Hangs up when the client is done, or dead.
  int socket;    ///< The server's end; its number is appended to argv.
  int output;    ///< Takes the server's standard output and error.
};

/// The body of a child of the client. Starts the server, waits until it ends or the lifeline hangs up, ends everything
/// below it, calls `clean_up` once the lifeline has hung up, and exits with the server's status as a shell reports it.
[[noreturn]] void keep_server(std::vector<std::string> argv, const std::map<std::string, std::string>& environment,
                              KeeperDescriptors descriptors, const std::function<void()>& clean_up) noexcept;

}  // namespace rankwise::process
