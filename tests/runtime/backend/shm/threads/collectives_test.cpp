#include <latch>

#include "runtime/backend/shm/threads/thread_ranks.hpp"

namespace rankwise::runtime {
namespace {

// Sizes around the round header's capacity and the change of algorithm, and one that needs more than two slots.
constexpr std::array<size_t, 7> kCounts{0, 1, 6, 7, 4096, 4097, 300'001};

Request request_of(Operation operation, size_t count, int root = -1) {
  return {call_of(operation, count, root), kLong};
}

std::vector<Bytes> pieces_of(std::vector<Words>& lists) {
  std::vector<Bytes> pieces;
  std::ranges::transform(lists, std::back_inserter(pieces), bytes_of);
  return pieces;
}

Words sum_of_patterns(size_t count, int ranks, size_t first_seed = 0) {
  Words sum(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(sum, pattern(count, first_seed + rank), sum.begin(), std::plus<>());
  }
  return sum;
}

class OnRanks : public testing::TestWithParam<int> {};

TEST_P(OnRanks, AllReduceAndReduceGiveTheSum) {
  const int size = GetParam();
  on_ranks(size, [&](ShmGroup& group, int rank) {
    for (const size_t count : kCounts) {
      const Words sum = sum_of_patterns(count, size);
      for (const int root : {-1, size - 1}) {
        Words data = pattern(count, rank);
        group.collectives.all_reduce(request_of(Operation::kAllReduce, count, root), bytes_of(data));
        EXPECT_TRUE(data == (root < 0 || root == rank ? sum : pattern(count, rank))) << count << " to " << root;
      }
    }
  });
}

TEST_P(OnRanks, UnevenPiecesAreGatheredExchangedAndReduced) {
  const int size = GetParam();
  on_ranks(size, [&](ShmGroup& group, int rank) {
    for (const size_t count : kCounts) {
      const auto length = [&](int from, int to) { return count / (1 + ((from + (2 * to)) % 3)); };
      std::vector<Words> shared, given, received, parts;
      for (int peer = 0; peer < size; ++peer) {
        shared.emplace_back(length(peer, 0));
        given.push_back(pattern(length(rank, peer), (rank * size) + peer));
        received.emplace_back(length(peer, rank));
        parts.push_back(pattern(length(0, peer), (peer * size) + rank));
      }
      Words own = pattern(length(rank, 0), rank);
      Words sum(length(0, rank));
      group.collectives.all_gather(request_of(Operation::kAllGather, count), bytes_of(own), pieces_of(shared));
      group.collectives.all_to_all(request_of(Operation::kAllToAll, 0), pieces_of(given), pieces_of(received));
      group.collectives.reduce_scatter(request_of(Operation::kReduceScatter, count), pieces_of(parts), bytes_of(sum));
      for (int peer = 0; peer < size; ++peer) {
        EXPECT_TRUE(shared[peer] == pattern(length(peer, 0), peer)) << count;
        EXPECT_TRUE(received[peer] == pattern(length(peer, rank), (peer * size) + rank)) << count;
      }
      EXPECT_TRUE(sum == sum_of_patterns(sum.size(), size, rank * size)) << count;
    }
  });
}

TEST_P(OnRanks, NoWakeUpIsLostAmongRanksThatComeLate) {
  const int size = GetParam();
  on_ranks(size, [&](ShmGroup& group, int rank) {
    for (std::uint32_t i = 0; i < 300; ++i) {
      if (i % 10 == 0 && static_cast<int>(i / 10) % size == rank) {
        std::this_thread::sleep_for(std::chrono::microseconds(400 + i));
      }
      Words data{i};
      group.collectives.all_reduce(request_of(Operation::kAllReduce, 1), bytes_of(data));
      ASSERT_EQ(data[0], i * size);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Collectives, OnRanks, testing::Values(1, 2, 3, 4, 7));

TEST(Collectives, ADisagreementReachesAllRanksAndWritesNoOutput) {
  on_ranks(3, [](ShmGroup& group, int rank) {
    Words data = pattern(rank == 1 ? 100'000 : 2, rank);
    const auto all_reduce = [&] {
      group.collectives.all_reduce(request_of(Operation::kAllReduce, data.size()), bytes_of(data));
    };
    EXPECT_THAT(all_reduce, fails_with<Disagreement>("collective #1: rank 1 called all_reduce(uint32[100000], SUM); "
                                                     "ranks 0 and 2 called all_reduce(uint32[2], SUM)"));
    EXPECT_TRUE(data == pattern(data.size(), rank));
    data = pattern(5, rank);
    all_reduce();
    EXPECT_EQ(data, sum_of_patterns(5, 3));
  });
}

TEST(Collectives, AfterATimeoutTheGroupIsUnusableAndLatecomersNameTheMissingRank) {
  std::latch gave_up(1);
  std::latch all_done(2);
  on_ranks(3, [&](ShmGroup& group, int rank) {
    const auto barrier = [&] { group.collectives.barrier({.timeout = rank == 0 ? kShort : kLong}); };
    if (rank == 0) {
      EXPECT_THAT(barrier, fails_with<PeerError>("timed out after 0.1 s waiting for rank"));
      EXPECT_THAT(barrier, fails_with<PeerError>("out of step since"));
      gave_up.count_down();
    } else if (rank == 1) {
      gave_up.wait();
      EXPECT_THAT(barrier, fails_with<PeerError>("lost a peer: rank 2 has left the group"));
    } else {
      gave_up.wait();
      return;
    }
    all_done.arrive_and_wait();
  });
}

TEST(Collectives, ClosingEndsTheOwnWait) {
  std::latch ended(1);
  on_ranks(2, [&](ShmGroup& group, int rank) {
    if (rank == 0) {
      const std::jthread closer([&] { group.close(); });
      EXPECT_THAT([&] { group.collectives.barrier({.timeout = kLong}); },
                  fails_with<PeerError>("has closed the group"));
      ended.count_down();
    }
    ended.wait();
  });
}

}  // namespace
}  // namespace rankwise::runtime
