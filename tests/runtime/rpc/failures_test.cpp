#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "failure/blame/backend_blame.hpp"
#include "runtime/rpc/channel.hpp"
#include "runtime/rpc/worker_directory.hpp"
#include "runtime/rpc/workers.hpp"

namespace rankwise {
namespace {

using namespace std::chrono_literals;
using Cause = RemoteError::Cause;

constexpr Function<void()> kBlock{"block"};
constexpr Function<void(int)> kRaise{"raise"};

/// `rankwise run` must take the rank that ends with this error for a victim.
auto IsReadByBlameAs(failure::RankError::Kind kind) {
  const auto read = [](const RemoteError& error) { return failure::kind_of_backend_error(error.what()); };
  return testing::Throws<RemoteError>(testing::ResultOf(read, kind));
}

/// Forks the other ranks, so that the test can lose them without failing for it. For a process that has no threads yet.
class Servers {
 public:
  Servers(int size, const Functions& functions) {
    setenv("WORLD_SIZE", std::to_string(size).c_str(), 1);
    unsetenv("LOCAL_WORLD_SIZE");
    for (int rank = 1; rank < size; ++rank) {
      if (pids_.emplace_back(fork()) == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setenv("RANK", std::to_string(rank).c_str(), 1);
        {
          const Worker server(join(), worker_name(rank), functions);
        }
        _exit(0);
      }
    }
  }
  Servers(const Servers&) = delete;
  Servers& operator=(const Servers&) = delete;

  ~Servers() {
    for (const pid_t pid : pids_) {
      if (pid > 0 && kill(pid, SIGKILL) == 0) {
        waitpid(pid, nullptr, 0);
      }
    }
  }

