#include "failure/run/watch_rank.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "base/clock.hpp"
#include "base/proc.hpp"
#include "base/wait_status.hpp"
#include "failure/evidence/evidence_folder.hpp"
#include "failure/evidence/exit_status.hpp"
#include "failure/evidence/memory_kills.hpp"
#include "failure/evidence/python_ranks.hpp"
#include "process/child.hpp"
#include "process/output_relay.hpp"
#include "process/program.hpp"
#include "process/rank_environment.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;

constexpr int kPollMilliseconds = 500;
constexpr int kLateSignalMilliseconds = 200;
constexpr int kMostLastReads = 256;
constexpr double kHeartbeatSeconds = 2;
// Launchers follow a request to end with SIGKILL sooner than this, so a rank that lives longer has carried on.
constexpr double kEndingSeconds = 120;

bool asks_to_end(int signal) { return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT; }

bool owns_terminal() {
  const base::Descriptor terminal(::open("/dev/tty", O_RDONLY | O_NOCTTY | O_CLOEXEC));
  return terminal && ::tcgetpgrp(terminal.get()) == ::getpgrp();
}

// The channel for standard error: a pseudo-terminal of the same size if the caller writes to a terminal, else a pipe.
base::Channel make_error_channel() {
  winsize size{};
  termios modes{};
  base::Descriptor master(::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 ? ::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC)
                                                                         : -1);
  const char* name = master && ::unlockpt(master.get()) == 0 ? ::ptsname(master.get()) : nullptr;
  base::Descriptor slave(name == nullptr ? -1 : ::open(name, O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (!slave || ::tcgetattr(slave.get(), &modes) != 0) {
    return base::make_pipe();
  }
  ::cfmakeraw(&modes);
  ::tcsetattr(slave.get(), TCSANOW, &modes);
  ::ioctl(slave.get(), TIOCSWINSZ, &size);
  return {std::move(master), std::move(slave)};
}

// SIGKILL to the caller cannot be forwarded, so this process joins the program's group and kills it when the caller
// dies.
[[noreturn]] void guard_group(pid_t parent, pid_t group) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  ::setpgid(0, group);
  ::prctl(PR_SET_PDEATHSIG, SIGHUP);
  while (::getppid() == parent) {
    sigwaitinfo(&all, nullptr);
  }
  ::kill(-group, SIGKILL);
  ::_exit(0);
}

class RankWatcher {
 public:
  explicit RankWatcher(const WatchOptions& options) : options_(options), record_{.launched = process::launched_as()} {
    begin_evidence(options.out);
    record_.started = record_.seen = base::unix_seconds();
    record_.status.rank = record_.launched.rank;
    record_.folder =
        fs::absolute(options.out) / fmt::format("rank-{}-{:08x}", record_.status.rank, std::random_device()());
    fs::create_directory(record_.folder);
    folders_ = {record_.folder};
    write_rank_record(record_);
  }

