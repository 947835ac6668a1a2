#include "process/fork_server.hpp"

#include <gtest/gtest.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "process/interrupt.hpp"
#include "process/process_tree.hpp"
#include "scratch_folder.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

// Started again with this variable, the test binary is a server whose ranks run a shell script.
[[maybe_unused]] const bool kServed = []() noexcept {
  if (std::getenv("RANKWISE_TEST_SERVER") == nullptr) {
    return false;
  }
  const std::string arguments = text_of("/proc/self/cmdline");
  if (const auto command = serve_jobs(std::stoi(arguments.substr(arguments.find('\0') + 1)))) {
    execl("/bin/sh", "sh", "-c", command->front().c_str(), nullptr);
  }
  _exit(0);
}();

ForkServer start_server() {
  return ForkServer({fs::read_symlink("/proc/self/exe")}, {{"RANKWISE_TEST_SERVER", "1"}, {"RANK", "9"}});
}

template <typename Condition>
bool eventually(Condition condition) {
  for (int i = 0; i < 3000 && !condition(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return condition();
}

class Launch : public testing::Test {
 protected:
  [[nodiscard]] Job job(int ranks, const std::string& script) const {
    return {.command = {script}, .ranks = ranks, .environment = {{"DIR", dir_}}, .log_dir = dir_ / "logs"};
  }
  static JobResult run(const Job& job) { return start_server().run(job, {}); }

  [[nodiscard]] bool daemon_started() const { return text_of(dir_ / "pid").ends_with('\n'); }
  [[nodiscard]] bool daemon_gone() const { return kill(std::stoi(text_of(dir_ / "pid")), 0) != 0; }

  void expect_daemon_to_die_with(const std::function<void()>& client_body) const {
    const pid_t client = fork();
    ASSERT_GE(client, 0);
    if (client == 0) {
      [&]() noexcept { client_body(); }();
      _exit(0);
    }
    EXPECT_TRUE(eventually([&] { return daemon_started(); }));
    kill(client, SIGKILL);
    wait_for(client);
    EXPECT_TRUE(eventually([&] { return daemon_gone(); }));
  }

  ScratchFolder scratch_;
  fs::path dir_ = scratch_.path;
  std::string daemon_ = R"((setsid sleep 60 & echo $! > "$DIR/pid"); )";
};

TEST_F(Launch, RanksGetTorchrunsVariablesAndALogEach) {
  const JobResult result = run(job(3, "echo $RANK $LOCAL_RANK $WORLD_SIZE; cat; echo $MASTER_ADDR:$MASTER_PORT >&2"));
  ASSERT_EQ(result.ranks.size(), 3U);
  EXPECT_TRUE(result.ranks[2].log_tail.starts_with("2 2 3\n127.0.0.1:"));
  EXPECT_EQ(result.ranks[2].log_tail.substr(6), result.ranks[0].log_tail.substr(6));
  EXPECT_EQ(text_of(dir_ / "logs/rank-2.log"), result.ranks[2].log_tail);
}

TEST_F(Launch, ZeroRanksStartsOnceWithoutInheritedRankVariables) {
  const JobResult result = run(job(0, "echo ${RANK-none}"));
  ASSERT_EQ(result.ranks.size(), 1U);
  EXPECT_EQ(result.ranks[0].log_tail, "none\n");
}

TEST_F(Launch, OneServerRunsJobAfterJob) {
  ForkServer server = start_server();
  EXPECT_EQ(server.run(job(1, "exit 3"), {}).ranks.at(0).exit_code, 3);
  EXPECT_EQ(server.run(job(1, "kill -TERM 0"), {}).ranks.at(0).signal, SIGTERM);
  EXPECT_EQ(server.run(job(2, "true"), {}).ranks.at(1).exit_code, 0);
}

TEST_F(Launch, TheTailKeepsTheLastBytesWhateverTheyAre) {
  const JobResult result = run(job(1, R"(head -c 300000 /dev/zero; printf '\377')"));
  EXPECT_EQ(result.ranks.at(0).log_tail, std::string(8191, '\0') + "\377");
  EXPECT_EQ(fs::file_size(dir_ / "logs/rank-0.log"), 300001U);
}

TEST_F(Launch, AFullDiskIsReportedAndTheTailSurvives) {
  fs::create_directory(dir_ / "logs");
  fs::create_symlink("/dev/full", dir_ / "logs/rank-0.log");
  const JobResult result = run(job(1, "echo kept"));
  EXPECT_TRUE(result.error.ends_with("No space left on device"));
  EXPECT_EQ(result.ranks.at(0).log_tail, "kept\n");
}

TEST_F(Launch, AFailedRankEndsTheOthers) {
  const JobResult result = run(job(2, "[ $RANK = 1 ] && exit 7; sleep 60"));
  EXPECT_TRUE(result.ranks.at(0).ended_by_launcher);
  EXPECT_FALSE(result.ranks.at(1).ended_by_launcher);
  EXPECT_EQ(result.ranks.at(1).exit_code, 7);
}

TEST_F(Launch, ARankCanAskForTheEnd) {
  for (Job asking : {job(2, R"([ $RANK = 0 ] && : > "$DIR/end"; sleep 60)"), job(1, R"(: > "$DIR/end")")}) {
    asking.end_file = dir_ / "end";
    EXPECT_TRUE(run(asking).ended_on_request);
    fs::remove(asking.end_file);
  }
}

TEST_F(Launch, SilentIdleRanksAreHung) {
  Job idle = job(2, "sleep 60");
  idle.hang_seconds = 0.2;
  EXPECT_TRUE(run(idle).hung);
}

TEST_F(Launch, ASilentRankWithABusyChildIsNotHung) {
  Job busy = job(1, "timeout 1.5 sh -c 'while :; do :; done'; true");
  busy.hang_seconds = 1;
  EXPECT_FALSE(run(busy).hung);
}

TEST_F(Launch, NoDaemonOutlivesItsJob) {
  ForkServer server = start_server();
  server.run(job(1, daemon_), {});
  EXPECT_TRUE(daemon_gone());
}

TEST_F(Launch, AKilledSupervisorIsReportedAndLeavesNothing) {
  ForkServer server = start_server();
  EXPECT_NE(server.run(job(1, daemon_ + "kill -KILL $PPID; sleep 60"), {}).error, "");
  EXPECT_TRUE(daemon_gone());
}

TEST_F(Launch, NothingOutlivesAKilledClient) {
  expect_daemon_to_die_with([&] { run(job(1, daemon_ + "sleep 60")); });
}

TEST_F(Launch, NothingOutlivesAClientKilledWhileTheServerLoads) {
  expect_daemon_to_die_with(
      [&] { ForkServer({"sh", "-c", daemon_ + "sleep 60"}, {{"DIR", dir_}}).run(job(1, "true"), {}); });
}

TEST_F(Launch, AnInterruptThrowsAfterEndingEverything) {
  const pid_t client = fork();
  if (client == 0) {
    catch_interrupts();
    ForkServer server = start_server();
    try {
      server.run(job(1, daemon_ + "sleep 60"), [&] { raise(daemon_started() ? SIGINT : 0); });
    } catch (const Interrupted& interrupt) {
      _exit(interrupt.signal == SIGINT && daemon_gone() ? 0 : 1);
    }
    _exit(1);
  }
  EXPECT_EQ(wait_for(client), 0);
}

TEST_F(Launch, AServerThatDiesEarlyIsQuoted) {
  const auto message = [&](const std::vector<std::string>& argv) {
    try {
      ForkServer(argv, {}).run(job(1, "true"), {});
    } catch (const base::Error& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  EXPECT_EQ(message({"sh", "-c", "echo no torch >&2; exit 4"}),
            "sh ended with status 4 before the job was done; it printed:\nno torch");
  EXPECT_TRUE(message({dir_ / "absent"}).ends_with("No such file or directory"));
}

TEST_F(Launch, RanksShareOneSandboxAndEachRunStartsAfresh) {
  ForkServer server = start_server();
  Job writer =
      job(2, R"(cd "$DIR"; [ $RANK = 0 ] && echo run >> note; until [ -s note ]; do sleep .01; done; cat note)");
  for (const char* name : {"first", "second"}) {
    writer.sandbox = SandboxPlan{.private_dir = dir_ / name, .anchors = {dir_}};
    const JobResult result = server.run(writer, {});
    ASSERT_EQ(result.error, "");
    EXPECT_EQ(result.ranks.at(0).log_tail, "run\n");
    EXPECT_EQ(text_of(dir_ / "logs/rank-1.log"), "run\n");
  }
  EXPECT_FALSE(fs::exists(dir_ / "note"));
}

TEST_F(Launch, NoRankStartsWhenTheSandboxCannotBeBuilt) {
  Job writer = job(1, R"(touch "$DIR/note")");
  writer.sandbox = SandboxPlan{.private_dir = "/dev/null/private"};
  EXPECT_NE(run(writer).error, "");
  EXPECT_FALSE(fs::exists(dir_ / "note"));
}

}  // namespace
}  // namespace rankwise::process
