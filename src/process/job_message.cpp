#include "process/channel.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <nlohmann/json.hpp>

namespace rankwise::process {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SandboxPlan, private_dir, shared, anchors, overlay, tracer, landlock)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, command, ranks, environment, log_dir, hang_seconds, evidence, stop_file,
                                   end_file, ending_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankExit, rank, exit_code, signal, ended_by_launcher, seconds, log_tail)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobResult, ranks, hung, ended_on_request, error)

namespace {

constexpr size_t kReadBytes = 65536;
constexpr size_t kTailBytes = 8192;

// A command started with a standard stream closed would otherwise lose this descriptor when a child redirects it.
base::Descriptor above_standard_streams(base::Descriptor original) {
  base::Descriptor moved(fcntl(original.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  if (!moved) {
    base::throw_errno("cannot duplicate a descriptor");
  }
  return moved;
}

Channel adopt(const std::array<int, 2>& ends) {
  base::Descriptor ours(ends[0]);
  base::Descriptor theirs(ends[1]);
  return {above_standard_streams(std::move(ours)), above_standard_streams(std::move(theirs))};
}

template <typename Transfer>
bool transfer_all(size_t size, Transfer transfer) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = transfer(done);
    if (count > 0) {
      done += static_cast<size_t>(count);
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

bool send_bytes(int socket, const void* data, size_t size) {
  return transfer_all(size, [&](size_t done) {
    return send(socket, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
  });
}

bool receive_bytes(int socket, void* data, size_t size) {
  return transfer_all(size, [&](size_t done) { return recv(socket, static_cast<char*>(data) + done, size - done, 0); });
}

// CBOR rather than JSON text, because arguments, paths and logs need not be valid UTF-8.
bool send_message(int socket, const nlohmann::json& message) {
  const std::vector<uint8_t> bytes = nlohmann::json::to_cbor(message);
  const size_t size = bytes.size();
  return send_bytes(socket, &size, sizeof size) && send_bytes(socket, bytes.data(), size);
}

std::optional<nlohmann::json> receive_message(int socket) {
  size_t size = 0;
  if (!receive_bytes(socket, &size, sizeof size)) {
    return std::nullopt;
  }
  std::vector<uint8_t> bytes(size);
  if (!receive_bytes(socket, bytes.data(), size)) {
    return std::nullopt;
  }
  return nlohmann::json::from_cbor(bytes);
}

nlohmann::json job_message(const Job& job) {
  nlohmann::json message = job;
  if (job.sandbox) {
    message["sandbox"] = *job.sandbox;
  }
  return message;
}

Job job_in(const nlohmann::json& message) {
  auto job = message.get<Job>();
  if (message.contains("sandbox")) {
    job.sandbox = message.at("sandbox").get<SandboxPlan>();
  }
  return job;
}

}  // namespace

Channel make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    base::throw_errno("cannot create a pipe");
  }
  return adopt(ends);
}

Channel make_socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    base::throw_errno("cannot create a socket pair");
  }
  return adopt(ends);
}

std::string read_some(int fd) {
  std::string bytes(kReadBytes, '\0');
  ssize_t count = read(fd, bytes.data(), bytes.size());
  while (count < 0 && errno == EINTR) {
    count = read(fd, bytes.data(), bytes.size());
  }
  bytes.resize(count > 0 ? static_cast<size_t>(count) : 0);
  return bytes;
}

void append_to_tail(std::string& tail, const std::string& bytes) {
  tail += bytes;
  if (tail.size() > kTailBytes) {
    tail.erase(0, tail.size() - kTailBytes);
  }
}

bool send_job(int socket, const Job& job) { return send_message(socket, job_message(job)); }

void save_job(const std::filesystem::path& file, const Job& job) {
  std::ofstream stream(file, std::ios::binary);
  nlohmann::json::to_cbor(job_message(job), stream);
  if (!stream.flush()) {
    base::throw_errno("cannot write " + file.string());
  }
}

Job load_job(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    base::throw_errno("cannot read " + file.string());
  }
  return job_in(nlohmann::json::from_cbor(stream));
}

bool send_result(int socket, const JobResult& result) { return send_message(socket, result); }

std::optional<Job> receive_job(int socket) {
  const auto message = receive_message(socket);
  return message ? std::optional(job_in(*message)) : std::nullopt;
}

std::optional<JobResult> receive_result(int socket) {
  const auto message = receive_message(socket);
  return message ? std::optional(message->get<JobResult>()) : std::nullopt;
}

}  // namespace rankwise::process