  WatchedRank run() {
    start();
    int status = 0;
    rusage usage{};
    while (::wait4(child_, &status, WNOHANG, &usage) == 0) {
      step();
    }
    const double ended = base::unix_seconds();
    // Slurm signals every process of a step, so the program may have had its signal first.
    if (!asked_to_end_ && asks_to_end(base::shell_status(status) - base::kShellSignalBase)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(kLateSignalMilliseconds));
    }
    child_has_ended_ = true;
    take_signals();
    for (int i = 0; i < kMostLastReads && pump(); ++i) {
    }
    if (guard_ > 0) {
      ::kill(guard_, SIGKILL);
      base::wait_for(guard_);
    }
    record_.peak_memory = std::int64_t{usage.ru_maxrss} * 1024;
    note_end(status, ended);
    report::Report report = report_of(status);
    judge_steps([&] { options_.steps.conclude(launch_folders(), report); });
    return {report, status};
  }

 private:
  void start() {
    std::vector<std::string> command = options_.program;
    if (process::is_python(command)) {
      command.insert(command.begin(), options_.python);
    }
    auto environment = evidence_environment(record_.folder, true);
    environment[kWatchStepsVariable] = options_.steps.poll ? "1" : "0";
    base::Channel errors = make_error_channel();
    const sigset_t before = block_signals();
    const pid_t parent = ::getpid();
    const auto prepare = [&] {
      if (has_own_group_) {
        ::setpgid(0, 0);
      }
      process::set_variables(environment);
      sigprocmask(SIG_SETMASK, &before, nullptr);
    };
    child_ = process::start_child(command, {.output = options_.keep_stdout_free ? STDERR_FILENO : STDOUT_FILENO,
                                            .errors = errors.child.get(),
                                            .prepare = prepare});
    errors.child.reset();
    errors_ = std::move(errors.parent);
    ::fcntl(errors_.get(), F_SETFL, O_NONBLOCK);
    if (has_own_group_) {
      ::setpgid(child_, child_);
      if (guard_ = ::fork(); guard_ == 0) {
        errors_.reset();
        guard_group(parent, child_);
      }
    }
  }

  /// Blocks the signals to forward, and returns the earlier mask. Ignored signals stay ignored, in the program too.
  sigset_t block_signals() {
    sigset_t set;
    sigemptyset(&set);
    std::signal(SIGCHLD, SIG_DFL);
    for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGCONT, SIGCHLD}) {
      struct sigaction action = {};
      if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) {
        sigaddset(&set, signal);
      }
    }
    signals_ = base::Descriptor(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
    if (!signals_) {
      base::throw_errno("cannot watch for signals");
    }
    sigaddset(&set, SIGPIPE);
    sigaddset(&set, SIGXFSZ);
    sigaddset(&set, SIGTTOU);
    sigset_t before;
    sigprocmask(SIG_BLOCK, &set, &before);
    return before;
  }

  void step() {
    std::array watched{pollfd{signals_.get(), POLLIN, 0}, pollfd{errors_.get(), POLLIN, 0}};
    ::poll(watched.data(), watched.size(), kPollMilliseconds);
    if (watched[1].revents != 0 && !pump()) {
      errors_.reset();
    }
    take_signals();
    const double now = base::unix_seconds();
    if (asked_to_end_ && now > *asked_to_end_ + kEndingSeconds) {
      asked_to_end_.reset();
      record_.status = {.rank = record_.status.rank};
    }
    if (!asked_to_end_ && now > record_.seen + kHeartbeatSeconds) {
      memory_kills_.update(now);
      observe();
      save();
    }
    judge_steps([&] { options_.steps.poll(launch_folders()); });
  }

  template <typename Action>
  void judge_steps(const Action& action) {
    if (options_.steps.poll && record_.status.rank == 0 && !asked_to_end_) {
      try_or_warn(action);
    }
  }

  // This rank's folder, and then those of the other ranks of its launch that it can see so far.
  const StepWatch::Folders& launch_folders() {
    const double now = base::unix_seconds();
    if (std::ssize(folders_) == record_.launched.world || now < next_listing_) {
      return folders_;
    }
    // Ranks start within moments of each other, or else never write to this folder.
    next_listing_ = now + ((now - record_.started) / 4);
    for (const std::vector<RankRecord>& launch : launches_among(read_rank_records(fs::absolute(options_.out)))) {
      if (launch.front().folder == record_.folder) {
        folders_.clear();
        std::ranges::transform(launch, std::back_inserter(folders_), &RankRecord::folder);
      }
    }
    return folders_;
  }

  bool pump() {
    const std::string bytes = errors_ ? base::read_some(errors_.get()) : "";
    process::append_to_tail(tail_, bytes);
    try {
      base::write_all(STDERR_FILENO, bytes, "cannot write to standard error");
    } catch (const base::Error&) {
      // Closing the channel gives the program the broken pipe that it would get without Rankwise.
      return errno != EPIPE;
    }
    return !bytes.empty();
  }

  void take_signals() {
    signalfd_siginfo info{};
    while (::read(signals_.get(), &info, sizeof info) > 0) {
      const int signal = static_cast<int>(info.ssi_signo);
      if (asks_to_end(signal) && !asked_to_end_) {
        asked_to_end_ = base::unix_seconds();
        record_.status = status_of_exit(
            {.rank = record_.status.rank, .ended_by_launcher = true, .seconds = *asked_to_end_, .log_tail = tail_});
        observe();
        save();
        try_or_warn([&] { ask_python_ranks(record_.folder); });
      }
      const bool came_from_terminal = !has_own_group_ && info.ssi_code == SI_KERNEL;
      if (signal != SIGCHLD && !came_from_terminal && !child_has_ended_) {
        ::kill(has_own_group_ && (asks_to_end(signal) || signal == SIGCONT) ? -child_ : child_, signal);
      }
    }
  }

  void observe() {
    const base::ProcStatus proc = base::status_of(child_);
    record_.status.frozen = proc.is_stopped;
    record_.peak_memory = std::max(record_.peak_memory, proc.peak_memory);
    record_.seen = base::unix_seconds();
  }

  // After a request to end, the launcher caused the exit, which then says nothing about the first failure.
  void note_end(int status, double ended) {
    if (!asked_to_end_) {
      record_.seen = ended;
      RankExit exit{.rank = record_.status.rank, .seconds = ended, .log_tail = tail_};
      exit.set_wait_status(status);
      record_.status = status_of_exit(exit);
      if (base::shell_status(status) == base::kShellSignalBase + SIGKILL) {
        record_.status.killed_for_memory = memory_kills_.evidence_for(child_, ended);
      }
    }
    save();
  }

  void save() {
    try_or_warn([&] { write_rank_record(record_); });
  }

  // A full or absent disk must not end the job that is being watched.
  template <typename Action>
  void try_or_warn(const Action& action) {
    try {
      action();
    } catch (const std::exception& failure) {
      if (!std::exchange(has_warned_, true)) {
        ::dprintf(STDERR_FILENO, "rankwise: %s; the evidence is incomplete\n",
                  report::printable(failure.what()).c_str());
      }
    }
  }

  [[nodiscard]] report::Report report_of(int status) const {
    report::Report report{.verdict = status == 0 ? report::Verdict::kOk : report::Verdict::kFailed,
                          .out = options_.out};
    if (status != 0) {
      report.findings.push_back(exit_finding(record_.status.rank, status, record_.launched.world == 1));
    }
    report.notes.emplace_back("this is one rank's end; rankwise triage judges the job and its calls");
    return report;
  }

  const WatchOptions& options_;
  RankRecord record_;
  // torchrun signals a rank's whole process group, which would end the program before its stacks were taken. So the
  // program gets a group of its own, unless it may need to read from the terminal.
  bool has_own_group_ = !owns_terminal();
  pid_t child_ = 0;
  pid_t guard_ = 0;
  bool child_has_ended_ = false;
  bool has_warned_ = false;
  std::optional<double> asked_to_end_;
  base::Descriptor signals_;
  base::Descriptor errors_;
  std::string tail_;
  StepWatch::Folders folders_;
  double next_listing_ = 0;
  MemoryKills memory_kills_;
};

}  // namespace

WatchedRank watch_rank(const WatchOptions& options) {
  process::require_program(options.program);
  return RankWatcher(options).run();
}

}  // namespace rankwise::failure
