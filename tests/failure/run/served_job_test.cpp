#include <gmock/gmock.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "base/wait_status.hpp"
#include "failure/run/job_monitor.hpp"
#include "process/interrupt.hpp"
#include "process/scratch_folder.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using process::ForkServer;
using process::Job;
using process::text_of;
using End = RankStatus::End;

// A fork of the test program, whose ranks run a shell script.
ForkServer start_server(useconds_t import_microseconds = 0) {
  return {"the server", [=](int socket) {
            usleep(import_microseconds);
            setenv("RANK", "9", 1);
            process::JobReceiver receiver(socket);
            while (const Job* job = receiver.receive()) {
              if (const std::string script = job->command.front(); script == "die") {
                _exit(1);
              } else if (script == "refuse") {
                receiver.refuse("not this one");
              } else if (receiver.fork_ranks()) {
                execl("/bin/sh", "sh", "-c", script.c_str(), nullptr);
              }
            }
            _exit(0);
          }};
}

template <typename Condition>
bool eventually(Condition condition) {
  for (int i = 0; i < 3000 && !condition(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return condition();
}

class ServedJob : public testing::Test {
 protected:
  struct Result {
    Ending ending;
    std::vector<RankStatus> ranks;
    std::string log_error;
  };

  [[nodiscard]] Job job(int ranks, const std::string& script) const {
    return {.command = {script}, .ranks = ranks, .environment = {{"DIR", dir_}}, .merges_output = true};
  }

  Result run_on(ForkServer& server, const Job& job) const {
    LiveJob live({.job = job, .server = &server, .evidence = dir_, .logs = dir_});
    CallAudit audit(dir_);
    const Ending ending = JobMonitor(live, audit, options_).watch(poll_);
    const JobStatus status = live.status();
    live.end(SIGKILL, 0);
    return {ending, status.ranks, live.log_error()};
  }

  Result run(const Job& job) const {
    ForkServer server = start_server();
    return run_on(server, job);
  }

  [[nodiscard]] std::string log_of(int rank) const { return text_of(dir_ / ("rank-" + std::to_string(rank) + ".log")); }

  [[nodiscard]] bool daemon_started() const { return text_of(dir_ / "pid").ends_with('\n'); }
  [[nodiscard]] bool daemon_gone() const { return kill(std::stoi(text_of(dir_ / "pid")), 0) != 0; }

  void expect_daemon_to_die_with(const std::function<void()>& client_body) const {
    const pid_t client = base::fork_child();
    if (client == 0) {
      [&]() noexcept { client_body(); }();
      _exit(0);
    }
    EXPECT_TRUE(eventually([&] { return daemon_started(); }));
    kill(client, SIGKILL);
    base::wait_for(client);
    EXPECT_TRUE(eventually([&] { return daemon_gone(); }));
  }

  MonitorOptions options_;
  std::function<std::optional<Ending>()> poll_ = [] { return std::nullopt; };
  process::ScratchFolder scratch_;
  fs::path dir_ = scratch_.path;
  std::string daemon_ = R"((setsid sleep 60 & echo $! > "$DIR/pid"); )";
};

TEST_F(ServedJob, RanksGetTorchrunsVariablesAndALogEach) {
  EXPECT_EQ(run(job(3, "echo $RANK $LOCAL_RANK $WORLD_SIZE; echo $MASTER_ADDR:$MASTER_PORT >&2")).ranks.size(), 3U);
  EXPECT_TRUE(log_of(2).starts_with("2 2 3\n127.0.0.1:"));
  EXPECT_EQ(log_of(2).substr(6), log_of(0).substr(6));
}

TEST_F(ServedJob, ZeroRanksStartsOnceWithoutInheritedRankVariables) {
  EXPECT_EQ(run(job(0, "echo ${RANK-none}")).ranks.size(), 1U);
  EXPECT_EQ(log_of(0), "none\n");
}

TEST_F(ServedJob, OneServerRunsJobAfterJobAndMayRefuseOne) {
  ForkServer server = start_server();
  EXPECT_EQ(run_on(server, job(1, "exit 3")).ranks.at(0).status, 3);
  EXPECT_EQ(run_on(server, job(1, "kill -TERM 0")).ranks.at(0).status, SIGTERM);
  EXPECT_THROW(run_on(server, job(1, "refuse")), process::JobRefused);
  EXPECT_EQ(run_on(server, job(2, "true")).ending, Ending::kFinished);
}

TEST_F(ServedJob, AJobThatIsAbandonedWhileTheServerLoadsIsNeverTaken) {
  ForkServer server = start_server(300'000);
  EXPECT_THROW(server.start(job(1, "die"), [] { throw process::Interrupted(SIGINT); }), process::Interrupted);
  EXPECT_EQ(run_on(server, job(1, "true")).ending, Ending::kFinished);
}

TEST_F(ServedJob, TheLogKeepsEveryByteWhateverItIs) {
  run(job(1, R"(head -c 300000 /dev/zero; printf '\377')"));
  EXPECT_EQ(log_of(0), std::string(300000, '\0') + "\377");
}

TEST_F(ServedJob, AFullDiskIsReportedAndTheLastLinesSurvive) {
  fs::create_symlink("/dev/full", dir_ / "rank-0.log");
  const Result result = run(job(1, "echo '[rank3]: kept'"));
  EXPECT_TRUE(result.log_error.ends_with("No space left on device"));
  EXPECT_EQ(result.ranks.at(0).last_lines, std::vector<std::string>{"kept"});
}

TEST_F(ServedJob, AFailedRankEndsTheOthers) {
  const Result result = run(job(2, "[ $RANK = 1 ] && exit 7; sleep 60"));
  EXPECT_EQ(result.ending, Ending::kFailed);
  EXPECT_EQ(result.ranks.at(0).end, End::kAlive);
  EXPECT_EQ(result.ranks.at(1).end, End::kExited);
  EXPECT_EQ(result.ranks.at(1).status, 7);
}

TEST_F(ServedJob, TheCallerCanEndTheJob) {
  poll_ = [&] { return daemon_started() ? std::optional(Ending::kFinished) : std::nullopt; };
  EXPECT_EQ(run(job(1, daemon_ + "sleep 60")).ending, Ending::kFinished);
  EXPECT_TRUE(daemon_gone());
}

TEST_F(ServedJob, SilentIdleRanksAreHung) {
  options_.idle_seconds = 0.2;
  EXPECT_EQ(run(job(2, "sleep 60")).ending, Ending::kHung);
}

TEST_F(ServedJob, ASilentRankWithABusyChildIsNotHung) {
  options_.idle_seconds = 1;
  EXPECT_EQ(run(job(1, "timeout 1.5 sh -c 'while :; do :; done'; true")).ending, Ending::kFinished);
}

TEST_F(ServedJob, NoDaemonOutlivesItsJob) {
  ForkServer server = start_server();
  run_on(server, job(1, daemon_));
  EXPECT_TRUE(daemon_gone());
}

TEST_F(ServedJob, AKilledSupervisorIsReportedAndLeavesNothing) {
  ForkServer server = start_server();
  EXPECT_THROW(run_on(server, job(1, daemon_ + "kill -KILL $PPID; sleep 60")), base::Error);
  EXPECT_TRUE(daemon_gone());
}

TEST_F(ServedJob, NothingOutlivesAKilledClient) {
  Job leaving = job(1, daemon_ + "sleep 60");
  fs::create_directory(leaving.temporary = dir_ / "temporary");
  expect_daemon_to_die_with([&] { run(leaving); });
  EXPECT_TRUE(eventually([&] { return !fs::exists(leaving.temporary); }));
}

TEST_F(ServedJob, NothingOutlivesAClientKilledWhileTheServerLoads) {
  expect_daemon_to_die_with([&] {
    ForkServer({"sh", "-c", daemon_ + "sleep 60"}, process::Environment{{"DIR", dir_}}).start(job(1, "true"));
  });
}

TEST_F(ServedJob, AnInterruptThrowsAfterEndingEverything) {
  const pid_t client = fork();
  if (client == 0) {
    process::catch_interrupts();
    poll_ = [&] {
      raise(daemon_started() ? SIGINT : 0);
      return std::nullopt;
    };
    ForkServer server = start_server();
    try {
      run_on(server, job(1, daemon_ + "sleep 60"));
    } catch (const process::Interrupted& interrupt) {
      _exit(interrupt.signal == SIGINT && daemon_gone() ? 0 : 1);
    }
    _exit(1);
  }
  EXPECT_EQ(base::wait_for(client), 0);
}

TEST_F(ServedJob, AServerThatDiesEarlyIsQuoted) {
  const auto start = [&](const std::vector<std::string>& command) {
    return [=, this] { ForkServer(command, {}).start(job(1, "true")); };
  };
  EXPECT_THAT(
      start({"sh", "-c", "cat; sleep 600 & echo no torch >&2; exit 4"}),
      testing::ThrowsMessage<base::Error>("sh ended with status 4 before the job was done; it printed:\nno torch"));
  EXPECT_THAT(start({dir_ / "absent"}),
              testing::ThrowsMessage<base::Error>(testing::EndsWith("No such file or directory")));
}

TEST_F(ServedJob, RanksShareOneSandboxAndEachRunStartsAfresh) {
  ForkServer server = start_server();
  Job writer =
      job(2, R"(cd "$DIR"; [ $RANK = 0 ] && echo run >> note; until [ -s note ]; do sleep .01; done; cat note)");
  for (const char* name : {"first", "second"}) {
    writer.sandbox = process::SandboxPlan{.private_dir = dir_ / name, .anchors = {dir_}};
    run_on(server, writer);
    EXPECT_EQ(log_of(0), "run\n");
    EXPECT_EQ(log_of(1), "run\n");
  }
  EXPECT_FALSE(fs::exists(dir_ / "note"));
}

TEST_F(ServedJob, NoRankStartsWhenTheSandboxCannotBeBuilt) {
  Job writer = job(1, R"(touch "$DIR/note")");
  writer.sandbox = process::SandboxPlan{.private_dir = "/dev/null/private"};
  EXPECT_THROW(run(writer), base::Error);
  EXPECT_FALSE(fs::exists(dir_ / "note"));
}

}  // namespace
}  // namespace rankwise::failure
