#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/rpc/agent.hpp"

namespace rankwise::runtime {

void Agent::shutdown(OptionalTimeout timeout) {
  const std::string where =
      fmt::format(R"({} (worker "{}"))", directory_.members().where("shutdown"), directory_.name());
  TORCH_CHECK(!pool_->owns_current_thread(), where, ": a function or callback would wait for itself");
  TORCH_CHECK_VALUE(!timeout || timeout->count() > 0, where, ": the timeout must be positive, got ", timeout->count(),
                    " ms");
  const std::scoped_lock lock(closing_);
  if (closed_.load()) {
    return;
  }
  const Clock::time_point deadline = deadline_after(timeout.value_or(std::chrono::milliseconds::max()));
  if (const std::vector<int> late = drain(deadline); !late.empty()) {
    const std::vector<std::string> names = c10::fmap(late, [&](int rank) { return directory_.names()[rank]; });
    const failure::PeerTimeout clause{
        *timeout, directory_.members().job_ranks(late), {}, fmt::format(R"( ("{}"))", fmt::join(names, "\", \""))};
    const std::string text = where + ": " + failure::describe(clause);
    close(text, Clock::now() + kLastMessageGrace);
    throw RemoteError(RemoteError::Cause::kTimeout, names.front(), text);
  }
  // Read before closing, since closing the group ends the listeners with errors that are not losses.
  const auto loss = votes_.first_loss();
  close("", deadline);
  if (loss) {
    const std::string& name = directory_.names()[loss->first];
    throw RemoteError(RemoteError::Cause::kLost, name, fmt::format(R"({}: {} ("{}"))", where, loss->second, name));
  }
}

/// The rounds that ShutdownVotes describes. Returns the workers that were still awaited at the deadline.
std::vector<int> Agent::drain(Clock::time_point deadline) {
  std::optional<std::uint64_t> before;
  for (bool busy = true; busy;) {
    const std::optional<std::uint64_t> now = pool_->await_idle(deadline);
    if (!now) {
      return {calls_.awaited().value_or(directory_.rank())};
    }
    busy = std::exchange(before, now) != now;
    for (auto& [peer, channel] : channels_) {
      channel.send({.kind = MessageKind::kVote, .subject = busy ? 1U : 0U});
    }
    ShutdownVotes::Round round = votes_.await_votes(deadline);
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
    close(why, Clock::now() + kLastMessageGrace);
  }
}

void Agent::close(const std::string& why, Clock::time_point deadline) {
  closed_.store(true);
  for (int peer = 0; peer < directory_.size(); ++peer) {
    calls_.lose(peer, "the caller has shut down");
  }
  for (auto& [peer, channel] : channels_) {
    channel.send({.kind = MessageKind::kLast, .payload = {why}});
  }
  for (auto& [peer, channel] : channels_) {
    channel.flush(deadline);
  }
  // Once every peer's last message has arrived, nothing is in flight when the group closes, so no peer sees an error.
  votes_.await_all_closed(deadline);
  directory_.group()->abort();
  std::ranges::for_each(listeners_, &std::thread::join);
  pool_->stop();
  for (int peer = 0; peer < directory_.size(); ++peer) {
    references_->end_all_leases(peer);
  }
}

}  // namespace rankwise::runtime
