#include "runtime/rpc/message.hpp"
#include "runtime/rpc/workers.hpp"

namespace rankwise {
namespace {

using namespace std::chrono_literals;

std::vector<at::Tensor> awkward_tensors() {
  const at::Tensor matrix = at::arange(60'000.0).view({200, 300});
  const at::Tensor complex = at::complex(matrix, matrix + 1);
  std::vector tensors{matrix,
                      matrix.t(),
                      matrix.slice(1, 5, 200, 3),
                      matrix[7],
                      matrix[7][3],
                      matrix[2].expand({50, 300}),
                      matrix.view({10, 20, 30, 10}).contiguous(at::MemoryFormat::ChannelsLast),
                      matrix.clone().requires_grad_() * 2,
                      complex.conj(),
                      at::imag(complex.conj()),
                      at::_efficientzerotensor({3, 2}),
                      at::empty({0}),
                      at::empty({3, 0, 2}),
                      at::arange(3'000'000, at::kInt)};
  for (const at::ScalarType dtype : {at::kBool, at::kByte, at::kChar, at::kShort, at::kLong, at::kUInt16, at::kUInt64,
                                     at::kHalf, at::kBFloat16, at::kDouble, at::kComplexDouble, at::kFloat8_e5m2}) {
    tensors.push_back(matrix.remainder(7).to(dtype));
    tensors.push_back(tensors.back()[1].slice(0, 0, 9, 2));
  }
  return tensors;
}

RANKWISE_TEST(Calls, CarryEveryKindOfValue, 2) {
  using Nest = std::map<std::string, std::tuple<std::optional<double>, std::vector<bool>, std::vector<std::uint8_t>>>;
  constexpr Function<Nest(const Nest&)> kNest{"nest"};
  constexpr Function<std::vector<at::Tensor>(std::vector<at::Tensor>)> kList{"list"};
  constexpr Function<std::string()> kName{"name"};
  constexpr Function<void(at::Tensor)> kClear{"clear"};
  Functions functions = basics();
  functions.add(kNest, std::identity()).add(kList, std::identity());
  functions.add(kName, [](Worker& self) { return self.name(); });
  functions.add(kClear, [](const at::Tensor& tensor) { tensor.zero_(); });
  Worker worker(join(), worker_name(rank()), functions);
  EXPECT_THAT(worker.names(), testing::ElementsAre("w0", "w1"));

  for (const std::string& callee : worker.names()) {
    EXPECT_EQ(worker.call(callee, kName), callee);
    const Nest nest{{std::string("a\0b", 3), {-0.5, {true, false}, {}}},
                    {"", {{}, {}, std::vector<std::uint8_t>(99'999, 7)}}};
    EXPECT_EQ(worker.call(callee, kNest, nest), nest);
    // Around the length at which a message needs a second frame.
    for (size_t length = 400; length < 520; ++length) {
      const Nest one{{std::string(length, 'x'), {}}};
      EXPECT_EQ(worker.call(callee, kNest, one), one);
    }
    EXPECT_FALSE(worker.call(callee, kEcho, at::Tensor()).defined());

    const std::vector<at::Tensor> sent = awkward_tensors();
    const std::vector<at::Tensor> got = worker.call(callee, kList, sent);
    ASSERT_EQ(got.size(), sent.size());
    for (size_t i = 0; i < sent.size(); ++i) {
      EXPECT_EQ(got[i].dtype(), sent[i].dtype()) << i;
      EXPECT_TRUE(got[i].to(at::kComplexDouble).equal(sent[i].to(at::kComplexDouble))) << i;
      EXPECT_FALSE(got[i].requires_grad()) << i;
      EXPECT_TRUE(!sent[i].is_non_overlapping_and_dense() || got[i].strides() == sent[i].strides()) << i;
    }

    const std::vector<at::Tensor> many = at::arange(600 * 1100.0).view({600, 1100}).unbind();
    EXPECT_TRUE(at::stack(worker.call(callee, kList, many)).equal(at::stack(many)));

    const at::Tensor ones = at::ones({5000});
    worker.call(callee, kClear, ones);
    EXPECT_EQ(ones.sum().item<float>(), 5000) << "the callee wrote to the caller's tensor";
  }
}

TEST(Messages, PointAtTheMemoryOfATensorWithoutGaps) {
  const at::Tensor whole = at::rand({4, 100, 100});
  for (const at::Tensor& tensor : {whole, whole.permute({2, 0, 1}), whole[2]}) {
    const std::vector<runtime::Frame> frames =
        runtime::encode({.payload = {.tensors = {tensor}}, .devices = {c10::kCPU}});
    ASSERT_EQ(frames.size(), 2);
    EXPECT_EQ(frames[1].bytes.data(), tensor.const_data_ptr());
  }
}

RANKWISE_TEST(Calls, ChainAndComeFromManyThreads, 2) {
  const Group world = join();
  std::optional<Future<int>> survivor;
  {
    Worker worker(world, worker_name(rank()), basics());
    const std::string peer = worker_name(1 - rank());
    const Future<int> sum = worker.call_async(peer, kAdd, 1, 2);
    const Future<int> further = sum.then([&](int value) { return worker.call_async(peer, kAdd, value, 10); });
    EXPECT_EQ(further.then([](int value) { return std::to_string(value); }).get(), "13");
    EXPECT_TRUE(sum.ready());
    EXPECT_EQ(sum.then([](int) {}).then([] { return 4; }).get(), 4);

    const Future<void> broken = sum.then([](int) { throw std::out_of_range("in a callback"); });
    EXPECT_THAT([&] { broken.then([] { ADD_FAILURE(); }).get(); }, Says<std::out_of_range>("in a callback"));

    const auto call_many = [&](int thread) {
      const auto futures =
          generate(500, [&](int i) { return worker.call_async(worker_name(i % 2), kAdd, i, 1000 * thread); });
      for (int i = 0; i < 500; ++i) {
        EXPECT_EQ(futures[i].get(), i + (1000 * thread));
      }
    };
    const auto threads = generate(4, [&](int thread) { return std::jthread(call_many, thread); });
    std::vector ones{at::ones({1})};
    world->allreduce(ones)->wait();
    EXPECT_EQ(ones[0].item<float>(), 2);
    survivor = sum;
  }
  EXPECT_EQ(survivor->then([](int value) { return -value; }).get(), -3);
  world->barrier()->wait();
}

RANKWISE_TEST(Calls, NestDeeplyAndAllAtOnce, 1, 3) {
  constexpr int kChains = 20;
  static constexpr Function<int(int, bool)> kHop{"hop"};
  // No chain returns before all have reached their ends, so every link of every chain needs a thread.
  std::latch ends(kChains);
  Functions functions;
  functions.add(kHop, [&](Worker& self, int left, bool meets) {
    if (left == 0 && meets) {
      ends.arrive_and_wait();
    }
    return left == 0 ? 0 : 1 + self.call(worker_name((rank() + 1) % world_size()), kHop, left - 1, meets);
  });
  Worker worker(join(), worker_name(rank()), functions);
  const auto chains = generate(kChains, [&](int) { return worker.call_async(worker.name(), kHop, 6, true); });
  for (const Future<int>& chain : chains) {
    EXPECT_EQ(chain.get(), 6);
  }
  EXPECT_EQ(worker.call(worker.name(), kHop, 150, false), 150);
}

/// A value that is not sendable, and that reports when it is destroyed.
struct Counter {
  std::shared_ptr<void> on_destruction;
  int count = 0;
};

RANKWISE_TEST(References, ReachAnyWorkerAndFreeTheirValueWithTheLastOne, 3) {
  constexpr Function<Remote<Counter>()> kMake{"make"};
  static constexpr Function<int(Remote<Counter>)> kBump{"bump"};
  constexpr Function<Remote<Counter>(Remote<Counter>)> kReturn{"return"};
  constexpr Function<void(std::optional<Remote<Counter>>)> kHold{"hold"};
  constexpr Function<int()> kBumpHeld{"bump held"};
  constexpr Function<void()> kAwaitFreed{"await freed"};
  constexpr Function<double(std::vector<Remote<at::Tensor>>)> kSum{"sum"};
  std::latch freed(1);
  std::optional<Remote<Counter>> held;
  Functions functions = basics();
  functions.add(kMake, [&](Worker& self) { return self.keep(Counter{{nullptr, [&](void*) { freed.count_down(); }}}); });
  functions.add(kBump, [](const Remote<Counter>& counter) { return ++counter.local().count; });
  functions.add(kReturn, std::identity());
  functions.add(kHold, [&](std::optional<Remote<Counter>> counter) { held = std::move(counter); });
  functions.add(kBumpHeld, [&](Worker& self) { return self.call(held->owner(), kBump, *held); });
  functions.add(kAwaitFreed, [&] { freed.wait(); });
  functions.add(kSum, [](const std::vector<Remote<at::Tensor>>& parts) {
    return (parts[0].fetch().get() + parts[1].fetch().get() + parts[2].fetch().get()).sum().item<double>();
  });
  Worker worker(join(), worker_name(rank()), functions);
  if (rank() != 0) {
    return;
  }

  const std::vector parts{worker.keep(at::ones({2000})), worker.remote("w1", kEcho, at::full({2000}, 2.0)).get(),
                          worker.remote("w2", kEcho, at::full({2000}, 4.0)).get()};
  EXPECT_EQ(parts[2].owner(), "w2");
  EXPECT_THAT([&] { return parts[1].local(); }, Says("the value is on worker \"w1\""));
  for (const std::string& callee : worker.names()) {
    EXPECT_EQ(worker.call(callee, kSum, parts), 14'000);
  }

  {
    Remote<Counter> counter = worker.call("w1", kMake);
    for (int i = 0; i < 30; ++i) {
      counter = worker.call(worker_name(i % 3), kReturn, counter);
    }
    EXPECT_EQ(worker.call("w1", kBump, counter), 1);
    worker.call("w2", kHold, counter);
  }
  for (int count = 2; count < 20; ++count) {
    EXPECT_EQ(worker.call("w2", kBumpHeld), count);
  }
  worker.call("w2", kHold, std::nullopt);
  EXPECT_NO_THROW(worker.call({"w1", 30s}, kAwaitFreed));
}

RANKWISE_TEST(Shutdown, DrainsNestedCallsAndCallbacksAndPrintsNothing, 3) {
  static constexpr Function<void(int)> kRelay{"relay"};
  std::atomic<int> relayed = 0;
  std::atomic<int> called_back = 0;
  Functions functions;
  // Nobody waits for anything, and each worker is idle most of the time.
  functions.add(kRelay, [&](Worker& self, int left) {
    if (++relayed; left > 1) {
      self.call_async(worker_name((rank() + 1) % 3), kRelay, left - 1).then([&] { ++called_back; });
    }
  });
  const Group world = join();
  testing::internal::CaptureStderr();
  for (int repeat = 1; repeat <= 10; ++repeat) {
    Worker worker(world, worker_name(rank()), functions);
    if (rank() == 0) {
      worker.call_async("w1", kRelay, 30).then([&] { ++called_back; });
    }
    worker.shutdown();
    EXPECT_EQ(relayed, 10 * repeat);
    EXPECT_EQ(called_back, 10 * repeat);
    EXPECT_THAT([&] { worker.call("w0", kRelay, 1); }, Says<c10::Error>("the caller has shut down"));
    EXPECT_NO_THROW(worker.shutdown());
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

}  // namespace
}  // namespace rankwise
