#include "failure/evidence/python_evidence.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "base/error.hpp"
#include "failure/blame/account.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/evidence/python_process.hpp"
#include "failure/evidence/python_ranks.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using End = RankStatus::End;
using Processes = std::map<int, const PythonProcess*>;

const PythonProcess::Moment& moment_of(const PythonProcess& process, const RankStatus& story) {
  return story.end == End::kAlive && process.when_asked ? *process.when_asked : process.at_end;
}

void add_signal(const PythonProcess& process, RankStatus& story) {
  // A wrapper turns its child's signal into an exit status, or outlives it.
  const bool is_hidden = story.end != End::kSignalled && !has_finished(story) && !process.when_asked;
  if (process.fatal_signal != 0 && is_hidden) {
    story.end = End::kSignalled;
    story.status = process.fatal_signal;
    story.error = story.status == SIGABRT ? story.error : std::nullopt;
  }
  const bool crashed = story.end == End::kSignalled && process.fatal_signal != 0;
  if (const auto& stack = crashed ? process.fatal_stack : process.stack; !stack.empty()) {
    story.python_stack = stack;
  } else {
    story.python_stack = shown_frames(process, story.python_stack);
  }
}

void add_exception(const PythonProcess& process, RankStatus& story) {
  const PythonProcess::Moment& moment = moment_of(process, story);
  if (moment.raised_in_thread) {
    story.thread_error = moment.raised_in_thread->error;
  }
  const auto is_consequence = [](const RankError& error) { return error.kind >= RankError::Kind::kLostPeer; };
  if (moment.raised && (!moment.raised->caught || is_consequence(moment.raised->error))) {
    story.error = moment.raised->error;
  } else if (story.end == End::kAlive && !(moment.exit && moment.exit->status != 0)) {
    // Any traceback that it printed was of an exception that it survived.
    story.error = story.thread_error && is_consequence(*story.thread_error) ? story.thread_error : std::nullopt;
  }
}

// A rank closes its connections long before its interpreter has shut down.
void add_exits(const Processes& processes, JobStatus& job) {
  const auto exit_of = [&](const RankStatus& story) {
    const auto found = processes.find(story.rank);
    return found == processes.end() ? std::nullopt : moment_of(*found->second, story).exit;
  };
  // When nobody needs it any more, a rank that does not get through its shutdown hangs there.
  const bool is_needed = std::ssize(job.ranks) < job.world ||
                         std::ranges::any_of(
                             job.ranks,
                             [&](const RankStatus& story) {
                               return !has_finished(story) && (!exit_of(story) || exit_of(story)->status != 0);
                             });
  for (RankStatus& story : job.ranks) {
    const std::optional<PythonProcess::Exit> exit = exit_of(story);
    if (!exit || story.end == End::kSignalled) {
      continue;
    }
    if (story.end != End::kExited && exit->status && (exit->status != 0 || is_needed || story.end == End::kUnknown)) {
      story.end = End::kExited;
      story.status = *exit->status;
    }
    if (story.end == End::kExited && exit->status.value_or(story.status) == story.status) {
      story.ended = exit->time;
      story.python_stack = exit->stack;
    }
  }
}

