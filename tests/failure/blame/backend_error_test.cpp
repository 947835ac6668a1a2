#include "failure/blame/backend_error.hpp"

#include <gtest/gtest.h>

namespace rankwise::failure {
namespace {

using PeerState = LostPeer::State;

/// Also checks that the sentence is the one in saved logs.
template <typename Clause>
void expect_round_trip(const Clause& clause, std::optional<Clause> BackendError::* field, const std::string& sentence) {
  EXPECT_EQ(describe(clause), sentence);
  const auto error = parse_backend_error("DistBackendError: " + describe_call("recv", 5, 2, true) + ": " + sentence);
  ASSERT_TRUE(error) << sentence;
  EXPECT_EQ(error->operation, "recv");
  EXPECT_TRUE((*error).*field == clause) << sentence;
}

TEST(BackendError, EveryClauseIsParsedBackToItsData) {
  const auto timeout = &BackendError::timeout;
  const std::chrono::milliseconds limit(1500);
  expect_round_trip({limit, {0, 1, 3}}, timeout, "timed out after 1.5 s waiting for ranks 0, 1 and 3");
  expect_round_trip({limit, {1}, 3}, timeout, "timed out after 1.5 s waiting for rank 1, held up in turn by rank 3");
  expect_round_trip({limit, {}, {}, "any rank"}, timeout, "timed out after 1.5 s waiting for any rank");

  const auto lost = &BackendError::lost;
  expect_round_trip({{2}, PeerState::kDead, 1}, lost, "lost a peer: rank 2 is dead, and rank 1 gave up on it");
  expect_round_trip({{2}, PeerState::kLeft}, lost, "lost a peer: rank 2 has left the group");
  expect_round_trip({{2}, PeerState::kDisconnected, {}, " (reset)"}, lost, "lost a peer: rank 2 is gone (reset)");
  expect_round_trip({{2}, PeerState::kSilent}, lost, "lost a peer: rank 2 did not answer in time");
  expect_round_trip({{2}, PeerState::kGaveUp}, lost, "lost a peer: rank 2 gave up waiting for this rank");
  expect_round_trip({.detail = "gloo said: reset"}, lost, "lost a peer: gloo said: reset");

  expect_round_trip({"collective #7", {{{1}, "barrier()"}, {{0, 2}, "gather()"}}}, &BackendError::mismatch,
                    "ranks disagree in collective #7: rank 1 called barrier(); ranks 0 and 2 called gather()");
}

TEST(BackendError, AQuotedTimeoutIsATimeoutAndOtherTextIsNoError) {
  const std::string quoting = "send on rank 0 of 2: lost a peer: since this error: recv on rank 0 of 2: ";
  EXPECT_TRUE(parse_backend_error(quoting + "timed out after 1 s waiting for rank 1")->is_timeout());
  EXPECT_TRUE(parse_backend_error(quoting + "lost a peer: rank 1 did not answer in time")->is_timeout());
  EXPECT_FALSE(parse_backend_error(quoting + "lost a peer: rank 1 is dead")->is_timeout());
  EXPECT_FALSE(parse_backend_error("ValueError: bad record on rank 1"));
}

}  // namespace
}  // namespace rankwise::failure
