#include "failure/logs/log_story.hpp"

#include <re2/re2.h>

#include <algorithm>
#include <csignal>
#include <limits>
#include <set>

#include "failure/blame/account.hpp"
#include "failure/logs/logged_calls.hpp"
#include "failure/logs/story_draft.hpp"

namespace rankwise::failure {
namespace {

using End = RankStatus::End;
using Kind = RankError::Kind;
using Weight = Fact::Weight;
using enum Meaning;

constexpr size_t kMostUnnamed = 256;
constexpr int kTestErrorStatus = 10;

bool is_end(Meaning meaning) {
  constexpr std::array kEnds{kEnded, kFirstEnded, kTaskEnded, kListed, kSubjectEnded, kSwept, kCrashed};
  return std::ranges::count(kEnds, meaning) > 0;
}

// A shell between the launcher and the program turns a signal into a status.
int status_of(const Fact& fact) {
  constexpr std::array kSignals{SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV, SIGTERM};
  return std::ranges::count(kSignals, fact.status - 128) > 0 ? 128 - fact.status : fact.status;
}

// How Python and PyTorch's test harness end after an exception.
bool ends_as_if_raised(const RankStatus& story) {
  return story.end == End::kExited && (story.status == 1 || story.status == kTestErrorStatus);
}

class Teller : StoryDraft {
 public:
  Teller(const Facts& facts, bool is_excerpt) : facts_(facts), roster_(facts), is_excerpt_(is_excerpt) {}

  LogStory tell() {
    read_stops();
    read_ends();
    read_complaints();
    place_unnamed_complaints();
    place_unnamed_ends();
    read_memory_kills();
    mark_bystanders(facts_, roster_, *this);
    return gather();
  }

 private:
  void read_stops() {
    for (const Fact& fact : facts_) {
      const int rank = roster_.rank_of(fact.who);
      if ((fact.meaning == kStopped || fact.meaning == kStackOf) && rank >= 0) {
        stopped_at_.emplace(rank, fact.place.order);
        status_of_exit(rank).end = End::kAlive;
        status_of_exit(rank).python_stack = fact.stack.empty() ? status_of_exit(rank).python_stack : fact.stack;
      } else if (fact.meaning == kCancelled || fact.meaning == kTimedOut) {
        cancelled_at_ = std::min(cancelled_at_, fact.place.order);
        hung_ |= fact.meaning == kTimedOut;
      }
    }
  }

  [[nodiscard]] bool is_launchers_doing(const Fact& fact, int rank, size_t swept) const {
    const int status = status_of(fact);
    const bool was_stopped = stopped_at_.contains(rank) || fact.place.order > cancelled_at_;
    if (fact.meaning == kSwept && status == -SIGKILL) {
      return swept > 1;
    }
    if (status == -SIGTERM || status == -SIGHUP || status == -SIGINT) {
      const bool is_first = fact.meaning == kFirstEnded || (fact.meaning != kListed && !has_other_end(fact));
      return was_stopped || !is_first;
    }
    return was_stopped && (status == -SIGKILL || (status == 1 && fact.meaning == kListed));
  }

  [[nodiscard]] bool has_other_end(const Fact& fact) const {
    return std::ranges::any_of(facts_, [&](const Fact& other) {
      return other.meaning == kTaskOutOfMemory ||
             (is_end(other.meaning) && other.status != 0 && other.place.order != fact.place.order);
    });
  }

  void set_end(RankStatus& story, const Fact& fact) {
    const int status = status_of(fact);
    story.end = status < 0 ? End::kSignalled : End::kExited;
    story.status = std::abs(status);
    story.python_stack = fact.stack.empty() ? story.python_stack : fact.stack;
    origins.emplace(story.rank, &fact);
  }

