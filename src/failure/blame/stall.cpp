#include "failure/blame/stall.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "failure/blame/account.hpp"
#include "failure/blame/stack_dump.hpp"

namespace rankwise::failure {
namespace {

using Stories = std::vector<const RankStatus*>;

constexpr size_t kMostWaitLines = 4;

bool frame_mentions(const std::string& frame, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return frame.find(word) != std::string::npos; });
}

// For calls that no hook sees: the rendezvous, RPC, and everything in a native program.
bool stack_shows_waiting(const RankStatus& story) {
  const auto& python = story.python_stack;
  if (waits_for_peers(python)) {
    return true;
  }
  const bool serves_a_call =
      std::ranges::any_of(python, [](const std::string& frame) { return frame_mentions(frame, {"in _run_function"}); });
  return !serves_a_call && is_communicating(story.native_stack);
}

bool is_waiting(const RankStatus& story) {
  return !story.frozen && (is_victim(story) || (story.wait && story.wait->certain) || stack_shows_waiting(story));
}

bool timed_out(const RankStatus& story) { return story.error && story.error->kind == RankError::Kind::kTimeout; }

bool awaits_someone(const RankStatus& story) {
  return story.wait && !story.wait->awaited.empty() && !has_finished(story) && !story.frozen;
}

template <typename Test>
Stories those(const Stories& stories, const Test& test) {
  Stories chosen;
  std::ranges::copy_if(stories, std::back_inserter(chosen), [&](const RankStatus* story) { return test(*story); });
  return chosen;
}

/// Lines of equal text are folded, and labelled with their ranks.
template <typename Line>
std::vector<std::pair<std::vector<int>, std::string>> folded(const Stories& stories, const Line& line_of) {
  std::map<std::string, Stories> by_line;
  for (const RankStatus* story : stories) {
    by_line[line_of(*story)].push_back(story);
  }
  by_line.erase("");
  std::vector<std::pair<std::vector<int>, std::string>> lines;
  lines.reserve(by_line.size());
  for (const auto& [line, alike] : by_line) {
    lines.emplace_back(ranks_in(alike), line);
  }
  std::ranges::sort(lines);
  lines.resize(std::min(lines.size(), kMostWaitLines));
  return lines;
}

class Stall {
 public:
  explicit Stall(const JobStatus& job) : job_(job), stories_(job.ranks) {
    std::set<int> ranks;
    for (int rank = 0; rank < job.world; ++rank) {
      ranks.insert(rank);
    }
    for (const RankStatus& story : job.ranks) {
      for (const int rank : awaits_someone(story) ? story.wait->awaited : std::vector<int>{}) {
        times_awaited_[rank] += 1;
        ranks.insert(rank);
      }
    }
    std::ranges::for_each(job.ranks, [&](const RankStatus& story) { ranks.erase(story.rank); });
    std::ranges::for_each(ranks, [&](int rank) { stories_.push_back({.rank = rank}); });
    std::ranges::sort(stories_, {}, &RankStatus::rank);
    std::ranges::for_each(stories_, [&](const RankStatus& story) { all_.push_back(&story); });
    ran_out_of_time_ = job.hung || std::ranges::any_of(stories_, timed_out);
  }

  [[nodiscard]] report::Finding explain() const {
    const Stories frozen = those(all_, [](const RankStatus& story) { return story.frozen; });
    if (!frozen.empty() && ran_out_of_time_) {
      return accuse(report::Cause::kHang, frozen, "is stopped by a signal or a debugger");
    }
    const Stories awaited = those(all_, [&](const RankStatus& story) { return times_awaited_.contains(story.rank); });
    if (const auto finding = awaited.empty() ? std::nullopt : follow_waits(awaited)) {
      return *finding;
    }
    return read_silence();
  }

