#include "failure/run/live_job.hpp"

#include <fmt/format.h>

#include <csignal>

#include "base/clock.hpp"
#include "base/proc.hpp"
#include "base/wait_status.hpp"
#include "failure/evidence/exit_status.hpp"
#include "process/interrupt.hpp"
#include "process/process_tree.hpp"

namespace rankwise::failure {
namespace {

constexpr int kStepMilliseconds = 10;
constexpr double kFilterSeconds = 0.05;
constexpr double kReapingSeconds = 1;
// `timeout` signals its child and then its whole group, which is one request and not two.
constexpr double kDuplicateSignalSeconds = 0.02;

std::unique_ptr<process::RankGroup> start_ranks(JobSetup& setup, const CrashWatch& crashes) {
  if (setup.catches_crashes) {
    setup.job.environment.merge(crashes.environment(setup.server != nullptr));
  }
  return setup.server != nullptr ? setup.server->start(setup.job, setup.poll)
                                 : std::make_unique<process::RankGroup>(setup.job);
}

// Whether `crash` ends the rank. A wrapper may survive its program's crash, or exit with 128 plus the signal.
bool dies_of(const process::RankProcess& process, const Crash* crash) {
  if (crash == nullptr) {
    return false;
  }
  return process.status ? base::shell_status(*process.status) == base::kShellSignalBase + crash->signal
                        : crash->process == process.pid;
}

}  // namespace

LiveJob::LiveJob(JobSetup setup)
    : evidence_(setup.evidence),
      group_(start_ranks(setup, crashes_)),
      relay_(group_->ranks(), setup.output, setup.errors, setup.logs) {}

std::vector<int> LiveJob::step(int milliseconds) {
  std::vector<int> printed = relay_.pump(milliseconds, {group_->descriptor(), crashes_.descriptor()});
  group_->update();
  crashes_.update(ranks(), evidence_);
  const double now = base::unix_seconds();
  for (int rank = 0; rank < std::ssize(ranks()); ++rank) {
    const process::RankProcess& process = ranks()[rank];
    // Compare shell statuses, because the killed process may be a wrapper's child.
    if (process.status && base::shell_status(*process.status) == base::kShellSignalBase + SIGKILL &&
        !killed_for_memory_.contains(rank)) {
      killed_for_memory_[rank] = memory_kills_.evidence_for(process.pid, now);
    }
  }
  if (now >= next_memory_check_) {
    next_memory_check_ = now + 1;
    memory_kills_.update(now);
  }
  return printed;
}

bool LiveJob::has_death() {
  for (int rank = 0; rank < std::ssize(ranks()); ++rank) {
    if (ranks()[rank].status.value_or(0) != 0 || dies_of(ranks()[rank], crashes_.of(rank))) {
      return true;
    }
  }
  return false;
}

JobStatus LiveJob::status() {
  step(0);
  relay_.catch_up();
  const auto children = all_ended() ? process::Children{} : process::children_by_parent();
  JobStatus job{.world = static_cast<int>(ranks().size())};
  for (int rank = 0; rank < job.world; ++rank) {
    job.ranks.push_back(status_of_rank(rank, process::working_process(ranks()[rank].pid, children)));
  }
  return job;
}

RankStatus LiveJob::status_of_rank(int rank, pid_t worker) {
  process::RankProcess& process = group_->ranks()[rank];
  const Crash* crash = dies_of(process, crashes_.of(rank)) ? crashes_.of(rank) : nullptr;
  RankExit exit{.rank = rank, .seconds = process.ended, .log_tail = relay_.tail(rank)};
  if (crash != nullptr) {
    exit.signal = crash->signal;
    exit.seconds = crash->time;
  } else if (process.status) {
    exit.set_wait_status(*process.status);
  } else {
    exit.ended_by_launcher = true;
    exit.seconds = base::unix_seconds();
  }
  RankStatus status = status_of_exit(exit);
  status.killed_for_memory = killed_for_memory_.contains(rank) ? killed_for_memory_[rank] : "";
  if (crash != nullptr) {
    status.native_stack = crash->stack.frames;
    note_missing_stack(crash->stack.error);
  } else if (!process.status) {
    const base::ProcStatus proc = base::status_of(worker);
    status.frozen = proc.is_stopped || base::status_of(process.pid).is_stopped;
    process.peak_memory = proc.peak_memory;  // A killed wrapper's peak would leave out its child's.
  }
  return status;
}

void LiveJob::add_native_stacks(JobStatus& job, double seconds) {
  const double deadline = base::unix_seconds() + seconds;
  const auto children = process::children_by_parent();
  for (const bool waiting : {false, true}) {
    for (RankStatus& status : job.ranks) {
      const bool is_its_turn = (status.wait.has_value() && !status.frozen) == waiting;
      if (is_its_turn && status.end == RankStatus::End::kAlive && status.rank < std::ssize(ranks()) &&
          base::unix_seconds() < deadline) {
        NativeStack stack = stack_of(process::working_process(ranks()[status.rank].pid, children));
        status.native_stack = std::move(stack.frames);
        note_missing_stack(stack.error);
      }
    }
  }
}

void LiveJob::note_missing_stack(const std::string& reason) {
  const std::string note = "a rank's native frames are missing: " + reason;
  if (!reason.empty() && std::ranges::count(notes_, note) == 0) {
    notes_.push_back(note);
  }
}

bool LiveJob::is_dumping_core() {
  for (int rank = 0; rank < std::ssize(ranks()); ++rank) {
    const Crash* crash = crashes_.of(rank);
    if (!ranks()[rank].status &&
        base::status_of(crash != nullptr ? crash->process : ranks()[rank].pid).is_dumping_core) {
      return true;
    }
  }
  return false;
}

// The wrapped processes that handle `signal`. Their shell dies of it at once, while they may be writing a checkpoint.
std::vector<pid_t> LiveJob::wrapped_handlers_of(int signal) {
  std::vector<pid_t> handlers;
  const auto children = process::children_by_parent();
  for (const process::RankProcess& rank : ranks()) {
    if (rank.pid > 0 && !rank.status) {
      std::ranges::copy_if(process::wrapped_processes(rank.pid, children), std::back_inserter(handlers),
                           [&](pid_t pid) { return getpgid(pid) == rank.pid && base::status_of(pid).handles(signal); });
    }
  }
  return handlers;
}

void LiveJob::ask_to_end(int signal, double seconds) {
  const double start = base::unix_seconds();
  int interrupts = process::interrupts_received();
  const bool was_interrupted = interrupts > 0;
  std::vector<pid_t> handlers = wrapped_handlers_of(signal);
  group_->signal(signal);
  group_->signal(SIGCONT);
  bool has_explained = !was_interrupted;
  // SIGKILL would cut a core file off.
  while ((!all_ended() || !handlers.empty()) && (base::unix_seconds() < start + seconds || is_dumping_core())) {
    step(kStepMilliseconds);
    std::erase_if(handlers, [](pid_t pid) { return base::status_of(pid).parent == 0; });
    const double waited = base::unix_seconds() - start;
    if (was_interrupted && waited < kDuplicateSignalSeconds) {
      interrupts = process::interrupts_received();
    } else if (process::interrupts_received() > interrupts) {
      return;
    }
    if (waited > 1 && !std::exchange(has_explained, true)) {
      relay_.say(fmt::format("rankwise: the ranks have {} s to end; interrupt again to kill them now\n", seconds));
    }
  }
}

void LiveJob::end(int signal, double seconds) {
  if (!all_ended()) {
    ask_to_end(signal, seconds);
  }
  // A rank's last output may still be on its way through a filter such as tee.
  for (const double deadline = base::unix_seconds() + kFilterSeconds;
       all_ended() && relay_.has_writers() && base::unix_seconds() < deadline;) {
    step(kStepMilliseconds);
  }
  group_->signal(SIGKILL);
  for (const double deadline = base::unix_seconds() + kReapingSeconds;
       !all_ended() && base::unix_seconds() < deadline;) {
    step(kStepMilliseconds);
  }
  if (!group_->end()) {
    notes_.emplace_back("a process of the job has outlasted SIGKILL, in a system call that cannot be interrupted");
  }
  const double deadline = base::unix_seconds() + kReapingSeconds;
  relay_.finish([&] { return process::interrupts_received() > 0 && base::unix_seconds() > deadline; });
}

std::vector<std::string> LiveJob::notes() const {
  std::vector<std::string> notes = notes_;
  if (!relay_.log_error().empty()) {
    notes.push_back(relay_.log_error());
  }
  return notes;
}

}  // namespace rankwise::failure