  void read_ends() {
    const auto swept = static_cast<size_t>(std::ranges::count(facts_, kSwept, &Fact::meaning));
    for (const Fact& fact : facts_) {
      const bool is_of_task = fact.meaning == kTaskEnded || fact.meaning == kSubjectEnded || fact.meaning == kSwept;
      if (!is_end(fact.meaning) || (is_of_task && roster_.tasks_are_launchers())) {
        continue;
      }
      const int rank = roster_.rank_of(fact.who);
      if (is_launchers_doing(fact, rank, swept)) {
        if (rank >= 0 && status_of_exit(rank).end == End::kUnknown) {
          status_of_exit(rank).end = End::kAlive;
        }
      } else if (rank < 0) {
        unnamed_ends_.push_back(&fact);
      } else if (RankStatus& story = status_of_exit(rank); story.end != End::kSignalled || !fact.stack.empty()) {
        set_end(story, fact);
      }
    }
    for (const int rank : roster_.departed()) {
      status_of_exit(rank).end = status_of_exit(rank).end == End::kUnknown ? End::kExited : status_of_exit(rank).end;
    }
  }

  void read_complaints() {
    static const RE2 kAnswersSignal("KeyboardInterrupt|killed by signal: Terminated|SIGTERMException");
    for (const Fact& fact : facts_) {
      if (fact.meaning != kComplaint || fact.weight == Weight::kLauncher) {
        continue;
      }
      const int rank = roster_.rank_of(fact.who);
      const auto stop = stopped_at_.find(rank);
      const bool is_late =
          fact.place.order > cancelled_at_ || (stop != stopped_at_.end() && fact.place.order > stop->second);
      if (is_late && RE2::PartialMatch(fact.text, kAnswersSignal)) {
        continue;
      }
      if (rank < 0) {
        unnamed_complaints_.push_back(&fact);
        continue;
      }
      RankStatus& story = status_of_exit(rank);
      const bool was_caught = fact.weight == Weight::kLogged && fact.kind < Kind::kLostPeer;
      if (was_caught && (story.end == End::kSignalled || has_finished(story)) && story.status != SIGABRT) {
        continue;
      }
      const Fact* earlier = story.error ? origins.at(rank) : nullptr;
      if (earlier == nullptr || (earlier->weight == Weight::kLogged && fact.weight > Weight::kLogged)) {
        set_complaint(story, fact);
        story.end = roster_.departed().contains(rank) ? End::kUnknown : story.end;
      }
    }
  }

  // One process often prints its exception twice, with its rank and without.
  [[nodiscard]] bool is_echo(const Fact& fact) const {
    return std::ranges::any_of(stories, [&](const auto& entry) {
      if (entry.first < 0 || !entry.second.error) {
        return false;
      }
      const Fact& named = *origins.at(entry.first);
      const auto words = [](const Fact& f) {
        return f.text.substr(f.text.size() - std::min<size_t>(f.text.size(), 60));
      };
      const bool is_another = fact.who.pid >= 0 && named.who.pid >= 0 && fact.who.pid != named.who.pid;
      return !is_another && (words(named) == words(fact) || (fact.stack.empty() && fact.kind == named.kind));
    });
  }