 private:
  [[nodiscard]] report::Finding accuse(report::Cause cause, const Stories& culprits, const std::string& summary) const {
    report::Finding finding{.cause = cause, .ranks = ranks_in(culprits), .summary = summary};
    const auto waits = folded(all_, [&](const RankStatus& story) -> std::string {
      if (!story.wait || has_finished(story) || (!story.wait->certain && story.wait->awaited.empty())) {
        return (is_waiting(story) || (story.polls && !culprits.empty() && std::ranges::count(culprits, &story) == 0)) &&
                       !is_victim(story)
                   ? "at " + place_of(story)
                   : "";
      }
      const Wait& wait = *story.wait;
      return fmt::format("in {}{}{}", wait.call,
                         wait.awaited.empty() ? "" : " for " + report::describe_ranks(wait.awaited),
                         wait.site.empty() ? "" : ", at " + wait.site);
    });
    for (const auto& [ranks, line] : waits) {
      finding.details.push_back({"waiting", report::describe_ranks(ranks) + " " + line});
    }
    const Stories stuck = those(culprits.empty() ? all_ : culprits, [](const RankStatus& s) { return !is_waiting(s); });
    if (const auto places = folded(stuck, place_of); places.size() > 1 || culprits.empty()) {
      for (const auto& [ranks, place] : places) {
        finding.details.push_back({report::describe_ranks(ranks), place});
      }
    }
    if (!culprits.empty() && finding.cause != report::Cause::kCollective) {
      add_whereabouts(*culprits.front(), finding);
    }
    return finding;
  }

  [[nodiscard]] report::Finding accuse_leavers(const Stories& leavers) const {
    report::Finding finding =
        accuse(report::Cause::kExit, leavers, "exited with status 0 while other ranks still needed it");
    add_victims(job_, {}, finding);
    return finding;
  }

  [[nodiscard]] report::Finding accuse_hung(const Stories& culprits, const char* otherwise) const {
    const std::string place = folded(culprits, place_of).size() == 1 ? place_of(*culprits.front()) : "";
    report::Finding finding =
        accuse(report::Cause::kHang, culprits, place.empty() ? otherwise : "is stuck at " + place);
    if (const Stories maimed = those(culprits, [](const RankStatus& story) { return story.thread_error.has_value(); });
        !maimed.empty()) {
      const std::string then = fmt::format("the thread ended, and the rank {}", finding.summary);
      finding = {
          .cause = report::Cause::kException, .ranks = ranks_in(maimed), .summary = maimed[0]->thread_error->text};
      add_whereabouts({.error = maimed[0]->thread_error}, finding);
      finding.details.push_back({"then", then});
    }
    if (std::ranges::count(finding.details, "waiting", &report::Detail::label) == 0) {
      add_victims(job_, {}, finding);
    }
    return finding;
  }

  // The end of every chain of waits is a rank that waits for nobody.
  [[nodiscard]] std::optional<report::Finding> follow_waits(const Stories& awaited) const {
    if (const Stories leavers = those(awaited, has_finished); !leavers.empty()) {
      return accuse_leavers(leavers);
    }
    const Stories ends = those(awaited, [](const RankStatus& story) { return !awaits_someone(story); });
    const Stories idle = those(ends, [](const RankStatus& story) { return !is_waiting(story); });
    if (!ran_out_of_time_) {
      return idle.size() == 1 && idle[0]->end == RankStatus::End::kAlive
                 ? std::optional(
                       accuse(report::Cause::kExit, idle, "closed its connections while other ranks still needed it"))
                 : std::nullopt;
    }
    const Stories maybe_idle = those(awaited, [](const RankStatus& story) { return !is_waiting(story); });
    for (const Stories& culprits : {idle, maybe_idle, ends}) {
      if (!culprits.empty()) {
        return accuse_hung(culprits, "never joined the call that other ranks wait in");
      }
    }
    const int most =
        std::ranges::max_element(times_awaited_, {}, [](const auto& entry) { return entry.second; })->second;
    return accuse(report::Cause::kCollective,
                  those(awaited, [&](const RankStatus& story) { return times_awaited_.at(story.rank) == most; }),
                  "deadlock: the ranks make their calls in different orders, and each waits for another");
  }

