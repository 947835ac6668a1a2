#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/descriptor.hpp"
#include "process/job.hpp"

// A job as bytes, for a fork server and for the ranks that another launcher starts.
namespace rankwise::process {

struct JobMessage {
  Job job;
  std::vector<base::Descriptor> descriptors;  ///< The control socket and the ranks' pipes, as `supervise` takes them.
};

/// These two block on a stream socket. They return false or nullopt if the peer has hung up, and never raise SIGPIPE.
bool send_job(int socket, const Job& job, const std::vector<base::Descriptor>& descriptors);
std::optional<JobMessage> receive_job(int socket);

/// A job in a file. These two throw Error.
void save_job(const std::filesystem::path& file, const Job& job);
Job load_job(const std::filesystem::path& file);

}  // namespace rankwise::process
