#pragma once

#include <optional>
#include <string>

#include "base/descriptor.hpp"
#include "process/job.hpp"

namespace rankwise::process {

/// Two connected descriptors, closed on exec and never numbered like a standard stream.
struct Channel {
  base::Descriptor ours;
  base::Descriptor theirs;
};

/// `ours` is the reading end.
Channel make_pipe();
Channel make_socket_pair();

/// Returns one read's worth of bytes, or nothing at the end of the stream or when a non-blocking one is empty.
std::string read_some(int fd);

/// Appends `bytes` and keeps the last 8 KB.
void append_to_tail(std::string& tail, const std::string& bytes);

/// These block. They return false or nullopt when the peer has hung up, and never raise SIGPIPE.
bool send_job(int socket, const Job& job);
bool send_result(int socket, const JobResult& result);
std::optional<Job> receive_job(int socket);
std::optional<JobResult> receive_result(int socket);

/// For the ranks that another launcher starts. Both throw Error.
void save_job(const std::filesystem::path& file, const Job& job);
Job load_job(const std::filesystem::path& file);

}  // namespace rankwise::process