  // With no word of who is awaited, the culprit is whoever is not among those that wait.
  [[nodiscard]] report::Finding read_silence() const {
    const Stories finished = those(all_, has_finished);
    const bool is_any_still = std::ranges::any_of(
        stories_, [](const RankStatus& story) { return !has_finished(story) && !is_waiting(story) && !story.polls; });
    const auto waits = [&](const RankStatus& story) { return is_waiting(story) || (story.polls && is_any_still); };
    const Stories waiting = those(all_, [&](const RankStatus& story) { return !has_finished(story) && waits(story); });
    const Stories silent = those(all_, [&](const RankStatus& story) { return !has_finished(story) && !waits(story); });
    const Stories bereft = those(all_, is_victim);
    const bool are_seen =
        std::ranges::all_of(silent, [](const RankStatus* story) { return !place_of(*story).empty(); });
    // Exit times do not tell who left first: a rank closes its connections long before its interpreter has shut down.
    if (!finished.empty() && !waiting.empty() && (silent.empty() || !ran_out_of_time_ || !are_seen)) {
      return accuse_leavers(finished);
    }
    // Of several silent ranks that cannot be seen, any may just have had longer to wait.
    const bool stand_out = silent.size() < all_.size() || all_.size() == 1;
    const bool is_accounted_for = silent.size() == 1 && (silent[0]->end == RankStatus::End::kAlive || job_.world > 0);
    if (ran_out_of_time_ && !silent.empty() && stand_out && (are_seen || is_accounted_for)) {
      return accuse_hung(silent, waiting.empty() ? "made no progress until the hang timeout"
                                                 : "did not answer before the other ranks timed out");
    }
    const auto complains = [](const RankStatus& story) { return story.error.has_value(); };
    Stories witnesses = those(bereft, complains);
    std::ranges::stable_sort(witnesses, {}, [](const RankStatus* story) {
      return std::pair(!timed_out(*story), story->error->time.value_or(story->ended.value_or(0)));
    });
    const char* otherwise = job_.hung ? "no rank made progress until the hang timeout"
                                      : (bereft.empty() ? "the ranks were ended from outside" : "ranks lost a peer");
    report::Finding finding = accuse(ran_out_of_time_ ? report::Cause::kHang : report::Cause::kUnknown, {},
                                     witnesses.empty() ? otherwise : witnesses[0]->error->text);
    if (const Stories& shown = witnesses.empty() ? silent : witnesses; !shown.empty()) {
      add_whereabouts(*shown.front(), finding);
    }
    if (!bereft.empty()) {
      finding.details.push_back({"victims", report::describe_ranks(ranks_in(bereft))});
    }
    return finding;
  }

  const JobStatus& job_;
  std::vector<RankStatus> stories_;  // The job's, and an empty one for each other rank that is known to exist.
  Stories all_;
  std::map<int, int> times_awaited_;
  bool ran_out_of_time_ = false;
};

}  // namespace

bool is_communicating(const std::vector<std::string>& native_stack) {
  return std::ranges::any_of(native_stack, [](const std::string& frame) {
    return frame_mentions(frame, {"c10d::", "gloo::", "nccl", "libccl", "MPI_", "libmpi",
                                  "rankwise::shm::", "rankwise::comm::", "(_comm.",
                                  "distributed::rpc::", "Future::wait", "FutureWrapper::wait", "cudaStreamSynchronize",
                                  "cudaDeviceSynchronize", "cudaEventSynchronize", "cudaMemcpy", "HostSynchronize"});
  });
}

std::optional<report::Finding> explain_stall(const JobStatus& job) {
  const bool in_trouble = job.hung || std::ranges::any_of(job.ranks, [](const RankStatus& story) {
                            return is_victim(story) || story.end == RankStatus::End::kAlive;
                          });
  return in_trouble ? std::optional(Stall(job).explain()) : std::nullopt;
}

}  // namespace rankwise::failure
