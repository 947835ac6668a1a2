#include "failure/collectives/call_audit.hpp"

#include <gmock/gmock.h>

#include <fstream>

#include "base/error.hpp"
#include "failure/blame/finding_lines.hpp"
#include "failure/blame/first_failure.hpp"
#include "process/scratch_folder.hpp"

namespace rankwise::failure {
namespace {

using Ranks = std::vector<int>;
using End = RankStatus::End;
using testing::HasSubstr;

const CallGroup kWorld{"0", 0, {0, 1, 2, 3}};

Call all_reduce(std::int64_t count = 8, const CallGroup& group = kWorld) {
  return {.group = group,
          .backend = "gloo",
          .operation = Operation::kAllReduce,
          .reduction = Reduction::kSum,
          .dtype = "float32",
          .shapes = {{count}},
          .sent = {{.count = count, .digest = 1}},
          .expected = {{.count = count}},
          .site = "train.py:5 in step"};
}

Call message(Operation operation, int peer, std::uint64_t digest = 0, std::int64_t count = 8) {
  Call call{.group = kWorld, .backend = "gloo", .operation = operation, .root = peer, .dtype = "float32"};
  (operation == Operation::kSend ? call.sent : call.expected)
      .push_back({.peer = peer, .count = count, .digest = digest});
  return call;
}

class Audit : public testing::Test {
 protected:
  void SetUp() override {
    for (int rank = 0; rank < 4; ++rank) {
      logs.push_back(std::make_unique<CallLog>(folder.path, CallLogOwner{rank, 4, "", true}, 1 << 13));
      job.ranks.push_back({.rank = rank, .end = End::kAlive});
    }
  }

  Call wait_in(int rank, Call call) {
    logs[rank]->enter(call);
    logs[rank]->block(call.id);
    return call;
  }

  void finish(int rank, const Call& call, std::uint64_t digest = 7, int source = kEveryone) {
    Completion completion;
    if (!call.expected.empty()) {
      completion.received = {{.peer = source, .count = call.expected[0].count, .digest = digest}};
    }
    logs[rank]->complete(wait_in(rank, call), completion);
  }

  void all_finish_with_other_bytes_on(int odd_rank) {
    for (int rank = 0; rank < 4; ++rank) {
      finish(rank, all_reduce(), rank == odd_rank ? 8 : 7);
    }
  }

  void all_finish(int times, const std::function<void()>& between = [] {}) {
    for (int i = 0; i < 4 * times; ++i) {
      finish(i % 4, all_reduce());
      between();
    }
  }

  std::vector<report::Finding> findings(End end = End::kAlive) {
    for (RankStatus& status : job.ranks) {
      status.end = status.end == End::kAlive ? end : status.end;
    }
    job.hung = end == End::kAlive;
    audit.conclude(job);
    return first_failure(job);
  }

  std::pair<std::string, Ranks> verdict(End end = End::kAlive) {
    first = findings(end).at(0);
    return {std::string(report::to_string(first.cause)), first.ranks};
  }