  // Before PyTorch 2.3 tracebacks name no rank. They can be matched to the ranks that ended only if all are alike.
  void place_unnamed_complaints() {
    std::vector<const Fact*>& loose = unnamed_complaints_;
    loose.resize(std::min(loose.size(), kMostUnnamed));
    std::erase_if(loose, [&](const Fact* fact) { return is_echo(*fact); });
    const bool has_better = !those(has_own_complaint).empty() ||
                            !those([](const RankStatus& s) { return s.end == End::kSignalled && !s.error; }).empty() ||
                            std::ranges::any_of(loose, [](const Fact* fact) {
                              return fact->weight > Weight::kLogged && fact->kind < Kind::kLostPeer;
                            });
    std::erase_if(loose, [&](const Fact* fact) {
      return has_better && fact->weight == Weight::kLogged && fact->kind < Kind::kLostPeer && fact->who.pid < 0;
    });
    if (loose.empty()) {
      return;
    }
    const bool are_alike = std::ranges::all_of(loose, [&](const Fact* fact) {
      const auto type = [](const Fact* f) { return f->text.substr(0, f->text.find(':')); };
      return fact->kind == loose[0]->kind && (fact->kind >= Kind::kLostPeer || type(fact) == type(loose[0]));
    });
    const auto mute = those([&](const RankStatus& story) {
      return !story.error && (ends_as_if_raised(story) || (died_of(story, SIGABRT) && loose[0]->stack.empty()));
    });
    const auto accounted = are_alike && mute.size() <= loose.size() ? mute.size() : 0;
    for (size_t i = 0; i < loose.size(); ++i) {
      if (i < accounted || accounted == 0) {
        set_complaint(i < accounted ? *mute[i] : owner_by_device(*loose[i]), *loose[i]);
      } else if (loose[i]->kind >= Kind::kLostPeer) {
        set_complaint(unnamed(), *loose[i]);
      }
    }
    for (RankStatus* story : mute) {
      story->end = story->error ? story->end : End::kUnknown;
    }
  }

  // Device 0 says nothing, because each rank may see only its own device.
  RankStatus& owner_by_device(const Fact& fact) {
    static const RE2 kDevice(R"(out of memory\..*\bGPU ([1-9]\d?)(?:;| has))");
    int device = 0;
    const int rank =
        RE2::PartialMatch(fact.text, kDevice, &device) ? roster_.rank_of({.local = device, .host = fact.who.host}) : -1;
    return rank >= 0 && stories.contains(rank) && !stories[rank].error ? stories[rank] : unnamed();
  }

  void place_unnamed_ends() {
    std::set<int> statuses;
    for (const Fact* fact : unnamed_ends_) {
      const int status = status_of(*fact);
      if (status == 0 || !statuses.insert(status).second) {
        continue;
      }
      const auto alike = those([&](const RankStatus& story) { return died_of(story, -status); });
      if (alike.size() == 1 && alike[0]->python_stack.empty()) {
        alike[0]->python_stack = fact->stack;
      }
      const bool follows_complaint = status == 1 || status == -SIGABRT || status == kTestErrorStatus;
      const auto has_failed = [](const RankStatus& story) {
        return has_own_complaint(story) || (!story.error && story.status != 0 && !ends_as_if_raised(story));
      };
      if (!alike.empty() || !those(has_failed).empty() ||
          (follows_complaint && !those([](const RankStatus& story) { return story.error.has_value(); }).empty())) {
        continue;
      }
      // Whoever did not see a peer die is the one that did.
      std::vector<int> unheard;
      for (int rank = 0; rank < roster_.world(); ++rank) {
        if (!stories.contains(rank) || !stories[rank].error) {
          unheard.push_back(rank);
        }
      }
      set_end(unheard.size() == 1 && roster_.world() > 1 ? status_of_exit(unheard[0]) : unnamed(), *fact);
    }
  }

  void read_memory_kills() {
    const Fact* unplaced = nullptr;
    bool is_placed = false;
    const auto mark = [&](RankStatus& story, const Fact& fact) {
      story.killed_for_memory = fact.text;
      story.ended = 0;
      origins[story.rank] = &fact;
      is_placed = true;
    };
    for (const Fact& fact : facts_) {
      if (fact.meaning == kOutOfMemory || fact.meaning == kTaskOutOfMemory) {
        const int rank = roster_.rank_of(fact.who);
        // Slurm marks whichever task ends after the kill, which may be a bystander.
        if (rank >= 0 && !is_victim(status_of_exit(rank))) {
          mark(status_of_exit(rank), fact);
        } else if (unplaced == nullptr) {
          unplaced = &fact;
        }
      }
    }
    if (unplaced == nullptr || is_placed) {
      return;
    }
    for (RankStatus* story : those([](const RankStatus& s) {
           return s.error ? s.error->text.find("DataLoader worker (pid") != std::string::npos : died_of(s, SIGKILL);
         })) {
      mark(*story, *unplaced);
    }
    const auto has_crashed = [](const RankStatus& story) { return story.end == End::kSignalled && !story.error; };
    if (!is_placed && those(has_own_complaint).empty() && those(has_crashed).empty()) {
      mark(unnamed(), *unplaced);
    }
  }

