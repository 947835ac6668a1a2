#include <gtest/gtest.h>

#include "failure/blame/backend_error.hpp"
#include "failure/logs/triaged.hpp"

namespace rankwise::failure {
namespace {

/// A log in which each of `ranks` raises the backend's error with this clause.
template <typename Clause>
std::string backend_log(std::initializer_list<int> ranks, int world, const Clause& clause) {
  std::string log;
  for (const int rank : ranks) {
    const std::string call = describe_call("all_gather", rank, world, false);
    log += raised(rank, fmt::format("torch.distributed.DistBackendError: {}: {}", call, describe(clause)));
  }
  return log;
}

TEST(BackendBlame, TheMinorityOfADisagreementIsBlamedThoughAllRanksRaise) {
  const auto calls = [](const std::vector<int>& few, const std::vector<int>& many) {
    return CallMismatch{"collective #1", {{few, "all_gather(uint8[9])"}, {many, "all_gather(uint8[8])"}}};
  };
  EXPECT_EQ(outcome_of(triaged(backend_log({0, 1, 2, 3}, 4, calls({2}, {0, 1, 3})))), "collective [2]");
  EXPECT_EQ(outcome_of(triaged(backend_log({0}, 5, calls({1, 4}, {0, 2, 3})))), "collective [1, 4]");
  EXPECT_EQ(outcome_of(triaged(backend_log({0, 1}, 2, calls({0}, {1})))), "collective [0, 1]");
  const CallMismatch three_ways{"collective #1", {{{5}, "a()"}, {{0, 1}, "b()"}, {{2, 3, 4}, "c()"}}};
  EXPECT_EQ(outcome_of(triaged(backend_log({0}, 6, three_ways))), "collective [5]");
}

TEST(BackendBlame, TheRankThatOthersTimedOutOnIsHung) {
  const std::chrono::milliseconds limit(1500);
  EXPECT_EQ(outcome_of(triaged(backend_log({0, 3}, 4, PeerTimeout{limit, {1, 2}}))), "hang [1, 2]");
  EXPECT_EQ(outcome_of(triaged(backend_log({0}, 4, PeerTimeout{limit, {1}, 3}))), "hang [3]");
}

TEST(BackendBlame, RanksThatLostAPeerAreItsVictims) {
  const std::string victims = backend_log({0, 2}, 3, LostPeer{{1}, LostPeer::State::kLeft});
  EXPECT_EQ(outcome_of(triaged(victims + raised(1, "ValueError: bad record"))), "exception [1]");
}

}  // namespace
}  // namespace rankwise::failure
