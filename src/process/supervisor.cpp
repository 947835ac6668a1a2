#include "process/supervisor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>

#include "base/clock.hpp"
#include "base/host.hpp"
#include "failure/evidence/python_ranks.hpp"
#include "process/channel.hpp"
#include "process/hang_detector.hpp"
#include "process/process_tree.hpp"
#include "process/program.hpp"
#include "process/rank_environment.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {
namespace {

constexpr double kGraceSeconds = 1;
constexpr int kPollMilliseconds = 50;

struct Rank {
  pid_t pid = -1;  // Positive while it runs.
  base::Descriptor output;
  base::Descriptor log;
  std::string log_path;
  RankExit exit;
};

// In a rank, the destructor is what closes the launcher's descriptors.
class Supervisor {
 public:
  explicit Supervisor(const Job& job) : job_(job), hang_(job.hang_seconds) {}

  // Returns true in a rank.
  bool start() {
    take_signals();
    open_logs();  // Before the sandbox, so that they are real files wherever they lie.
    if (job_.sandbox) {
      enter_sandbox(*job_.sandbox);
    }
    adopt_orphans();
    const Rendezvous rendezvous = plan_rendezvous();
    for (Rank& rank : ranks_) {
      Channel pipe = make_pipe();
      rank.pid = fork();
      if (rank.pid < 0) {
        base::throw_errno(fmt::format("cannot fork rank {}", rank.exit.rank));
      }
      if (rank.pid == 0) {
        become_rank(rank.exit.rank, rendezvous, pipe.theirs.get());
        return true;
      }
      rank.output = std::move(pipe.ours);
      fcntl(rank.output.get(), F_SETFL, O_NONBLOCK);
    }
    return false;
  }

  void watch(int client) {
    while (std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.pid > 0; })) {
      std::vector<pollfd> watched{{client, POLLRDHUP, 0}, {signals_.get(), POLLIN, 0}};
      for (const Rank& rank : ranks_) {
        watched.push_back({rank.output.get(), POLLIN, 0});
      }
      poll(watched.data(), watched.size(), kPollMilliseconds);
      for (size_t i = 0; i < ranks_.size(); ++i) {
        if (watched[i + 2].revents != 0 && !pump(ranks_[i])) {
          ranks_[i].output.reset();
        }
      }
      read_requests();
      int status = 0;
      for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        base::remove_openmp_registration(pid);
        note_exit(pid, status, false);
      }
      result_.hung = !deadline_ && (hang_.hung(seconds()) || access(job_.stop_file.c_str(), F_OK) == 0);
      if (watched[0].revents != 0 || result_.ended_on_request || result_.hung ||
          (deadline_ && seconds() > *deadline_)) {
        return;
      }
    }
  }

  JobResult finish() {
    if (!job_.evidence.empty() && (result_.hung || deadline_)) {
      failure::ask_python_ranks(job_.evidence, result_.hung);
    }
    let_launcher_end();
    end_descendants([this](pid_t pid, int status) { note_exit(pid, status, true); });
    read_requests();  // A rank may have made its request and exited at once.
    for (Rank& rank : ranks_) {
      while (rank.output && pump(rank)) {
      }
      result_.ranks.push_back(rank.exit);
    }
    return result_;
  }

 private:
  // Every signal is blocked: the server's handlers must not run here, and a failed write must be an error, not death.
  void take_signals() {
    sigset_t set;
    sigfillset(&set);
    sigprocmask(SIG_SETMASK, &set, &server_mask_);
    const struct sigaction by_default = {};
    sigaction(SIGCHLD, &by_default, &server_child_action_);
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    signals_ = base::Descriptor(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
    if (!signals_) {
      base::throw_errno("cannot watch for signals");
    }
  }

  void open_logs() {
    if (job_.ranks < 0) {
      throw base::Error(fmt::format("cannot start {} ranks", job_.ranks));
    }
    std::error_code reported_by_open;
    std::filesystem::create_directories(job_.log_dir, reported_by_open);
    for (int index = 0; index < std::max(job_.ranks, 1); ++index) {
      Rank& rank = ranks_.emplace_back();
      rank.exit.rank = index;
      rank.log_path = job_.log_dir / fmt::format("rank-{}.log", index);
      rank.log = base::Descriptor(open(rank.log_path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
      if (!rank.log) {
        base::throw_errno("cannot write " + rank.log_path);
      }
    }
  }

  void become_rank(int index, const Rendezvous& rendezvous, int output) const {
    try {
      setsid();  // A rank that signals its own group must not hit its peers or the launcher.
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      redirect_standard_streams(output);
      set_rank_environment(job_, rendezvous, index);
      sigaction(SIGCHLD, &server_child_action_, nullptr);
      sigprocmask(SIG_SETMASK, &server_mask_, nullptr);
    } catch (const std::exception& error) {
      dprintf(output, "%s\n", error.what());
      _exit(kCannotStart);
    }
  }

  bool pump(Rank& rank) {
    const std::string bytes = read_some(rank.output.get());
    if (bytes.empty()) {
      return false;
    }
    hang_.note_output();
    append_to_tail(rank.exit.log_tail, bytes);
    if (rank.log) {
      try {
        base::write_all(rank.log.get(), bytes, "cannot write " + rank.log_path);
      } catch (const base::Error& error) {
        rank.log.reset();
        result_.error = error.what();
      }
    }
    return true;
  }

  void read_requests() {
    read_some(signals_.get());
    result_.ended_on_request = access(job_.end_file.c_str(), F_OK) == 0;
  }

  void let_launcher_end() {
    Rank& launcher = ranks_.front();
    if (job_.ending_seconds <= 0 || launcher.pid <= 0) {
      return;
    }
    kill(launcher.pid, SIGTERM);
    for (const double deadline = seconds() + job_.ending_seconds; seconds() < deadline;) {
      if (waitpid(launcher.pid, nullptr, WNOHANG) > 0) {
        note_exit(launcher.pid, SIGKILL, true);
        return;
      }
      poll(nullptr, 0, kPollMilliseconds);
    }
  }

  void note_exit(pid_t pid, int status, bool killing) {
    const auto rank = std::ranges::find(ranks_, pid, &Rank::pid);
    if (rank == ranks_.end()) {
      return;
    }
    rank->pid = -1;
    rank->exit.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
    rank->exit.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    rank->exit.ended_by_launcher = killing && rank->exit.signal == SIGKILL;
    rank->exit.seconds = base::unix_seconds();
    if (status != 0 && !deadline_) {
      deadline_ = seconds() + kGraceSeconds;
    }
  }

  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  const Job& job_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  HangDetector hang_;
  std::vector<Rank> ranks_;
  base::Descriptor signals_;
  sigset_t server_mask_{};
  struct sigaction server_child_action_ = {};
  std::optional<double> deadline_;
  JobResult result_;
};

}  // namespace

void supervise(const Job& job, int client, int report) noexcept {
  JobResult result;
  try {
    Supervisor supervisor(job);
    if (supervisor.start()) {
      return;
    }
    supervisor.watch(client);
    result = supervisor.finish();
  } catch (const std::exception& error) {
    end_descendants();
    result.error = error.what();
  }
  send_result(report, result);
  _exit(0);
}

}  // namespace rankwise::process
