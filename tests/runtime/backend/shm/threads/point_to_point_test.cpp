#include <latch>

#include "runtime/backend/shm/threads/thread_ranks.hpp"

namespace rankwise::runtime {
namespace {

constexpr size_t kMoreThanAPipe = 300'001;

class Posted {
 public:
  Posted(ShmGroup& group, Operation operation, Words& words, int peer, int tag = 0, Timeout timeout = kLong)
      : group_(&group) {
    auto promise = std::make_shared<std::promise<int>>();
    peer_ = promise->get_future();
    transfer_ = group.p2p.post({call_of(operation, words.size()), peer, tag, bytes_of(words), timeout},
                               [promise](int source, const std::exception_ptr& error) {
                                 error ? promise->set_exception(error) : promise->set_value(source);
                               });
  }

  int wait() {
    group_->p2p.finish(transfer_);
    return wait_passively();
  }

  int wait_passively() { return peer_.get(); }

 private:
  ShmGroup* group_;
  std::future<int> peer_;
  TransferPtr transfer_;
};

TEST(PointToPoint, MessagesPassEachOtherByTagAndKeepTheirOrderWithinOne) {
  on_ranks(2, [](ShmGroup& group, int rank) {
    const std::array<size_t, 4> counts{kMoreThanAPipe, 3, 0, kMoreThanAPipe};
    const std::array tags{1, 1, 2, 3};
    std::vector<Words> messages(4);
    std::vector<Posted> sends;
    for (const size_t i : rank == 0 ? std::array<size_t, 4>{0, 1, 2, 3} : std::array<size_t, 4>{3, 0, 2, 1}) {
      messages[i] = rank == 0 ? pattern(counts[i], i) : Words(counts[i]);
      if (rank == 0) {
        sends.emplace_back(group, Operation::kSend, messages[i], 1, tags[i]);
      } else {
        Posted(group, Operation::kReceive, messages[i], 0, tags[i]).wait();
        EXPECT_TRUE(messages[i] == pattern(counts[i], i)) << i;
      }
    }
    std::ranges::for_each(sends, &Posted::wait);
  });
}

TEST(PointToPoint, TransfersEndThoughNobodyWaitsAndAlsoToOneself) {
  for (const int size : {1, 2, 3}) {
    on_ranks(size, [&](ShmGroup& group, int rank) {
      Words given = pattern(kMoreThanAPipe, rank);
      Words taken(kMoreThanAPipe);
      Posted send(group, Operation::kSend, given, (rank + 1) % size);
      const int source = Posted(group, Operation::kReceive, taken, kAnySource).wait_passively();
      send.wait_passively();
      EXPECT_EQ(source, (rank + size - 1) % size);
      EXPECT_TRUE(taken == pattern(kMoreThanAPipe, source));
    });
  }
}

TEST(PointToPoint, SeveralThreadsOnEachRankTalkAtOnceBesideCollectives) {
  on_ranks(4, [](ShmGroup& group, int rank) {
    const std::jthread barriers([&] {
      for (int i = 0; i < 40; ++i) {
        group.collectives.barrier({.timeout = kLong});
      }
    });
    on_threads(3, [&](int tag) {
      for (size_t i = 0; i < 40; ++i) {
        Words given = pattern(i * i * 20, rank + tag);
        Words taken(given.size());
        Posted send(group, Operation::kSend, given, rank ^ (tag + 1), tag);
        Posted(group, Operation::kReceive, taken, rank ^ (tag + 1), tag).wait();
        send.wait();
        EXPECT_TRUE(taken == pattern(taken.size(), (rank ^ (tag + 1)) + tag));
      }
    });
  });
}

TEST(PointToPoint, MoreAcksThanTheirPipeHoldsAllArrive) {
  on_ranks(2, [](ShmGroup& group, int rank) {
    std::vector<Words> messages(500, Words(1));
    std::vector<Posted> posted;
    for (std::uint32_t i = 0; i < messages.size(); ++i) {
      messages[i][0] = rank == 0 ? i : 0;
      posted.emplace_back(group, rank == 0 ? Operation::kSend : Operation::kReceive, messages[i], 1 - rank);
    }
    for (std::uint32_t i = 0; i < messages.size(); ++i) {
      posted[i].wait();
      EXPECT_EQ(messages[i][0], i);
    }
  });
}

TEST(PointToPoint, AMismatchFailsBothEndsAndTheNextMessageIsIntact) {
  on_ranks(2, [](ShmGroup& group, int rank) {
    const Operation operation = rank == 0 ? Operation::kSend : Operation::kReceive;
    Words words = pattern(rank == 0 ? kMoreThanAPipe : 2, rank);
    EXPECT_THAT([&] { Posted(group, operation, words, 1 - rank, 5).wait(); },
                fails_with<Disagreement>("tag 5: rank 0 called send(uint32[300001]); rank 1 called recv(uint32[2])"));
    EXPECT_TRUE(words == pattern(words.size(), rank));
    words = pattern(9, rank);
    Posted(group, operation, words, 1 - rank).wait();
    EXPECT_EQ(words, pattern(9, 0));
  });
}

TEST(PointToPoint, AChainOfWaitsNamesItsEnd) {
  on_ranks(4, [](ShmGroup& group, int rank) {
    Words word(1);
    if (rank < 3) {
      EXPECT_THAT([&] { Posted(group, Operation::kReceive, word, rank + 1).wait(); },
                  fails_with<PeerError>("lost a peer: rank 3 has left the group"));
    }
  });
}

TEST(PointToPoint, AReceiveThatTimedOutTakesNoLaterMessage) {
  std::latch timed_out(1);
  on_ranks(2, [&](ShmGroup& group, int rank) {
    Words word{7U * rank};
    Words abandoned{0};
    if (rank == 0) {
      EXPECT_THAT([&] { Posted(group, Operation::kReceive, abandoned, 1, 0, kShort).wait(); },
                  fails_with<PeerError>("recv on rank 0 of 2: timed out after 0.1 s waiting for rank 1"));
      timed_out.count_down();
    }
    timed_out.wait();
    Posted(group, rank == 0 ? Operation::kReceive : Operation::kSend, word, 1 - rank).wait();
    EXPECT_EQ(word[0] + abandoned[0], 7U);
    EXPECT_EQ(abandoned[0], 0U);
  });
}

TEST(PointToPoint, ASendThatTimedOutFailsItsLateReceiver) {
  std::latch timed_out(1);
  std::latch ended(2);
  on_ranks(2, [&](ShmGroup& group, int rank) {
    Words words(kMoreThanAPipe);
    if (rank == 0) {
      EXPECT_THAT([&] { Posted(group, Operation::kSend, words, 1, 0, kShort).wait(); },
                  fails_with<PeerError>("timed out"));
      timed_out.count_down();
    } else {
      timed_out.wait();
      EXPECT_THAT([&] { Posted(group, Operation::kReceive, words, 0).wait(); },
                  fails_with<PeerError>("rank 0 gave up waiting for this rank"));
    }
    ended.arrive_and_wait();
  });
}

}  // namespace
}  // namespace rankwise::runtime
