#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/backend/shm/doorbell.hpp"
#include "runtime/rpc/agent.hpp"

namespace rankwise::rpc {

void Agent::shutdown(Patience timeout) {
  const std::string where = fmt::format(R"({} (worker "{}"))", roster_.members().where("shutdown"), roster_.name());
  TORCH_CHECK(!executor_->runs_this_thread(), where, ": a function or callback would wait for itself");
  TORCH_CHECK_VALUE(!timeout || timeout->count() > 0, where, ": the timeout must be positive, got ", timeout->count(),
                    " ms");
  const std::scoped_lock lock(closing_);
  if (closed_.load()) {
    return;
  }
  const Clock::time_point deadline = shm::deadline_after(timeout.value_or(std::chrono::milliseconds::max()));
  if (const std::vector<int> late = drain(deadline); !late.empty()) {
    std::vector<std::string> names;
    std::ranges::transform(late, std::back_inserter(names), [&](int rank) { return roster_.names()[rank]; });
    const std::string text = fmt::format(R"({}: timed out after {:g} s waiting for {} ("{}"))", where,
                                         std::chrono::duration<double>(*timeout).count(), roster_.members().name(late),
                                         fmt::join(names, "\", \""));
    close(text, Clock::now() + kLeavingGrace);
    throw RemoteError(RemoteError::Cause::kTimeout, names.front(), text);
  }
  // Closing the group ends the listeners with errors, which are no losses.
  const auto loss = parting_.first_loss();
  close("", deadline);
  if (loss) {
    const std::string& name = roster_.names()[loss->first];
    throw RemoteError(RemoteError::Cause::kLost, name, fmt::format(R"({}: {} ("{}"))", where, loss->second, name));
  }
}

/// The rounds that Parting describes. Returns the workers that were still awaited at the deadline.
std::vector<int> Agent::drain(Clock::time_point deadline) {
  std::optional<std::uint64_t> before;
  for (bool busy = true; busy;) {
    const std::optional<std::uint64_t> now = executor_->await_idle(deadline);
    if (!now) {
      return {calls_.awaited().value_or(roster_.rank())};
    }
    busy = std::exchange(before, now) != now;
    for (auto& [peer, channel] : channels_) {
      channel.send({.kind = Kind::kVote, .subject = busy ? 1U : 0U});
    }
    Parting::Round round = parting_.await_votes(deadline);
    if (!round.missing.empty()) {
      return std::move(round.missing);
    }
    busy = busy || round.busy;
  }
  return {};
}

void Agent::leave(const std::string& why) {
  const std::scoped_lock lock(closing_);
  if (!closed_.load()) {
    close(why, Clock::now() + kLeavingGrace);
  }
}

void Agent::close(const std::string& why, Clock::time_point deadline) {
  closed_.store(true);
  for (int peer = 0; peer < roster_.size(); ++peer) {
    calls_.lose(peer, "the caller has shut down");
  }
  for (auto& [peer, channel] : channels_) {
    channel.send({.kind = Kind::kLast, .parcel = {why}});
  }
  for (auto& [peer, channel] : channels_) {
    channel.flush(deadline);
  }
  // With every last message heard, nothing is under way when the group closes, and no peer sees an error.
  parting_.await_silence(deadline);
  roster_.group()->abort();
  std::ranges::for_each(listeners_, &std::thread::join);
  executor_->stop();
  for (int peer = 0; peer < roster_.size(); ++peer) {
    references_->write_off(peer);
  }
}

}  // namespace rankwise::rpc