  process::ScratchFolder folder;
  std::vector<std::unique_ptr<CallLog>> logs;
  CallAudit audit{folder.path};
  JobStatus job{.world = 4};
  report::Finding first;
};

auto is(const std::string& cause, const Ranks& ranks) { return std::pair(cause, ranks); }

TEST_F(Audit, ALongCorrectJobIsCheckedWholeThroughASmallLog) {
  all_finish(500, [&] { audit.poll(); });
  EXPECT_TRUE(findings(End::kExited).empty());
  EXPECT_EQ(std::pair(audit.checked(), audit.unchecked()), std::pair(500L, 0L));
  EXPECT_TRUE(audit.notes().empty());
}

TEST_F(Audit, TheRankWithAnotherShapeIsBlamedWithBothSites) {
  all_finish(2);
  for (int rank = 0; rank < 4; ++rank) {
    wait_in(rank, all_reduce(rank == 2 ? 12 : 8));
  }
  EXPECT_EQ(verdict(), is("collective", {2}));
  EXPECT_THAT(first.summary, HasSubstr("rank 2 calls all_reduce(float32 [12], SUM) where ranks 0, 1 and 3 call"));
  EXPECT_EQ(line_of(first, "rank 2"), "all_reduce(float32 [12], SUM) at train.py:5 in step");
}

TEST_F(Audit, WithNoMajorityEveryMemberIsNamed) {
  const CallGroup pair{"1", 0, {1, 3}};
  Call other = all_reduce(8, pair);
  other.reduction = Reduction::kMax;
  wait_in(1, all_reduce(8, pair));
  wait_in(3, other);
  EXPECT_EQ(verdict(), is("collective", {1, 3}));
}

TEST_F(Audit, AnUnevenExchangeBlamesTheRankThatDisagreesWithTheOthers) {
  for (int rank = 0; rank < 4; ++rank) {
    Call call{.group = kWorld, .operation = Operation::kAllToAll};
    for (int peer = 0; peer < 4; ++peer) {
      call.sent.push_back({.peer = peer, .count = peer + (rank == 1 ? 2 : 1)});
      call.expected.push_back({.peer = peer, .count = rank + 1});
    }
    wait_in(rank, call);
  }
  EXPECT_EQ(verdict(), is("collective", {1}));
}

TEST_F(Audit, ABarrierOnTheWayOutOfAnExceptionComesSecond) {
  for (int rank = 0; rank < 4; ++rank) {
    wait_in(rank, rank == 1 ? Call{.group = kWorld, .handling = "KeyError: 3"} : all_reduce());
  }
  EXPECT_EQ(verdict(), is("exception", {1}));
}

TEST_F(Audit, OneRankWithOtherBytesAfterAnAllReduceIsATransportFault) {
  all_finish_with_other_bytes_on(3);
  EXPECT_EQ(verdict(End::kExited), is("transport", {3}));
}

TEST_F(Audit, ARaceExplainsTheWrongDataThatItCauses) {
  const Call call = wait_in(1, message(Operation::kSend, 2, 5));
  finish(2, message(Operation::kRecv, 1), 6, 1);
  logs[1]->report({.kind = Incident::Kind::kWrite, .call = call, .what = "aten::zero_"});
  logs[1]->complete(call, {});
  EXPECT_EQ(verdict(End::kExited), is("race", {1}));
}

TEST_F(Audit, AChangedMessageIsPinnedToItsLink) {
  for (const std::uint64_t digest : {4, 5}) {
    finish(1, message(Operation::kSend, 2, digest));
    finish(2, message(Operation::kRecv, 1), 4, 1);
  }
  EXPECT_EQ(verdict(End::kExited), is("transport", {2}));
  EXPECT_THAT(first.links, testing::ElementsAre(std::array{1, 2}));
  EXPECT_THAT(first.summary, HasSubstr("recv #2 from rank 1"));
}

TEST_F(Audit, ReceivesFromAnyRankMayBeWaitedForInAnyOrder) {
  for (const std::uint64_t digest : {4, 5}) {
    finish(1, message(Operation::kSend, 0, digest));
    finish(0, message(Operation::kRecv, kEveryone), 9 - digest, 1);
  }
  audit.poll();
  EXPECT_FALSE(audit.has_fault());
  finish(1, message(Operation::kSend, 0, 6));
  finish(0, message(Operation::kRecv, kEveryone), 7, 1);
  EXPECT_EQ(verdict(End::kExited), is("transport", {0}));
}

TEST_F(Audit, AChainOfWaitsEndsAtTheHungRank) {
  logs[3]->enter(*std::make_unique<Call>(message(Operation::kRecv, 0)));
  for (int rank = 0; rank < 3; ++rank) {
    wait_in(rank, message(Operation::kRecv, rank + 1));
  }
  EXPECT_EQ(verdict(), is("hang", {3}));
  EXPECT_EQ(line_of(first, "waiting"), "rank 0 in recv #1 from rank 1 (gloo) for rank 1");
}

TEST_F(Audit, GroupsCalledInAnotherOrderAreADeadlock) {
  for (int rank = 0; rank < 4; ++rank) {
    wait_in(rank, all_reduce(8, rank == 2 ? CallGroup{"1", 0, kWorld.members} : kWorld));
  }
  EXPECT_EQ(verdict(), is("collective", {2}));
}

TEST_F(Audit, ARankThatArrivesAfterTheTimeoutIsStillTheOneThatHung) {
  for (const int rank : {0, 1, 3, 2}) {
    const Call call = wait_in(rank, all_reduce());
    if (rank == 3) {
      logs[0]->complete(call, {.error = "gloo: Timed out waiting 10ms"});
      job.ranks[0] = {.end = End::kExited, .status = 1, .error = RankError{.kind = RankError::Kind::kTimeout}};
    }
  }
  EXPECT_EQ(verdict(), is("hang", {2}));
}

TEST_F(Audit, OfTwoFinishedRanksOnlyTheAwaitedOneLeftEarly) {
  job.ranks[0].end = job.ranks[1].end = job.ranks[2].end = End::kExited;
  wait_in(3, message(Operation::kRecv, 1));
  EXPECT_EQ(verdict(), is("exit", {1}));
}

TEST_F(Audit, ACollectiveThatOneRankMakesAloneIsAFaultEvenIfAllExit) {
  logs[2]->enter(*std::make_unique<Call>(all_reduce()));
  EXPECT_EQ(verdict(End::kExited), is("collective", {2}));
}

TEST_F(Audit, OverwrittenCallsRaiseNoAlarmByThemselves) {
  all_finish(300);
  EXPECT_TRUE(findings(End::kExited).empty());
  EXPECT_THAT(audit.notes(), testing::ElementsAre(HasSubstr("overwritten")));
}

TEST_F(Audit, WrongDataIsSeenAfterItsCallIsOverwritten) {
  all_finish_with_other_bytes_on(3);
  all_finish(300);
  EXPECT_EQ(verdict(End::kExited), is("transport", {}));
}

TEST_F(Audit, ADisagreementIsSeenAfterItsCallIsOverwritten) {
  for (int rank = 0; rank < 4; ++rank) {
    finish(rank, all_reduce(rank == 1 ? 4 : 8));
  }
  all_finish(300);
  EXPECT_EQ(verdict(End::kExited), is("collective", {1}));
}

TEST_F(Audit, TheFirstNanIsANoteThatOutlivesItsCall) {
  for (int rank = 0; rank < 4; ++rank) {
    const Call call = wait_in(rank, all_reduce());
    if (rank == 2) {
      logs[rank]->report({.kind = Incident::Kind::kNan, .call = call});
    }
    logs[rank]->complete(call, {.received = {{.count = 8, .digest = 7}}});
  }
  all_finish(300);
  EXPECT_TRUE(findings(End::kExited).empty());
  EXPECT_THAT(audit.notes().at(0), HasSubstr("all_reduce #1 (gloo, group of 4) by rank 2, at train.py:5"));
}

TEST_F(Audit, ADamagedLogIsRefusedByName) {
  all_finish(3);
  const std::filesystem::path file = std::filesystem::directory_iterator(folder.path)->path();
  const auto size = std::filesystem::file_size(file);
  std::fstream(file).seekp(static_cast<std::streamoff>(size) - (1 << 13) + 6) << std::string(40, '\xff');
  const auto refused = testing::ThrowsMessage<base::Error>(HasSubstr(file.filename()));
  EXPECT_THAT([&] { CallAudit(folder.path).poll(); }, refused);
  std::filesystem::resize_file(file, size / 2);
  EXPECT_THAT([&] { CallAudit(folder.path).poll(); }, refused);
}

}  // namespace
}  // namespace rankwise::failure
