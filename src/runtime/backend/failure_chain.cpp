#include "runtime/backend/excuses.hpp"

#include <fmt/format.h>

#include <future>
#include <set>
#include <thread>

namespace rankwise::comm {
namespace {

/// A rank that times out on Gloo closes all its connections. It gets this long to say why before it is blamed.
constexpr std::chrono::milliseconds kTimeToExplain{150};

/// The store's own host may be the rank that is frozen.
constexpr std::chrono::milliseconds kStorePatience{300};

std::string key_of(int rank) { return fmt::format("rankwise/excuse/{}", rank); }

Excuse follow(c10d::Store& store, Excuse own) {
  // A timeout on one thread looks like a lost connection to the rank's other threads, so it outranks that.
  if (const std::string text = fmt::format("{} {}", own.peer, own.late ? "late" : "gone"); own.late) {
    store.set(key_of(own.rank), text);
  } else {
    store.compareSet(key_of(own.rank), "", text);
  }
  std::this_thread::sleep_for(kTimeToExplain);
  Excuse last = own;
  std::set<int> seen;
  for (int rank = own.rank; seen.insert(rank).second && store.check({key_of(rank)}); rank = last.peer) {
    const std::string text = store.get_to_str(key_of(rank));
    const Excuse next{rank, std::stoi(text), text.ends_with("late")};
    // A rank that comes too late finds those gone who gave up on it.
    if (last.late && !next.late && seen.contains(next.peer)) {
      break;
    }
    last = next;
  }
  return last;
}

}  // namespace

Excuse last_excuse(const c10::intrusive_ptr<c10d::Store>& store, Excuse own) {
  if (!store) {
    return own;
  }
  std::packaged_task ask([store, own] { return follow(*store, own); });
  std::future<Excuse> answer = ask.get_future();
  std::thread(std::move(ask)).detach();
  try {
    return answer.wait_for(kTimeToExplain + kStorePatience) == std::future_status::ready ? answer.get() : own;
  } catch (const std::exception&) {
    return own;
  }
}

}  // namespace rankwise::comm
