#include "failure/evidence/python_evidence.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "failure/blame/first_failure.hpp"
#include "failure/blame/rank_details.hpp"
#include "failure/evidence/python_ranks.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using End = RankStatus::End;
using Processes = std::map<int, const PythonProcess*>;

const PythonProcess::Snapshot& snapshot_of(const PythonProcess& process, const RankStatus& rank) {
  return rank.end == End::kAlive && process.when_asked ? *process.when_asked : process.at_end;
}

PythonProcess::Snapshot snapshot_of(const Processes& processes, const RankStatus& rank) {
  return processes.contains(rank.rank) ? snapshot_of(*processes.at(rank.rank), rank) : PythonProcess::Snapshot{};
}

void add_signal(const PythonProcess& process, RankStatus& rank) {
  // A wrapper turns its child's signal into an exit status, or outlives it.
  const bool is_hidden = rank.end != End::kSignalled && !has_finished(rank) && !process.when_asked;
  if (process.fatal_signal != 0 && is_hidden) {
    rank.end = End::kSignalled;
    rank.status = process.fatal_signal;
    rank.error = rank.status == SIGABRT ? rank.error : std::nullopt;
  }
  const bool crashed = rank.end == End::kSignalled && process.fatal_signal != 0;
  rank.was_exiting = rank.end == End::kSignalled && process.at_end.exit && process.at_end.exit->status.value_or(0) == 0;
  rank.native_stack = crashed && rank.native_stack.empty() ? process.native_stack : rank.native_stack;
  const std::vector<std::string>& stack = crashed ? process.fatal_stack : process.stack;
  rank.python_stack = stack.empty() ? shown_frames(process, rank.python_stack) : stack;
}

void add_exception(const PythonProcess& process, RankStatus& rank) {
  const PythonProcess::Snapshot& snapshot = snapshot_of(process, rank);
  if (snapshot.raised_in_thread) {
    rank.thread_error = snapshot.raised_in_thread->error;
  }
  const auto is_consequence = [](const RankError& error) { return error.kind >= RankError::Kind::kLostPeer; };
  if (snapshot.raised && (!snapshot.raised->caught || is_consequence(snapshot.raised->error))) {
    rank.error = snapshot.raised->error;
  } else if (rank.end == End::kAlive && !(snapshot.exit && snapshot.exit->status != 0)) {
    // The rank still runs, so any traceback in its output is of an exception that it survived.
    rank.error = rank.thread_error && is_consequence(*rank.thread_error) ? rank.thread_error : std::nullopt;
  }
}

// A rank closes its connections long before its interpreter has shut down.
void add_exits(const Processes& processes, JobStatus& job) {
  const auto needs_peers = [&](const RankStatus& rank) {
    const std::optional<PythonProcess::Exit> exit = snapshot_of(processes, rank).exit;
    return !has_finished(rank) && (!exit || exit->status != 0);
  };
  // If no other rank needs it any more, a rank that is stuck in its shutdown counts as hung, not as exited.
  const bool is_needed = std::ssize(job.ranks) < job.world || std::ranges::any_of(job.ranks, needs_peers);
  for (RankStatus& rank : job.ranks) {
    const std::optional<PythonProcess::Exit> exit = snapshot_of(processes, rank).exit;
    if (!exit || rank.end == End::kSignalled) {
      continue;
    }
    if (rank.end != End::kExited && exit->status && (exit->status != 0 || is_needed || rank.end == End::kUnknown)) {
      rank.end = End::kExited;
      rank.status = *exit->status;
    }
    if (rank.end == End::kExited && exit->status.value_or(rank.status) == rank.status) {
      rank.ended = exit->time;
      rank.python_stack = exit->stack;
    }
  }
}

// Blames an exception that RPC passed on to a caller on the worker that raised it, although that worker lives on.
void trace_remote_exceptions(const Processes& processes, JobStatus& job) {
  for (RankStatus& caller : job.ranks) {
    const auto raised = snapshot_of(processes, caller).raised;
    if (!caller.error || has_finished(caller) || is_victim(caller) || !raised || !raised->remote_rank ||
        raised->remote_rank == caller.rank) {
      continue;
    }
    const auto worker = std::ranges::find(job.ranks, *raised->remote_rank, &RankStatus::rank);
    if (worker == job.ranks.end()) {
      caller.error->text += fmt::format(" (raised on RPC worker {})", *raised->remote_rank);
      continue;
    }
    if (!worker->error || is_victim(*worker) || has_finished(*worker)) {
      worker->error = caller.error;
      worker->end = has_finished(*worker) ? End::kUnknown : worker->end;
    }
    caller.error->kind = RankError::Kind::kLostPeer;
  }
}

