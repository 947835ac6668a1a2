#include "process/rank_environment.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

#include "base/descriptor.hpp"

namespace rankwise::process {
namespace {

constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";

// The name of the visible device with this index. Empty if there is none.
std::string visible_device(int index) {
  const char* list = std::getenv(kVisibleDevices);
  std::istringstream names(list == nullptr ? "" : list);
  std::string name;
  for (int i = 0; i <= index; ++i) {
    name = std::getline(names, name, ',') ? name : "";
  }
  return list == nullptr ? std::to_string(index) : name;
}

// Binds the wildcard address, where rank 0's store will listen. Returns the port, or 0 if it is taken.
int try_port(int port) {
  const base::Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(static_cast<std::uint16_t>(port))};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const bool is_bound = probe && bind(probe.get(), generic, size) == 0 && getsockname(probe.get(), generic, &size) == 0;
  return is_bound ? ntohs(address.sin_port) : 0;
}

}  // namespace

// Seconds pass until the store listens. In its own range, the kernel may give the port to any connection meanwhile.
Rendezvous plan_rendezvous() {
  constexpr int kLowestPort = 15000;
  constexpr int kAttempts = 16;
  int kernels_lowest = 0;
  std::ifstream("/proc/sys/net/ipv4/ip_local_port_range") >> kernels_lowest;
  std::random_device random;
  int port = 0;
  for (int attempt = 0; attempt < kAttempts && port == 0 && kernels_lowest > kLowestPort; ++attempt) {
    port = try_port(std::uniform_int_distribution(kLowestPort, kernels_lowest - 1)(random));
  }
  if (port = port == 0 ? try_port(0) : port; port == 0) {
    base::throw_errno("cannot find a free port");
  }
  return {port, "rankwise-" + std::to_string(getpid())};
}

void set_rank_environment(const Job& job, const Rendezvous& rendezvous, int rank) {
  const std::string index = std::to_string(rank);
  const std::string size = std::to_string(job.ranks);
  const Environment variables = {
      {"RANK", index},
      {"LOCAL_RANK", index},
      {"ROLE_RANK", index},
      {"WORLD_SIZE", size},
      {"LOCAL_WORLD_SIZE", size},
      {"ROLE_WORLD_SIZE", size},
      {"GROUP_RANK", "0"},
      {"GROUP_WORLD_SIZE", "1"},
      {"ROLE_NAME", "default"},
      {"MASTER_ADDR", "127.0.0.1"},
      {"MASTER_PORT", std::to_string(rendezvous.port)},
      {"TORCHELASTIC_RUN_ID", rendezvous.run_id},
      {"TORCHELASTIC_RESTART_COUNT", "0"},
      {"TORCHELASTIC_MAX_RESTARTS", "0"},
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
  };
  for (const auto& [name, value] : variables) {
    if (job.ranks == 0) {
      unsetenv(name.c_str());
    } else {
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", 0);
  if (job.ranks > 0 && job.environment.contains(kVirtualLocalRank)) {
    set_variables({{"LOCAL_RANK", "0"}, {kVisibleDevices, visible_device(rank)}});
  }
  set_variables(job.environment);
}

void set_variables(const Environment& variables) {
  for (const auto& [name, value] : variables) {
    setenv(name.c_str(), value.c_str(), 1);
  }
}

}  // namespace rankwise::process
