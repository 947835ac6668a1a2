#include "runtime/backend/failure_chain.hpp"

#include <fmt/format.h>

#include <future>
#include <set>
#include <thread>

namespace rankwise::runtime {
namespace {

/// A rank that times out on Gloo closes all its connections. Its peers wait this long for its report.
constexpr std::chrono::milliseconds kReportDelay{150};

/// The store's host may be the rank that is frozen.
constexpr std::chrono::milliseconds kStoreTimeout{300};

std::string key_of(int rank) { return fmt::format("rankwise/excuse/{}", rank); }

FailureLink follow(c10d::Store& store, FailureLink own) {
  // A timeout on one thread looks like a lost connection to the rank's other threads, so only a timeout overwrites.
  if (const std::string text = fmt::format("{} {}", own.peer, own.timed_out ? "late" : "gone"); own.timed_out) {
    store.set(key_of(own.rank), text);
  } else {
    store.compareSet(key_of(own.rank), "", text);
  }
  std::this_thread::sleep_for(kReportDelay);
  FailureLink last = own;
  std::set<int> seen;
  for (int rank = own.rank; seen.insert(rank).second && store.check({key_of(rank)}); rank = last.peer) {
    const std::string text = store.get_to_str(key_of(rank));
    const FailureLink next{rank, std::stoi(text), text.ends_with("late")};
    // A late rank loses its connections to the ranks that timed out on it, which must not shift the blame back.
    if (last.timed_out && !next.timed_out && seen.contains(next.peer)) {
      break;
    }
    last = next;
  }
  return last;
}

}  // namespace

FailureLink follow_failure_chain(const c10::intrusive_ptr<c10d::Store>& store, FailureLink own) {
  if (!store) {
    return own;
  }
  std::packaged_task task([store, own] { return follow(*store, own); });
  std::future<FailureLink> answer = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    return answer.wait_for(kReportDelay + kStoreTimeout) == std::future_status::ready ? answer.get() : own;
  } catch (const std::exception&) {
    return own;
  }
}

}  // namespace rankwise::runtime
