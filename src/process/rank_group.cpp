#include "process/rank_group.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>

#include "base/host.hpp"
#include "process/channel.hpp"
#include "process/keeper.hpp"
#include "process/process_tree.hpp"
#include "process/program.hpp"
#include "process/rank_environment.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {
namespace {

constexpr double kLongestEndSeconds = 10;

struct News {
  enum class Kind : std::uint8_t { kStarted, kEnded, kNotStarted };

  Kind kind = Kind::kStarted;
  int rank = 0;
  int value = 0;  // The pid, the wait status, or errno.
  double time = 0;
  std::int64_t peak_memory = 0;
};

struct Streams {
  base::Descriptor output;
  base::Descriptor errors;
};

// Each rank costs the launcher a few descriptors. Returns the limit as it was, which is what the ranks get.
rlimit allow_many_descriptors() {
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit raised{before.rlim_max, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return before;
}

// Nothing may unwind into the frames that were copied from the caller.
[[noreturn]] void live_as_rank(const Job& job, int rank) noexcept {  // NOLINT(bugprone-exception-escape)
  const int status = job.body(rank);
  std::fflush(nullptr);
  _exit(status);
}

class Keeper {
 public:
  Keeper(int socket, rlimit descriptor_limit) : socket_(socket), descriptor_limit_(descriptor_limit) {}

  void start(const Job& job, const Rendezvous& rendezvous, std::vector<Streams>& streams, std::vector<int> kept) {
    kept.push_back(socket_);
    for (const Streams& pair : streams) {
      kept.insert(kept.end(), {pair.output.get(), pair.errors.get()});
    }
    become_keeper(kept);
    prctl(PR_GET_NAME, callers_name_.data());
    prctl(PR_SET_NAME, "rank-keeper");  // So that it outlives `killall -9 rankwise`.
    for (int rank = 0; rank < job.ranks; ++rank) {
      const pid_t pid = fork();
      if (pid == 0) {
        become_rank(job, rendezvous, rank, streams);
      }
      tell(pid < 0 ? News{News::Kind::kNotStarted, rank, errno} : News{News::Kind::kStarted, rank, pid});
      running_.push_back(pid);
      streams[rank].output.reset();
      streams[rank].errors.reset();
    }
  }

  // Returns when the client hangs up.
  void serve() {
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    const base::Descriptor signals(signalfd(-1, &child_ended, SFD_NONBLOCK));
    std::array<pollfd, 2> watched{{{socket_, POLLIN, 0}, {signals.get(), POLLIN, 0}}};
    while (true) {
      poll(watched.data(), watched.size(), -1);
      read_some(signals.get());
      reap();
      if (watched[0].revents != 0) {
        int number = 0;
        if (recv(socket_, &number, sizeof number, MSG_WAITALL) != sizeof number) {
          return;
        }
        signal_ranks(number);
      }
    }
  }

  void signal_ranks(int number) const {
    for (const pid_t pid : running_) {
      // A rank that has only just been forked has no group of its own yet.
      if (pid > 0 && kill(-pid, number) != 0) {
        kill(pid, number);
      }
    }
  }

 private:
  [[noreturn]] void become_rank(const Job& job, const Rendezvous& rendezvous, int rank,
                                std::vector<Streams>& streams) const {
    try {
      setsid();  // A rank that signals its own group must not hit its peers.
      leave_keeper();
      dup2(streams[rank].output.get(), STDOUT_FILENO);
      dup2(streams[rank].errors.get(), STDERR_FILENO);
      setrlimit(RLIMIT_NOFILE, &descriptor_limit_);
      set_rank_environment(job, rendezvous, rank);
      if (job.body) {
        streams.clear();
        close(socket_);
        prctl(PR_SET_NAME, callers_name_.data());
        live_as_rank(job, rank);
      }
      exec_program(job.command);
    } catch (const std::exception&) {
      tell({News::Kind::kNotStarted, rank, errno});
    }
    _exit(kCannotStart);
  }

  void reap() {
    constexpr std::int64_t kKibibyte = 1024;
    int status = 0;
    rusage usage{};
    for (pid_t pid = 0; (pid = wait4(-1, &status, WNOHANG, &usage)) > 0;) {
      base::remove_openmp_registration(pid);
      if (const auto found = std::ranges::find(running_, pid); found != running_.end()) {
        *found = -1;
        tell({News::Kind::kEnded, static_cast<int>(found - running_.begin()), status, base::unix_seconds(),
              usage.ru_maxrss * kKibibyte});
      }
    }
  }

  void tell(const News& news) const { send(socket_, &news, sizeof news, MSG_NOSIGNAL); }

  int socket_;
  rlimit descriptor_limit_;
  std::vector<pid_t> running_;
  std::array<char, 16> callers_name_{};
};

}  // namespace

RankGroup::RankGroup(const Job& job, const std::filesystem::path& temporary)
    : program_(job.body ? "a fork" : job.command.at(0)), ranks_(job.ranks) {
  // A forked rank goes on with the caller's objects, and so needs their descriptors.
  const std::vector<int> inherited = job.body ? open_descriptors() : std::vector<int>{};
  std::fflush(nullptr);  // Or it would print the caller's buffered output again.
  const rlimit descriptor_limit = allow_many_descriptors();
  const Rendezvous rendezvous = plan_rendezvous();
  std::vector<Streams> streams;
  for (RankProcess& rank : ranks_) {
    Channel output = make_pipe();
    Channel errors = make_pipe();
    rank.output = std::move(output.ours);
    rank.errors = std::move(errors.ours);
    fcntl(rank.output.get(), F_SETFL, O_NONBLOCK);
    fcntl(rank.errors.get(), F_SETFL, O_NONBLOCK);
    streams.push_back({std::move(output.theirs), std::move(errors.theirs)});
  }
  Channel socket = make_socket_pair();
  keeper_ = fork();
  if (keeper_ < 0) {
    base::throw_errno("cannot start " + program_);
  }
  if (keeper_ == 0) {
    Keeper keeper(socket.theirs.get(), descriptor_limit);
    int status = 0;
    try {
      keeper.start(job, rendezvous, streams, inherited);
      keeper.serve();
      keeper.signal_ranks(SIGKILL);
      end_descendants();
    } catch (const std::exception&) {
      status = kCannotStart;
    }
    if (!temporary.empty()) {
      remove_tree(temporary);
    }
    _exit(status);
  }
  socket_ = std::move(socket.ours);
  // Should the keeper itself be killed, what it kept falls to this process.
  prctl(PR_GET_CHILD_SUBREAPER, &was_subreaper_);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

RankGroup::~RankGroup() {
  end();
  prctl(PR_SET_CHILD_SUBREAPER, was_subreaper_);
}

void RankGroup::update() {
  News news;
  ssize_t count = 0;
  while ((count = recv(socket_.get(), &news, sizeof news, MSG_DONTWAIT)) == sizeof news) {
    RankProcess& rank = ranks_.at(news.rank);
    if (news.kind == News::Kind::kStarted) {
      rank.pid = news.value;
    } else if (news.kind == News::Kind::kEnded) {
      rank.status = news.value;
      rank.ended = news.time;
      rank.peak_memory = std::max(rank.peak_memory, news.peak_memory);
    } else {
      throw base::Error(fmt::format("cannot start {} as rank {}: {}{}", program_, news.rank,
                                    std::generic_category().message(news.value),
                                    news.value == ENOENT ? " (its interpreter or its loader is missing)" : ""));
    }
  }
  if (count == 0 || (count < 0 && errno == ECONNRESET)) {
    throw base::Error("the process that keeps the ranks was killed, so the job has been ended");
  }
}

bool RankGroup::all_ended() const {
  return std::ranges::all_of(ranks_, [](const RankProcess& rank) { return rank.status.has_value(); });
}

void RankGroup::signal(int number) { send(socket_.get(), &number, sizeof number, MSG_NOSIGNAL); }

bool RankGroup::end() noexcept {
  const pid_t keeper = std::exchange(keeper_, -1);
  if (keeper < 0) {
    return true;
  }
  shutdown(socket_.get(), SHUT_RDWR);
  int status = 0;
  for (const double deadline = base::unix_seconds() + kLongestEndSeconds; waitpid(keeper, &status, WNOHANG) == 0;) {
    if (base::unix_seconds() > deadline) {
      return false;
    }
    usleep(200);
  }
  try {
    if (status != 0) {
      end_descendants();
    }
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace rankwise::process
