#include "runtime/backend/shm/segment_exchange.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/host.hpp"

namespace rankwise::runtime {
namespace {

constexpr std::string_view kJoining = "joining the group";

struct Handshake {
  std::uint32_t version;
  std::int32_t rank;
  std::int32_t size;
};

class Address {
 public:
  explicit Address(std::string_view name) {
    // The leading zero byte puts the address in the abstract namespace.
    const std::string text = fmt::format("rankwise-{}-{:016x}", ::geteuid(), XXH64(name.data(), name.size(), 0));
    std::ranges::copy(text, std::begin(address_.sun_path) + 1);
    size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t size_;
};

/// The text of a rejection or, if that is empty, the segment's descriptor.
struct Reply {
  std::array<char, 256> text{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  iovec body{text.data(), text.size()};
  msghdr header{.msg_iov = &body, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

base::Descriptor new_socket() {
  base::Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) {
    base::throw_errno("cannot open a socket to share memory");
  }
  return socket;
}

bool is_own_user(const base::Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

bool readable_by(const base::Descriptor& socket, Clock::time_point deadline) {
  pollfd wanted{socket.get(), POLLIN, 0};
  while (::poll(&wanted, 1, static_cast<int>(kLivenessPeriod.count())) <= 0) {
    if (Clock::now() > deadline) {
      return false;
    }
  }
  return true;
}

PeerError join_timeout(const Members& members, Timeout timeout, std::span<const int> ranks) {
  constexpr const char* kAdvice = "; all ranks must run on one host, as one user";
  return PeerError{members.error(kJoining, failure::PeerTimeout{timeout, members.job_ranks(ranks), {}, kAdvice})};
}

/// Empty if the client is accepted.
std::string rejection_of(const Handshake& client, const Members& members, const std::vector<int>& awaited) {
  if (client.version != kLayoutVersion) {
    return "the ranks run different versions of Rankwise";
  }
  if (client.size != members.size()) {
    return fmt::format("rank {} has world size {}, and rank 0 has {}", client.rank, client.size, members.size());
  }
  return std::ranges::count(awaited, client.rank) == 0 ? fmt::format("two processes are rank {}", client.rank) : "";
}

void answer(const base::Descriptor& client, const base::Descriptor& memory, const std::string& rejection) {
  Reply reply;
  rejection.copy(reply.text.data(), reply.text.size() - 1);
  if (rejection.empty()) {
    cmsghdr* rights = CMSG_FIRSTHDR(&reply.header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int number = memory.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  } else {
    reply.header.msg_controllen = 0;
  }
  // A client that has died meanwhile is reported as missing in the group's first round.
  ::sendmsg(client.get(), &reply.header, MSG_NOSIGNAL);
}

void serve_segment(const base::Descriptor& memory, const Address& address, const Members& members, Timeout timeout) {
  const base::Descriptor listener = new_socket();
  if (::bind(listener.get(), address.get(), address.size()) != 0 || ::listen(listener.get(), kMaxRanks) != 0) {
    base::throw_errno(
        fmt::format("{}: cannot listen for the others; is another job starting with the same MASTER_PORT?",
                    members.where(kJoining)));
  }
  const Clock::time_point deadline = deadline_after(timeout);
  std::vector<int> awaited = Members::all(0, members.size()).in_job;
  std::erase(awaited, 0);
  while (!awaited.empty()) {
    if (!readable_by(listener, deadline) || Clock::now() > deadline) {
      throw join_timeout(members, timeout, awaited);
    }
    const base::Descriptor client(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    Handshake handshake{};
    if (!client || !is_own_user(client) || !readable_by(client, deadline) ||
        ::recv(client.get(), &handshake, sizeof handshake, 0) != sizeof handshake) {
      continue;
    }
    const std::string rejection = rejection_of(handshake, members, awaited);
    answer(client, memory, rejection);
    if (!rejection.empty()) {
      throw base::Error(fmt::format("{}: {}", members.where(kJoining), rejection));
    }
    std::erase(awaited, handshake.rank);
  }
}

base::Descriptor request_segment(const Address& address, const Members& members, Timeout timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  const base::Descriptor server = new_socket();
  for (std::chrono::microseconds pause(100); ::connect(server.get(), address.get(), address.size()) != 0;
       pause = std::min<std::chrono::microseconds>(2 * pause, std::chrono::milliseconds(10))) {
    if (Clock::now() > deadline) {
      throw join_timeout(members, timeout, std::array{0});
    }
    std::this_thread::sleep_for(pause);
  }
  if (!is_own_user(server)) {
    throw base::Error(fmt::format("{}: another user's process answers in place of rank 0", members.where(kJoining)));
  }
  const Handshake handshake{kLayoutVersion, members.rank, members.size()};
  ::send(server.get(), &handshake, sizeof handshake, MSG_NOSIGNAL);
  if (!readable_by(server, deadline)) {
    throw join_timeout(members, timeout, std::array{0});
  }
  Reply reply;
  if (::recvmsg(server.get(), &reply.header, MSG_CMSG_CLOEXEC) <= 0) {
    throw PeerError(
        members.error(kJoining, failure::LostPeer{{members.in_job[0]}, failure::LostPeer::State::kDisconnected}));
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&reply.header);
  if (rights == nullptr) {
    reply.text.back() = '\0';
    throw base::Error(fmt::format("{}: {}", members.where(kJoining),
                                  reply.text[0] != '\0' ? reply.text.data() : "this process has too many open files"));
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return base::Descriptor(number);
}

}  // namespace

std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  // Machines restored from one snapshot share a boot id, but rarely a host name as well.
  return fmt::format("{} {} {} {}", boot, base::host_name(), network.st_ino, ::geteuid());
}

std::string unique_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

std::shared_ptr<Segment> share_segment(std::string_view name, const Members& members, Timeout timeout) {
  const Address address(name);
  const base::Descriptor memory =
      members.rank == 0 ? Segment::create(members.size()) : request_segment(address, members, timeout);
  if (members.rank == 0 && members.size() > 1) {
    serve_segment(memory, address, members, timeout);
  }
  return std::make_shared<Segment>(memory, members.size());
}

}  // namespace rankwise::runtime
