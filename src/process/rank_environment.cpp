#include "process/rank_environment.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdlib>

#include "base/descriptor.hpp"

namespace rankwise::process {

Rendezvous plan_rendezvous() {
  // The wildcard address, because that is where rank 0's store will listen.
  const base::Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (!probe || bind(probe.get(), generic, size) != 0 || getsockname(probe.get(), generic, &size) != 0) {
    base::throw_errno("cannot find a free port");
  }
  return {ntohs(address.sin_port), "rankwise-" + std::to_string(getpid())};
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
  set_variables(job.environment);
}

void set_variables(const Environment& variables) {
  for (const auto& [name, value] : variables) {
    setenv(name.c_str(), value.c_str(), 1);
  }
}

}  // namespace rankwise::process
