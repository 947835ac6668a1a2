#include "failure/logs/story_draft.hpp"

#include <re2/re2.h>

#include <csignal>

#include "failure/blame/account.hpp"
#include "failure/logs/logged_calls.hpp"

namespace rankwise::failure {
namespace {

using End = RankStatus::End;
using Kind = RankError::Kind;
using Weight = Fact::Weight;

// A backend has many words for a peer that is gone. They are a cause only where nothing else is.
void excuse_backend_errors(StoryDraft& draft) {
  static const RE2 kOfBackend(R"(Dist\w+Error|NCCL (?:error|Error)|CCL_ERROR|oneCCL|ccl::|gloo/transport|\bsocket\b)");
  const auto is_doubtful = [](const RankStatus& story) {
    return story.error && story.error->kind == Kind::kOwn && RE2::PartialMatch(story.error->text, kOfBackend);
  };
  const auto is_sure = [&](const RankStatus& story) {
    return !story.killed_for_memory.empty() || (has_own_complaint(story) && !is_doubtful(story)) ||
           (!story.error && story.end == End::kSignalled && story.status != SIGABRT);
  };
  const bool has_sure = !draft.those(is_sure).empty();
  const auto doubtful = draft.those(is_doubtful);
  const auto is_fatal = [&](const RankStatus* story) {
    return draft.origins.at(story->rank)->weight > Weight::kLogged;
  };
  const bool has_fatal = std::ranges::any_of(doubtful, is_fatal);
  for (RankStatus* story : doubtful) {
    if (has_sure || (has_fatal && !is_fatal(story))) {
      story->error->kind = Kind::kLostPeer;
    }
  }
}

void read_waits(const Facts& facts, const Roster& roster, StoryDraft& draft) {
  for (auto& [rank, wait] : find_logged_waits(facts, roster)) {
    draft.status_of_exit(rank).wait = std::move(wait);
  }
  for (const Fact& fact : facts) {
    const int rank = fact.meaning == Meaning::kWaitedIn ? roster.rank_of(fact.who) : -1;
    if (rank >= 0 && !draft.status_of_exit(rank).error) {
      draft.set_complaint(draft.status_of_exit(rank), fact);
      draft.status_of_exit(rank).error->kind = Kind::kTimeout;
      draft.status_of_exit(rank).error->text = "the watchdog saw a collective time out: " + fact.text;
    }
  }
  // A dump of Python's stacks cannot show the wait for DDP's gradients, which is in C++.
  for (RankStatus* story : draft.those([](const RankStatus& s) { return !s.wait && s.end == End::kAlive; })) {
    if (!story->python_stack.empty() && story->python_stack[0].find("torch/autograd/") != std::string::npos) {
      story->wait = Wait{.call = "a backward pass", .site = place_of(*story)};
    }
  }
}

}  // namespace

void mark_bystanders(const Facts& facts, const Roster& roster, StoryDraft& draft) {
  excuse_backend_errors(draft);
  read_waits(facts, roster, draft);
}

}  // namespace rankwise::failure