// The worker lives on after it has sent its exception to the caller.
void trace_remote_exceptions(const Processes& processes, JobStatus& job) {
  for (RankStatus& caller : job.ranks) {
    const auto found = processes.find(caller.rank);
    if (found == processes.end() || !caller.error || has_finished(caller) || is_victim(caller)) {
      continue;
    }
    const auto& raised = moment_of(*found->second, caller).raised;
    if (!raised || !raised->remote_rank || raised->remote_rank == caller.rank) {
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
  const auto lost_a_peer = [](const RankStatus& story) {
    return story.error && story.error->kind == RankError::Kind::kLostPeer;
  };
  const bool is_unexplained = !job.hung && std::ranges::any_of(job.ranks, lost_a_peer) &&
                              std::ranges::all_of(job.ranks, [&](const RankStatus& story) {
                                return lost_a_peer(story) || (story.end == End::kAlive && !story.error);
                              });
  for (RankStatus& story : job.ranks) {
    if (const auto found = processes.find(story.rank); is_unexplained && found != processes.end()) {
      if (const auto& raised = moment_of(*found->second, story).raised; raised && !story.error) {
        story.error = raised->error;
      }
    }
  }
}

void add_evidence(const Processes& processes, JobStatus& job) {
  for (const auto& [rank, process] : processes) {
    auto story = std::ranges::find(job.ranks, rank, &RankStatus::rank);
    if (story == job.ranks.end()) {
      story = job.ranks.insert(story, {.rank = rank, .end = process->when_asked ? End::kAlive : End::kUnknown});
    }
    story->polls = process->polls;
    add_signal(*process, *story);
    add_exception(*process, *story);
  }
  add_exits(processes, job);
  trace_remote_exceptions(processes, job);
  add_caught_exceptions(processes, job);
}

// Of the processes that a rank runs, the one that joined the job's group is the rank. Failing that, it is the latest.
Processes launched_ranks(const std::vector<PythonProcess>& all, int world) {
  const auto claim = [](const PythonProcess& process) {
    return process.group_world == 0 ? 0 : (process.nested ? 1 : 2);
  };
  Processes ranks;
  for (const PythonProcess& process : all) {
    if (!process.nested || world == 0 || process.group_world == world) {
      const PythonProcess*& chosen = ranks[process.rank];
      chosen = chosen == nullptr || claim(process) >= claim(*chosen) ? &process : chosen;
    }
  }
  return ranks;
}

/// The story of the ranks that the launched processes spawned, if it tells more than their own.
std::optional<JobStatus> spawned_story(const std::vector<PythonProcess>& all, const JobStatus& job) {
  JobStatus spawned{.hung = job.hung, .fault = job.fault};
  Processes ranks;
  for (const PythonProcess& process : all) {
    if (job.world > 0 && process.group_world > job.world) {
      ranks[process.group_rank] = &process;
      spawned.world = process.group_world;
    }
  }
  std::erase_if(ranks, [&](const auto& entry) { return entry.second->group_world != spawned.world; });
  add_evidence(ranks, spawned);
  for (RankStatus& story : spawned.ranks) {
    if (const auto same = std::ranges::find(job.ranks, story.rank, &RankStatus::rank); same != job.ranks.end()) {
      story.wait = same->wait;
    }
  }
  const bool has_culprit = std::ranges::any_of(spawned.ranks, [](const RankStatus& story) {
    const bool ended_badly = story.end == End::kSignalled || (story.end == End::kExited && story.status != 0);
    return story.error ? story.error->kind != RankError::Kind::kLostPeer : ended_badly;
  });
  const bool passed = std::ranges::all_of(job.ranks, has_finished);
  return !ranks.empty() && !passed && (job.hung || has_culprit) ? std::optional(spawned) : std::nullopt;
}

}  // namespace

std::optional<JobStatus> crashed_spawned_ranks(const fs::path& folder, int launched) {
  // PyTorch's distributed tests pass a skip to their parent as an exit status.
  constexpr int kFirstSkipStatus = 70;
  constexpr int kLastSkipStatus = 99;
  const std::vector<PythonProcess> processes = read_python_processes({folder});
  JobStatus job;
  Processes ranks;
  for (const PythonProcess& process : processes) {
    if (process.group_world > 0 && (process.nested || process.group_world > std::max(launched, 1))) {
      ranks[process.group_rank] = &process;
      job.world = process.group_world;
    }
  }
  std::erase_if(ranks, [&](const auto& entry) { return entry.second->group_world != job.world; });
  add_evidence(ranks, job);
  const bool has_crash = std::ranges::any_of(job.ranks, [](const RankStatus& story) {
    const bool is_skip = story.status >= kFirstSkipStatus && story.status <= kLastSkipStatus;
    return story.end == End::kExited ? story.status != 0 && !is_skip
                                     : story.end == End::kSignalled || story.error.has_value();
  });
  return has_crash && !first_failure(job).empty() ? std::optional(job) : std::nullopt;
}

void add_python_evidence(const fs::path& folder, JobStatus& job) { add_python_evidence(std::vector{folder}, job); }

void add_python_evidence(const std::vector<fs::path>& folders, JobStatus& job) {
  std::vector<PythonProcess> processes = read_python_processes(folders);
  // A wrapper that is still there has gone on from a Python which was no member of the job, however that ended.
  std::erase_if(processes, [&](const PythonProcess& process) {
    const auto story = std::ranges::find(job.ranks, process.rank, &RankStatus::rank);
    return story != job.ranks.end() && story->end == End::kAlive && process.group_world == 0 && !process.when_asked &&
           process.stack.empty() && is_gone(process);
  });
  if (auto spawned = spawned_story(processes, job)) {
    job = std::move(*spawned);
  } else {
    add_evidence(launched_ranks(processes, job.world), job);
  }
}

}  // namespace rankwise::failure