  LogStory gather() {
    LogStory told{.job = {.world = roster_.world(), .hung = hung_, .fault = find_logged_disagreement(facts_, roster_)}};
    const bool has_unnamed_victims = !those([](const RankStatus& s) { return s.rank < 0 && is_victim(s); }).empty();
    const auto witnesses = those([](const RankStatus& story) { return story.rank >= 0 && is_victim(story); });
    constexpr size_t kEnoughWitnesses = 3;
    if (told.job.world == 0 && witnesses.size() >= kEnoughWitnesses) {
      told.job.world = stories.rbegin()->first + 1;
    }
    const bool silence_tells = !is_excerpt_ && !has_unnamed_victims;
    told.job.world = silence_tells ? told.job.world : 0;
    const bool has_timeouts =
        !those([](const RankStatus& s) { return s.error && s.error->kind == Kind::kTimeout; }).empty();
    // Of several ranks that raised out of the log's sight, any may have been the first.
    const auto unheard = those([](const RankStatus& story) { return !story.error && ends_as_if_raised(story); });
    const bool words_are_elsewhere = is_excerpt_ || (unheard.size() > 1 && unheard.size() < stories.size());
    for (auto& [rank, story] : stories) {
      const bool is_mute = !story.error && !story.wait && story.python_stack.empty() && story.killed_for_memory.empty();
      // Status 10 always follows a traceback, and an abort among timeouts is the watchdog's.
      const bool lost_its_words =
          (ends_as_if_raised(story) && (words_are_elsewhere || story.status == kTestErrorStatus)) ||
          (died_of(story, SIGABRT) && has_timeouts);
      if (is_mute && lost_its_words && has_timeouts) {
        story.wait = Wait{.call = "a call that the log does not name", .failed = true};
      } else if (is_mute && (lost_its_words || (!silence_tells && !origins.contains(rank)))) {
        continue;
      }
      told.job.ranks.push_back(story);
    }
    set_times(told.job);
    told.origins = std::move(origins);
    return told;
  }

  // The order of lines stands in for time, unless every error has a time of its own.
  void set_times(JobStatus& job) const {
    std::map<int, double> clocks;
    for (const Fact& fact : facts_) {
      if (fact.meaning == kComplaint && fact.clock) {
        clocks.emplace(roster_.rank_of(fact.who), *fact.clock);
      }
    }
    const bool has_clocks = !job.fault && std::ranges::all_of(job.ranks, [&](const RankStatus& story) {
      return !has_own_complaint(story) || (story.rank >= 0 && clocks.contains(story.rank));
    });
    for (RankStatus& story : job.ranks) {
      if (has_clocks && has_own_complaint(story)) {
        story.error->time = clocks.at(story.rank);
      }
      static const RE2 kDisagrees("mismatch between collectives|DDP expects same model|op.preamble.length");
      if (job.fault && story.error && RE2::PartialMatch(story.error->text, kDisagrees)) {
        story.error->kind = Kind::kLostPeer;
      }
    }
  }

  const Facts& facts_;
  Roster roster_;
  bool is_excerpt_;
  bool hung_ = false;
  std::map<int, std::int64_t> stopped_at_;
  std::int64_t cancelled_at_ = std::numeric_limits<std::int64_t>::max();
  std::vector<const Fact*> unnamed_ends_;
  std::vector<const Fact*> unnamed_complaints_;
};

}  // namespace

LogStory tell_story(const Facts& facts, bool is_excerpt) { return Teller(facts, is_excerpt).tell(); }

}  // namespace rankwise::failure
