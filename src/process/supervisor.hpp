#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"
#include "process/job.hpp"

// The supervisor is the parent of a job's ranks. It times their exits however busy its client is, signals them when
// asked, and ends all that they started when the client hangs up or dies. RankGroup is the client's end.
namespace rankwise::process {

/// One packet on the control socket, from the supervisor. The client's packets are signal numbers.
struct SupervisorEvent {
  enum class Kind : std::uint8_t { kReady, kStarted, kEnded, kFailed, kRefused };
  Kind kind = Kind::kReady;
  int rank = 0;
  int value = 0;  ///< The supervisor's pid, the rank's pid, or the rank's wait status.
  double time = 0;
  std::int64_t peak_memory = 0;
};

/// `text` follows the event in its packet. It is the reason for kFailed and kRefused.
void send_event(int control, const SupervisorEvent& event, std::string_view text = {});

/// Raises the caller's limit on open descriptors if the job's pipes need that. Ranks get the original limit.
void allow_descriptors_for(const Job& job);

/// Turns a freshly forked child into the supervisor of `job`. `descriptors` are the control socket and then the writing
/// ends of each rank's pipes. `clean_up` runs when all processes are gone.
///
/// With `executes_command` the ranks execute the job's command, and the call never returns. Otherwise it returns in
/// each rank, with the rank's number, and with its variables, output and sandbox in place.
int supervise(const Job& job, std::vector<base::Descriptor> descriptors, bool executes_command,
              const std::function<void()>& clean_up = {}) noexcept;

}  // namespace rankwise::process
