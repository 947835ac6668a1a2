#include "process/job_message.hpp"

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "process/supervisor.hpp"

namespace rankwise::process {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SandboxPlan, private_dir, shared, anchors, overlay, tracer, landlock)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, command, ranks, environment, merges_output, temporary)

namespace {

// CBOR and not JSON text, because arguments and paths need not be valid UTF-8.
std::vector<std::uint8_t> encode(const Job& job) {
  nlohmann::json message = job;
  if (job.sandbox) {
    message["sandbox"] = *job.sandbox;
  }
  return nlohmann::json::to_cbor(message);
}

Job decode(const nlohmann::json& message) {
  auto job = message.get<Job>();
  if (message.contains("sandbox")) {
    job.sandbox = message.at("sandbox").get<SandboxPlan>();
  }
  return job;
}

// `transfer` is send or recv.
template <typename Transfer>
bool transfer_all(Transfer transfer, int socket, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(transfer(socket, static_cast<char*>(data) + done, size - done, MSG_NOSIGNAL));
    if (count <= 0) {
      return false;
    }
    done += static_cast<size_t>(count);
  }
  return true;
}

// A message of one byte that carries one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

bool send_descriptor(int socket, int descriptor) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof descriptor);
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message.header, MSG_NOSIGNAL)) == 1;
}

base::Descriptor receive_descriptor(int socket) {
  DescriptorMessage message;
  int descriptor = -1;
  if (TEMP_FAILURE_RETRY(recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC)) == 1 &&
      message.header.msg_controllen > 0) {
    std::memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof descriptor);
  }
  return base::Descriptor(descriptor);
}

}  // namespace

bool send_job(int socket, const Job& job, const std::vector<base::Descriptor>& descriptors) {
  std::vector<std::uint8_t> bytes = encode(job);
  size_t size = bytes.size();
  return transfer_all(send, socket, &size, sizeof size) && transfer_all(send, socket, bytes.data(), size) &&
         std::ranges::all_of(descriptors,
                             [&](const base::Descriptor& fd) { return send_descriptor(socket, fd.get()); });
}

std::optional<JobMessage> receive_job(int socket) {
  size_t size = 0;
  std::vector<std::uint8_t> bytes(transfer_all(recv, socket, &size, sizeof size) ? size : 0);
  if (bytes.empty() || !transfer_all(recv, socket, bytes.data(), size)) {
    return std::nullopt;
  }
  JobMessage message{decode(nlohmann::json::from_cbor(bytes)), {}};
  allow_descriptors_for(message.job);
  while (std::ssize(message.descriptors) <= message.job.processes() * message.job.pipes_per_rank()) {
    if (!message.descriptors.emplace_back(receive_descriptor(socket))) {
      return std::nullopt;
    }
  }
  return message;
}

void save_job(const std::filesystem::path& file, const Job& job) {
  const std::vector<std::uint8_t> bytes = encode(job);
  base::AtomicFile output(file);
  output.append(std::string(bytes.begin(), bytes.end()));
  output.publish();
}

Job load_job(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    base::throw_errno("cannot read " + file.string());
  }
  return decode(nlohmann::json::from_cbor(std::vector<std::uint8_t>(std::istreambuf_iterator<char>(stream), {})));
}

}  // namespace rankwise::process
