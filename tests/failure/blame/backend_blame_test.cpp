#include <gtest/gtest.h>

#include "failure/logs/triaged.hpp"
#include "runtime/backend/shm/call.hpp"

// The messages come from the backend's own functions, so that a change of their wording is noticed here.
namespace rankwise::failure {
namespace {

using shm::Members;

template <typename Error>
std::string log_of(std::initializer_list<int> ranks, int world, const Error& error_on) {
  std::string log;
  for (const int rank : ranks) {
    log +=
        raised(rank, fmt::format("torch.distributed.DistBackendError: {}", error_on(Members::all(rank, world)).what()));
  }
  return log;
}

auto disagreement(const std::vector<std::int64_t>& counts) {
  return [=](const Members& members) {
    std::vector<shm::Call> calls;
    calls.reserve(counts.size());
    for (const std::int64_t count : counts) {
      calls.push_back({.operation = shm::Operation::kAllGather, .count = count});
    }
    try {
      shm::require_agreement(calls, members, 1);
    } catch (const shm::Disagreement& error) {
      return error;
    }
    return shm::Disagreement("none");
  };
}

TEST(Testimony, TheMinorityOfADisagreementIsBlamedThoughAllRanksRaise) {
  EXPECT_EQ(outcome_of(triaged(log_of({0, 1, 2, 3}, 4, disagreement({8, 8, 9, 8})))), "collective [2]");
  EXPECT_EQ(outcome_of(triaged(log_of({0}, 5, disagreement({8, 7, 8, 8, 7})))), "collective [1, 4]");
  EXPECT_EQ(outcome_of(triaged(log_of({0, 1}, 2, disagreement({8, 9})))), "collective [0, 1]");
}

TEST(Testimony, TheRankThatOthersTimedOutOnIsHung) {
  const auto late = [](const char* peers) {
    return
        [=](const Members& members) { return timed_out(members, shm::Operation::kReceive, shm::Timeout(1500), peers); };
  };
  EXPECT_EQ(outcome_of(triaged(log_of({0, 3}, 4, late("ranks 1 and 2")))), "hang [1, 2]");
  EXPECT_EQ(outcome_of(triaged(log_of({0}, 4, late("rank 1, held up in turn by rank 3")))), "hang [3]");
}

TEST(Testimony, RanksThatLostAPeerAreItsVictims) {
  const std::string victims = log_of({0, 2}, 3, [](const Members& members) {
    return lost_peer(members, shm::Operation::kBarrier, "rank 1 has left the group");
  });
  EXPECT_EQ(outcome_of(triaged(victims + raised(1, "ValueError: bad record"))), "exception [1]");
}

}  // namespace
}  // namespace rankwise::failure