// Programs do ordinary work in except clauses, so a caught exception counts only if nothing else explains a lost peer.
void add_caught_exceptions(const Processes& processes, JobStatus& job) {
  const auto lost_a_peer = [](const RankStatus& rank) {
    return rank.error && rank.error->kind == RankError::Kind::kLostPeer;
  };
  const bool is_unexplained = !job.hung && std::ranges::any_of(job.ranks, lost_a_peer) &&
                              std::ranges::all_of(job.ranks, [&](const RankStatus& rank) {
                                return lost_a_peer(rank) || (rank.end == End::kAlive && !rank.error);
                              });
  for (RankStatus& rank : job.ranks) {
    if (const auto raised = snapshot_of(processes, rank).raised; is_unexplained && raised && !rank.error) {
      rank.error = raised->error;
    }
  }
}

void add_evidence(const Processes& processes, JobStatus& job) {
  for (const auto& [number, process] : processes) {
    auto rank = std::ranges::find(job.ranks, number, &RankStatus::rank);
    if (rank == job.ranks.end()) {
      rank = job.ranks.insert(rank, {.rank = number, .end = process->when_asked ? End::kAlive : End::kUnknown});
    }
    rank->polls = process->polls;
    add_signal(*process, *rank);
    add_exception(*process, *rank);
  }
  add_exits(processes, job);
  trace_remote_exceptions(processes, job);
  add_caught_exceptions(processes, job);
}

// Of the Python processes below a launched rank, the rank is the one that joined the job's group, or else the latest.
Processes launched_ranks(const std::vector<PythonProcess>& all, int world) {
  const auto priority = [](const PythonProcess& process) {
    return process.group_world == 0 ? 0 : (process.nested ? 1 : 2);
  };
  Processes ranks;
  for (const PythonProcess& process : all) {
    if (!process.nested || world == 0 || process.group_world == world) {
      const PythonProcess*& chosen = ranks[process.rank];
      chosen = chosen == nullptr || priority(process) >= priority(*chosen) ? &process : chosen;
    }
  }
  return ranks;
}

// The ranks of the last process group in `all` whose members `is_spawned` accepts.
JobStatus status_of_last_group(const std::vector<PythonProcess>& all, JobStatus job, const auto& is_spawned) {
  Processes ranks;
  for (const PythonProcess& process : all) {
    if (is_spawned(process)) {
      ranks[process.group_rank] = &process;
      job.world = process.group_world;
    }
  }
  std::erase_if(ranks, [&](const auto& entry) { return entry.second->group_world != job.world; });
  add_evidence(ranks, job);
  return job;
}

// The status of the ranks that the launched processes spawned, if it explains more than `job` does.
std::optional<JobStatus> spawned_status(const std::vector<PythonProcess>& all, const JobStatus& job) {
  const auto is_spawned = [&](const PythonProcess& each) { return job.world > 0 && each.group_world > job.world; };
  JobStatus spawned = status_of_last_group(all, {.hung = job.hung, .fault = job.fault}, is_spawned);
  for (RankStatus& rank : spawned.ranks) {
    if (const auto same = std::ranges::find(job.ranks, rank.rank, &RankStatus::rank); same != job.ranks.end()) {
      rank.wait = same->wait;
    }
  }
  const bool has_culprit = std::ranges::any_of(spawned.ranks, [](const RankStatus& rank) {
    return rank.error ? rank.error->kind != RankError::Kind::kLostPeer : has_ended_badly(rank);
  });
  const bool passed = std::ranges::all_of(job.ranks, has_finished);
  return !spawned.ranks.empty() && !passed && (job.hung || has_culprit) ? std::optional(spawned) : std::nullopt;
}

}  // namespace

std::optional<JobStatus> crashed_spawned_ranks(const fs::path& folder, int launched) {
  // PyTorch's distributed tests pass a skip to their parent as an exit status.
  constexpr int kFirstSkipStatus = 70;
  constexpr int kLastSkipStatus = 99;
  const JobStatus job = status_of_last_group(read_python_processes({folder}), {}, [&](const PythonProcess& process) {
    return process.group_world > (process.nested ? 0 : std::max(launched, 1));
  });
  const bool has_crash = std::ranges::any_of(job.ranks, [](const RankStatus& rank) {
    const bool is_skip = rank.status >= kFirstSkipStatus && rank.status <= kLastSkipStatus;
    return rank.end == End::kExited ? rank.status != 0 && !is_skip
                                    : rank.end == End::kSignalled || rank.error.has_value();
  });
  return has_crash && !first_failure(job).empty() ? std::optional(job) : std::nullopt;
}

void add_python_evidence(const fs::path& folder, JobStatus& job) { add_python_evidence(std::vector{folder}, job); }

void add_python_evidence(const std::vector<fs::path>& folders, JobStatus& job) {
  std::vector<PythonProcess> processes = read_python_processes(folders);
  // Ignore a Python process that has ended without joining the job, if the wrapper that started it still runs.
  std::erase_if(processes, [&](const PythonProcess& process) {
    const auto rank = std::ranges::find(job.ranks, process.rank, &RankStatus::rank);
    return rank != job.ranks.end() && rank->end == End::kAlive && process.group_world == 0 && !process.when_asked &&
           process.stack.empty() && is_gone(process);
  });
  if (auto spawned = spawned_status(processes, job)) {
    job = std::move(*spawned);
  } else {
    add_evidence(launched_ranks(processes, job.world), job);
  }
}

}  // namespace rankwise::failure
