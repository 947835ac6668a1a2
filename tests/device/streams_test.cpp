// Comparisons and the backend on an accelerator whose streams lag behind.
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>

#include "device/toy_device.hpp"
#include "rankwise/comm.hpp"
#include "rankwise/compare.hpp"
#include "rankwise/gtest_ranks.hpp"

namespace rankwise {
namespace {

/// Blocks the current stream until some thread waits for it, or the test is over.
class Lag {
 public:
  explicit Lag(c10::Device device) : stream_(toy::new_stream(device)), guard_(stream_) {}

  void begin() {
    gate_.hold(stream_);
    opener_ = std::async(std::launch::async, [this] {
      toy::await_waiter(stream_);
      gate_.open();
    });
  }

  ~Lag() { stream_.synchronize(); }

 private:
  c10::Stream stream_;
  c10::StreamGuard guard_;
  toy::Gate gate_;
  std::future<void> opener_;
};

void fill(const at::Tensor& tensor, double value) {
  toy::launch(tensor, [value](const at::Tensor& memory) { memory.fill_(value); });
}

TEST(ToyDevice, AStreamRunsBehindItsCallerAndApartFromOthers) {
  const at::Tensor tensor = at::zeros({4}).to(toy::device(0));
  const c10::Stream side = toy::new_stream(toy::device(0));
  toy::Gate gate;
  gate.hold(side);
  {
    const c10::StreamGuard guard(side);
    fill(tensor, 1);
  }
  EXPECT_TRUE(tensor.cpu().equal(at::zeros({4})));
  gate.open();
  side.synchronize();
  EXPECT_TRUE(tensor.cpu().equal(at::ones({4})));
}

TEST(ToyDevice, FreedMemoryIsOverwrittenUnlessItsReaderWasRecorded) {
  for (const bool recorded : {true, false}) {
    at::Tensor tensor = at::ones({4}).to(toy::device(0));
    const c10::Stream side = toy::new_stream(toy::device(0));
    toy::Gate gate;
    gate.hold(side);
    const c10::StreamGuard guard(side);
    const at::Tensor copy = tensor.clone();
    if (recorded) {
      c10::impl::getDeviceGuardImpl(c10::kPrivateUse1)->recordDataPtrOnStream(tensor.storage().data_ptr(), side);
    }
    tensor.reset();
    toy::settle(guard.original_stream());
    gate.open();
    EXPECT_EQ(copy.cpu().equal(at::ones({4})), recorded);
  }
}

TEST(CompareOnDevice, ReadsAfterTheCurrentStream) {
  // The larger tensor would be split among threads if it were on the CPU, and those have other current streams.
  for (const std::int64_t size : {8, 3'000'000}) {
    Lag lag(toy::device(1));
    const at::Tensor actual = at::zeros({size}).to(toy::device(1));
    lag.begin();
    fill(actual, 2);
    EXPECT_NO_THROW(assert_close(actual, at::full({size}, 2.0), {.check_device = false}));
  }
}

TEST(CompareOnDevice, ExplainsAMismatchAsOnTheCpu) {
  const at::Tensor reference = at::arange(600.0).view({20, 30}).t();
  const at::Tensor actual = reference * 2;
  const CompareResult result = compare(actual.to(toy::device(0)), reference.to(toy::device(0)));
  EXPECT_EQ(result.cause, "scale");
  EXPECT_EQ(result.message, compare(actual, reference).message);
  EXPECT_EQ(compare(actual.to(toy::device(0)), actual.to(toy::device(1))).cause, "attributes");
}

TEST(CompareOnDevice, ReadsInBoundedPieces) {
  const at::Tensor reference = at::ones({4096, 4096});
  const at::Tensor actual = reference.to(toy::device(0));
  std::vector<size_t> reads;
  toy::observe_reads([&](size_t bytes) { reads.push_back(bytes); });
  EXPECT_TRUE(compare(actual.t(), reference, {.check_device = false}));
  toy::observe_reads(nullptr);
  EXPECT_GE(std::reduce(reads.begin(), reads.end()), actual.nbytes());
  EXPECT_LE(std::ranges::max(reads), actual.nbytes() / 4);
}

TEST(CompareOnDevice, AWriteByAnotherStreamIsARaceWhicheverReadItFollows) {
  const at::Tensor reference = at::full({1000}, 2.0);
  const c10::Stream writer = toy::new_stream(toy::device(0));
  int races = 0;
  for (int turn = 1, reads = 1; turn <= reads; ++turn) {
    const at::Tensor actual = at::zeros({1000}).to(toy::device(0));
    reads = 0;
    toy::observe_reads([&](size_t /*bytes*/) {
      if (++reads == turn) {
        const c10::StreamGuard guard(writer);
        fill(actual, 2);
        writer.synchronize();
      }
    });
    const CompareResult result = compare(actual, reference, {.check_device = false});
    toy::observe_reads(nullptr);
    races += result.cause == "race" ? 1 : 0;
    // A write after the last read cannot be seen.
    EXPECT_TRUE(result.close || result.cause == "race" || turn == reads) << turn << "\n" << result.message;
    EXPECT_EQ(result.mismatched > 0, result.max_abs_diff == 2.0L) << result.message;
  }
  EXPECT_GT(races, 0);
}

RANKWISE_TEST(GroupOnDevice, CallsFollowTheCallersStream, 2) {
  const Group world = join();
  const c10::Device device = toy::device(rank());
  {
    Lag lag(device);
    std::vector tensors{at::zeros({8}).to(device)};
    lag.begin();
    fill(tensors[0], rank() + 1);
    world->allreduce(tensors)->wait();
    EXPECT_TRUE(tensors[0].cpu().equal(at::full({8}, 3.0)));
  }
  // The sender's fill must come before the message, and the receiver's must not come after it.
  Lag lag(device);
  std::vector tensors{at::zeros({8}).to(device)};
  lag.begin();
  fill(tensors[0], rank() == 0 ? 5 : -1);
  if (rank() == 0) {
    world->barrier()->wait();
    world->send(tensors, 1, 0)->wait();
    world->barrier()->wait();
  } else {
    const auto work = world->recv(tensors, 0, 0);
    // The message arrives during the barriers, so a thread with other current streams receives it.
    world->barrier()->wait();
    world->barrier()->wait();
    work->wait();
  }
  EXPECT_TRUE(tensors[0].cpu().equal(at::full({8}, 5.0)));
}

}  // namespace
}  // namespace rankwise
