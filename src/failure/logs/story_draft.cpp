#include "triage/story_draft.hpp"

#include <re2/re2.h>

#include <csignal>

#include "blame/account.hpp"
#include "triage/logged_calls.hpp"

namespace rankwise {
namespace {

using End = RankStory::End;
using Kind = Complaint::Kind;
using Weight = Fact::Weight;

// A backend has many words for a peer that is gone. They are a cause only where nothing else is.
void excuse_backend_errors(StoryDraft& draft) {
  static const RE2 kOfBackend(R"(Dist\w+Error|NCCL (?:error|Error)|CCL_ERROR|oneCCL|ccl::|gloo/transport|\bsocket\b)");
  const auto is_doubtful = [](const RankStory& story) {
    return story.complaint && story.complaint->kind == Kind::kOwn &&
           RE2::PartialMatch(story.complaint->text, kOfBackend);
  };
  const auto is_sure = [&](const RankStory& story) {
    return !story.killed_for_memory.empty() || (has_own_complaint(story) && !is_doubtful(story)) ||
           (!story.complaint && story.end == End::kSignalled && story.status != SIGABRT);
  };
  const bool has_sure = !draft.those(is_sure).empty();
  const auto doubtful = draft.those(is_doubtful);
  const auto is_fatal = [&](const RankStory* story) { return draft.origins.at(story->rank)->weight > Weight::kLogged; };
  const bool has_fatal = std::ranges::any_of(doubtful, is_fatal);
  for (RankStory* story : doubtful) {
    if (has_sure || (has_fatal && !is_fatal(story))) {
      story->complaint->kind = Kind::kLostPeer;
    }
  }
}

void read_waits(const Facts& facts, const Roster& roster, StoryDraft& draft) {
  for (auto& [rank, wait] : find_logged_waits(facts, roster)) {
    draft.story_of(rank).wait = std::move(wait);
  }
  for (const Fact& fact : facts) {
    const int rank = fact.meaning == Meaning::kWaitedIn ? roster.rank_of(fact.who) : -1;
    if (rank >= 0 && !draft.story_of(rank).complaint) {
      draft.set_complaint(draft.story_of(rank), fact);
      draft.story_of(rank).complaint->kind = Kind::kTimeout;
      draft.story_of(rank).complaint->text = "the watchdog saw a collective time out: " + fact.text;
    }
  }
  // A dump of Python's stacks cannot show the wait for DDP's gradients, which is in C++.
  for (RankStory* story : draft.those([](const RankStory& s) { return !s.wait && s.end == End::kAlive; })) {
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

}  // namespace rankwise
