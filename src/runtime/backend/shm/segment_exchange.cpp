#include "runtime/backend/shm/handover.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace rankwise::shm {
namespace {

constexpr std::string_view kJoining = "joining the group";

struct Greeting {
  std::uint32_t version;
  std::int32_t rank;
  std::int32_t size;
};

class Address {
 public:
  explicit Address(std::string_view name) {
    // The leading zero byte puts it in the abstract namespace.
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

/// A text and, unless the text is a refusal, the segment's descriptor.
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
  while (::poll(&wanted, 1, static_cast<int>(kWatchPeriod.count())) <= 0) {
    if (Clock::now() > deadline) {
      return false;
    }
  }
  return true;
}

PeerError missing(const Members& members, Timeout timeout, std::span<const int> ranks) {
  return PeerError{fmt::format("{}: timed out after {:g} s waiting for {}; all ranks must run on one host, as one user",
                               members.where(kJoining), std::chrono::duration<double>(timeout).count(),
                               members.name(ranks))};
}

/// Empty if the guest is welcome.
std::string objection_to(const Greeting& guest, const Members& members, const std::vector<int>& awaited) {
  if (guest.version != kLayoutVersion) {
    return "the ranks run different versions of Rankwise";
  }
  if (guest.size != members.size()) {
    return fmt::format("rank {} has world size {}, and rank 0 has {}", guest.rank, guest.size, members.size());
  }
  return std::ranges::count(awaited, guest.rank) == 0 ? fmt::format("two processes are rank {}", guest.rank) : "";
}

void answer(const base::Descriptor& guest, const base::Descriptor& memory, const std::string& objection) {
  Reply reply;
  objection.copy(reply.text.data(), reply.text.size() - 1);
  if (objection.empty()) {
    cmsghdr* rights = CMSG_FIRSTHDR(&reply.header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int number = memory.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  } else {
    reply.header.msg_controllen = 0;
  }
  // A guest that has died meanwhile is found missing at the group's first round.
  ::sendmsg(guest.get(), &reply.header, MSG_NOSIGNAL);
}

void hand_out(const base::Descriptor& memory, const Address& address, const Members& members, Timeout timeout) {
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
      throw missing(members, timeout, awaited);
    }
    const base::Descriptor guest(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    Greeting greeting{};
    if (!guest || !is_own_user(guest) || !readable_by(guest, deadline) ||
        ::recv(guest.get(), &greeting, sizeof greeting, 0) != sizeof greeting) {
      continue;
    }
    const std::string objection = objection_to(greeting, members, awaited);
    answer(guest, memory, objection);
    if (!objection.empty()) {
      throw base::Error(fmt::format("{}: {}", members.where(kJoining), objection));
    }
    std::erase(awaited, greeting.rank);
  }
}

base::Descriptor fetch(const Address& address, const Members& members, Timeout timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  const base::Descriptor host = new_socket();
  for (std::chrono::microseconds pause(100); ::connect(host.get(), address.get(), address.size()) != 0;
       pause = std::min<std::chrono::microseconds>(2 * pause, std::chrono::milliseconds(10))) {
    if (Clock::now() > deadline) {
      throw missing(members, timeout, std::array{0});
    }
    std::this_thread::sleep_for(pause);
  }
  if (!is_own_user(host)) {
    throw base::Error(fmt::format("{}: another user's process answers in place of rank 0", members.where(kJoining)));
  }
  const Greeting greeting{kLayoutVersion, members.rank, members.size()};
  ::send(host.get(), &greeting, sizeof greeting, MSG_NOSIGNAL);
  if (!readable_by(host, deadline)) {
    throw missing(members, timeout, std::array{0});
  }
  Reply reply;
  if (::recvmsg(host.get(), &reply.header, MSG_CMSG_CLOEXEC) <= 0) {
    throw PeerError(fmt::format("{}: lost a peer: {} is gone", members.where(kJoining), members.name(0)));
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
  // Machines restored from one snapshot share a boot id, but rarely a name as well.
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return fmt::format("{} {} {} {}", boot, name.data(), network.st_ino, ::geteuid());
}

std::string unique_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

std::shared_ptr<Segment> share_segment(std::string_view name, const Members& members, Timeout timeout) {
  const Address address(name);
  const base::Descriptor memory =
      members.rank == 0 ? Segment::create(members.size()) : fetch(address, members, timeout);
  if (members.rank == 0 && members.size() > 1) {
    hand_out(memory, address, members, timeout);
  }
  return std::make_shared<Segment>(memory, members.size());
}

}  // namespace rankwise::shm
