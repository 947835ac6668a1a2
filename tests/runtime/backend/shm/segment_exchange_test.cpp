#include "runtime/backend/shm/segment_exchange.hpp"

#include <gmock/gmock.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>

#include "runtime/backend/shm/group.hpp"

namespace rankwise::runtime {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SegmentExchange, TheSegmentHasNoPathAndOnlyItsOwnerMayOpenIt) {
  const base::Descriptor memory = Segment::create(2);
  struct stat status{};
  ASSERT_EQ(::fstat(memory.get(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777U, 0600U);
  EXPECT_EQ(status.st_nlink, 0U);
  EXPECT_EQ(status.st_blocks, 0);
  EXPECT_NE(::ftruncate(memory.get(), 0), 0);
}

TEST(SegmentExchange, TooManyRanksAreRefused) {
  EXPECT_THAT([] { Segment::create(kMaxRanks + 1); },
              ThrowsMessage<base::Error>(HasSubstr("1 to 1024 ranks, not 1025")));
}

TEST(SegmentExchange, MissingRanksAreNamed) {
  EXPECT_THAT([] { share_segment(unique_name(), Members::all(0, 3), 50ms); },
              ThrowsMessage<PeerError>(HasSubstr("waiting for ranks 1 and 2")));
  EXPECT_THAT([] { share_segment(unique_name(), Members::all(2, 3), 50ms); },
              ThrowsMessage<PeerError>(HasSubstr("waiting for rank 0")));
}

TEST(SegmentExchange, BothSidesRejectDifferentWorldSizes) {
  const std::string name = unique_name();
  const auto refused = ThrowsMessage<base::Error>(HasSubstr("rank 1 has world size 3, and rank 0 has 2"));
  const auto client = std::async(std::launch::async,
                                 [&] { EXPECT_THAT([&] { share_segment(name, Members::all(1, 3), 60s); }, refused); });
  EXPECT_THAT([&] { share_segment(name, Members::all(0, 2), 60s); }, refused);
  client.wait();
}

// A DataLoader's workers outlive a killed rank in the same way.
TEST(SegmentExchange, AKilledRankIsDeadEvenIfItsChildLives) {
  const std::string name = unique_name();
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  const base::Descriptor test_goes_on(ends[0]);
  base::Descriptor test_ends(ends[1]);
  const auto join = [&](int rank) {
    return ShmGroup(share_segment(name, Members::all(rank, 2), 60s), Members::all(rank, 2), 60s);
  };
  const pid_t victim = ::fork();
  if (victim == 0) {
    test_ends.reset();
    const ShmGroup group = join(1);
    if (::fork() == 0) {
      char nothing = 0;
      ::_exit(static_cast<int>(::read(test_goes_on.get(), &nothing, 1)));
    }
    ::raise(SIGKILL);
  }
  ShmGroup group = join(0);
  EXPECT_THAT(
      [&] { group.collectives.barrier({.timeout = 60s}); },
      ThrowsMessage<PeerError>(testing::Eq(std::string("barrier on rank 0 of 2: lost a peer: rank 1 is dead"))));
  ::waitpid(victim, nullptr, 0);
}

}  // namespace
}  // namespace rankwise::runtime