 private:
  std::vector<pid_t> pids_;
};

RANKWISE_TEST(Failures, AnExceptionOrATimeoutNamesTheWorkerAndLeavesItUsable, 2) {
  static constexpr Function<void(int)> kThrow{"throw"};
  constexpr Function<void(std::string)> kForward{"forward"};
  constexpr Function<void()> kOpen{"open"};
  constexpr Function<void()> kShutDown{"shut down"};
  constexpr Function<at::Tensor()> kSparse{"sparse"};
  constexpr Function<Remote<std::shared_ptr<void>>()> kLate{"late"};
  std::latch open(1);
  std::latch freed(1);
  Functions functions = basics();
  functions.add(kThrow, [](int kind) {
    TORCH_CHECK(kind != 0, "a check");
    // NOLINTNEXTLINE(bugprone-std-exception-baseclass): a user's function may throw anything.
    kind == 1 ? throw std::logic_error("a standard one") : throw kind;
  });
  functions.add(kForward, [](Worker& self, const std::string& to) { self.call(to, kThrow, 1); });
  functions.add(kOpen, [&] { open.count_down(); });
  functions.add(kShutDown, [](Worker& self) { self.shutdown(); });
  functions.add(kSparse, [] { return at::eye(2).to_sparse(); });
  functions.add(kLate, [&](Worker& self) {
    open.wait();
    return self.keep(std::shared_ptr<void>(nullptr, [&](void*) { freed.count_down(); }));
  });
  Worker worker(join(), worker_name(rank()), functions);
  const std::string peer = worker_name(1 - rank());

  for (const std::string& callee : worker.names()) {
    const auto threw = [&](const std::string& text) { return FailsAt(callee, Cause::kException, text); };
    EXPECT_THAT([&] { worker.call(callee, kThrow, 0); }, threw("the callee threw: a check"));
    EXPECT_THAT([&] { worker.call(callee, kThrow, 2); }, threw("no std::exception"));
    EXPECT_THAT([&] { worker.call_async(callee, kThrow, 1).then([] {}).get(); }, threw("a standard one"));
    EXPECT_THAT([&] { worker.call(callee, kForward, "w0"); }, threw("to worker \"w0\"): the callee threw: a standard"));
    EXPECT_THAT([&] { worker.call(callee, kShutDown); }, threw("would wait for itself"));
    EXPECT_THAT([&] { worker.call(callee, kSparse); }, threw("the result: only plain strided tensors"));
  }

  const auto unaffected = worker.call_async(peer, kAdd, 1, 1);
  EXPECT_THAT([&] { worker.call({peer, 20ms}, kLate); }, FailsAt(peer, Cause::kTimeout, "timed out after 0.02 s"));
  worker.call(peer, kOpen);
  // The answer that arrives too late must still release its reference.
  freed.wait();
  EXPECT_EQ(unaffected.get() + worker.call(peer, kAdd, 2, 3), 7);
  worker.shutdown();
}

RANKWISE_TEST(Failures, AnIdleWorkerOutlastsEveryTimeout, 2) {
  const Group world = join(3s);
  Worker worker(world, worker_name(rank()), basics(), {.timeout = 100ms});
  if (rank() == 0) {
    std::this_thread::sleep_for(3200ms);
    EXPECT_EQ(worker.call({"w1", 60s}, kAdd, 1, 2), 3);
  }
  EXPECT_NO_THROW(worker.shutdown());
}

RANKWISE_TEST(LostProcess, AKilledWorkerIsNamedAndTheOthersContinue, 1) {
  constexpr Function<int(std::string)> kAskAnother{"ask another"};
  Functions functions = basics();
  functions.add(kRaise, raise).add(kBlock, pause);
  functions.add(kAskAnother, [](Worker& self, const std::string& to) { return self.call(to, kAdd, 1, 2); });
  const Servers servers(3, functions);
  Worker worker(join(), "w0", functions);

  const auto dead = FailsAt("w1", Cause::kLost, "rank 1 is dead");
  const Remote<int> stranded = worker.remote("w1", kAdd, 1, 2).get();
  const Future<void> blocked = worker.call_async("w1", kBlock);
  EXPECT_THAT([&] { worker.call("w1", kRaise, SIGKILL); }, dead);
  EXPECT_THAT([&] { blocked.get(); }, dead);
  EXPECT_THAT([&] { blocked.get(); }, IsReadByBlameAs(failure::RankError::Kind::kLostPeer));
  EXPECT_THAT([&] { stranded.fetch().get(); }, dead);
  EXPECT_THAT([&] { worker.call("w2", kAskAnother, "w1"); }, FailsAt("w2", Cause::kException, "rank 1 is dead"));
  std::this_thread::sleep_for(120ms);  // Spans a liveness check, which must not fail the living.
  EXPECT_EQ(worker.call("w2", kAskAnother, "w0"), 3);
  EXPECT_THAT([&] { worker.shutdown(); }, dead);
}

RANKWISE_TEST(LostProcess, AFrozenWorkerBlocksNeitherCallersNorShutdown, 1) {
  Functions functions = basics();
  functions.add(kRaise, raise);
  const Servers servers(3, functions);
  Worker worker(join(), "w0", functions);
  worker.call_async({"w1", 50ms}, kRaise, SIGSTOP);
  siginfo_t stopped{};
  ASSERT_EQ(waitid(P_ALL, 0, &stopped, WSTOPPED), 0);

  const auto futures = generate(40, [&](int) { return worker.call_async({"w1", 50ms}, kEcho, at::zeros({100'000})); });
  EXPECT_EQ(worker.call("w2", kAdd, 1, 2), 3);
  for (const Future<at::Tensor>& future : futures) {
    EXPECT_THAT([&] { future.get(); }, FailsAt("w1", Cause::kTimeout, "timed out"));
  }
  EXPECT_THAT([&] { futures[0].get(); }, IsReadByBlameAs(failure::RankError::Kind::kTimeout));
  EXPECT_THAT([&] { worker.shutdown(200ms); }, FailsAt("w1", Cause::kTimeout, "timed out after 0.2 s waiting for"));
}

RANKWISE_TEST(Failures, AWorkerThatThrowsLeavesAtOnceAndSaysSo, 2) {
  std::latch called(1);
  std::latch over(1);
  Functions functions;
  functions.add(kBlock, [&] {
    called.count_down();
    over.wait();
  });
  const Group world = join();
  if (rank() == 1) {
    const auto fail = [&] {
      Worker worker(world, "w1");
      worker.call_async("w0", kBlock);
      world->barrier()->wait();
      throw std::domain_error("the program's own");
    };
    EXPECT_THAT(fail, Says<std::domain_error>("the program's own"));
  } else {
    Worker worker(world, "w0", functions);
    const Remote<int> kept = worker.keep(1);
    called.wait();
    world->barrier()->wait();
    over.count_down();
    EXPECT_THAT([&] { worker.shutdown(); }, FailsAt("w1", Cause::kLost, "while an exception was under way"));
    EXPECT_EQ(kept.local(), 1);
  }
}

RANKWISE_TEST(Failures, BadInputIsRefusedWithTheValidChoices, 2) {
  const Group world = join();
  const std::string name = worker_name(rank());
  EXPECT_THAT([&] { Worker(world, "twin"); }, Says("ranks 0 and 1 are both named \"twin\""));
  EXPECT_THAT([&] { Worker(world, rank() == 0 ? "w0" : ""); }, Says("rank 1 has an empty name"));
  EXPECT_THAT([&] { Worker(world, name, {}, {.timeout = 0ms}); }, Says("must be positive"));
  EXPECT_THAT([&] { Worker(Group(), name); }, Says("the group is null"));
  EXPECT_THAT([&] { Worker(ordered(join()), name); }, Says("must come from join or subgroup"));
  EXPECT_THAT([&] { basics().add(kAdd, std::minus()); }, Says("\"add\" is registered already, as int32(int32, int32)"));

  Functions functions = basics();
  constexpr Function<void(std::string, std::optional<Remote<int>>)> kIgnore{"ignore"};
  functions.add(kIgnore, [](const std::string&, const std::optional<Remote<int>>&) {});
  Worker worker(world, name, functions);
  Worker other(world, name);
  EXPECT_THAT([&] { worker.call("w2", kAdd, 1, 2); }, Says(R"(there is no worker "w2"; there are "w0", "w1")"));
  EXPECT_THAT([&] { worker.call("w1", kBlock); }, Says(R"(registered there; it has "add", "echo", "ignore")"));
  constexpr Function<int(int, std::vector<std::int64_t>)> kOtherAdd{"add"};
  EXPECT_THAT([&] { worker.call("w1", kOtherAdd, 1, {}); },
              Says<c10::TypeError>("called as int32(int32, vector<int64>), but registered as int32(int32, int32)"));
  EXPECT_THAT([&] { worker.call({"w1", -1s}, kAdd, 1, 2); }, Says("must be positive, got -1000 ms"));
  EXPECT_THAT([&] { worker.call("w1", kEcho, at::eye(2).to_sparse()); }, Says("got a Sparse one"));
  EXPECT_THAT([&] { worker.call("w1", kIgnore, "", other.keep(1)); }, Says("belongs to another Worker"));
  const at::Tensor freed = at::ones({3});
  freed.storage().set_nbytes(0);
  EXPECT_THAT([&] { worker.call("w1", kEcho, freed); }, Says("has no memory"));
  if (rank() == 0) {
    EXPECT_THAT([&] { worker.call("w1", kIgnore, std::string(runtime::kLargestBody, 'x'), {}); },
                Says("put the data in"));
  }
  EXPECT_EQ(worker.call("w1", kAdd, 1, 2), 3);
}

RANKWISE_TEST(Failures, AMalformedMessageRunsNothingAndCutsItsSenderOff, 2) {
  const Group world = join();
  if (rank() == 0) {
    Worker worker(world, "w0", basics());
    EXPECT_THAT([&] { worker.shutdown(); }, FailsAt("w1", Cause::kLost, "the header announces 1099511627776 bytes"));
    world->barrier()->wait();
    return;
  }
  const runtime::WorkerDirectory directory(world, "w1", {}, {});
  runtime::Channel channel(directory.group(), 0);
  const auto next_text = [&] {
    runtime::Message message;
    while ((message = channel.receive()).kind == runtime::MessageKind::kVote) {
    }
    return message.payload.bytes;
  };
  channel.send({.kind = runtime::MessageKind::kCall, .subject = 2});
  EXPECT_THAT(next_text(), testing::HasSubstr("there is no function number 2"));
  channel.send({.kind = runtime::MessageKind::kCall, .payload = {"abcde"}});
  EXPECT_THAT(next_text(), testing::HasSubstr("the message ends early"));
  std::vector frame{at::zeros({runtime::kFirstFrameBytes}, at::kByte)};
  *static_cast<runtime::MessageHeader*>(frame[0].data_ptr()) = {.kind = runtime::MessageKind::kCall,
                                                                .body = std::uint64_t{1} << 40U};
  directory.group()->send(frame, 0, 0)->wait();
  EXPECT_THAT(next_text(), testing::HasSubstr("could not read a message from worker \"w1\""));
  world->barrier()->wait();
}

TEST(Messages, WithAnyByteChangedAreReadWithinBoundsOrRefused) {
  const std::vector<runtime::Frame> frames = runtime::encode(
      {.payload = {"abc", {at::ones({2, 3}).t()}}, .devices = {c10::kCPU}, .leases = {runtime::Lease(0, 1, 2)}});
  ASSERT_EQ(frames.size(), 1);
  std::string refusals;
  for (size_t place = 0; place < 200; ++place) {
    for (const std::byte flip : {std::byte{0x01}, std::byte{0x40}, std::byte{0xFF}}) {
      try {
        const runtime::Message message = runtime::decode([&, first = true](std::span<std::byte> into) mutable {
          TORCH_CHECK(std::exchange(first, false), "nothing more was sent");
          std::ranges::copy(frames[0].bytes, into.begin());
          into[place] ^= flip;
        });
        for (const at::Tensor& tensor : message.payload.tensors) {
          EXPECT_TRUE(tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes()) << place;
        }
      } catch (const c10::Error& error) {
        refusals += error.what_without_backtrace();
      }
    }
  }
  for (const char* text : {"one version of Rankwise", "header's kind", "header announces", "ends early",
                           "no device type", "no plain dtype", "too large", "leave gaps or overlap"}) {
    EXPECT_THAT(refusals, testing::HasSubstr(text));
  }
}

}  // namespace
}  // namespace rankwise
