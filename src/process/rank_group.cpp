#include "process/rank_group.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <cstring>

#include "base/clock.hpp"
#include "base/wait_status.hpp"
#include "process/process_tree.hpp"
#include "process/supervisor.hpp"

namespace rankwise::process {

RankGroup::RankGroup(const Job& job, const Start& start) : ranks_(job.processes()) {
  allow_descriptors_for(job);
  std::vector<base::Descriptor> descriptors;
  const auto split = [&](base::Channel channel) {
    descriptors.push_back(std::move(channel.child));
    fcntl(channel.parent.get(), F_SETFL, O_NONBLOCK);
    return std::move(channel.parent);
  };
  control_ = split(base::make_socket_pair(SOCK_SEQPACKET));
  for (RankProcess& rank : ranks_) {
    std::generate_n(std::back_inserter(rank.pipes), job.pipes_per_rank(), [&] { return split(base::make_pipe()); });
  }
  child_ = start(descriptors, *this);
}

RankGroup::RankGroup(const Job& job)
    : RankGroup(job, [&](std::vector<base::Descriptor>& descriptors, RankGroup& group) {
        const pid_t child = group.fork_supervisor();
        return child == 0 ? supervise(job, std::move(descriptors), true) : child;
      }) {
  prctl(PR_GET_CHILD_SUBREAPER, &was_subreaper_.emplace());
  adopt_orphans();
}

RankGroup::~RankGroup() {
  end();
  if (was_subreaper_) {
    prctl(PR_SET_CHILD_SUBREAPER, *was_subreaper_);
  }
}

pid_t RankGroup::fork_supervisor() {
  const pid_t child = base::fork_child();
  if (child == 0) {
    control_.reset();
    ranks_.clear();
  }
  return child;
}

void RankGroup::update() {
  using Kind = SupervisorEvent::Kind;
  pollfd readable{control_.get(), POLLIN, 0};
  while (poll(&readable, 1, 0) > 0) {
    const std::string packet = base::read_some(control_.get());
    SupervisorEvent event;
    if (is_disconnected_ = packet.size() < sizeof event; is_disconnected_) {
      throw base::Error("the process that supervises the ranks was killed, so the job has been ended");
    }
    std::memcpy(&event, packet.data(), sizeof event);
    RankProcess& rank = ranks_.at(event.rank);
    switch (event.kind) {
      case Kind::kReady:
        supervisor_ = event.value;
        break;
      case Kind::kStarted:
        rank.pid = event.value;
        break;
      case Kind::kEnded:
        rank.status = event.value;
        rank.ended = event.time;
        rank.peak_memory = std::max(rank.peak_memory, event.peak_memory);
        break;
      case Kind::kFailed:
        throw base::Error(packet.substr(sizeof event));
      case Kind::kRefused:
        throw JobRefused(packet.substr(sizeof event));
    }
  }
}

bool RankGroup::all_ended() const {
  return std::ranges::all_of(ranks_, [](const RankProcess& rank) { return rank.status.has_value(); });
}

void RankGroup::signal(int number) { send(control_.get(), &number, sizeof number, MSG_NOSIGNAL); }

bool RankGroup::end() noexcept {
  constexpr double kLongestEndSeconds = 10;
  const base::Descriptor control = std::move(control_);
  // Unlike close, shutdown also works while a child of the caller holds a copy of the socket.
  shutdown(control.get(), SHUT_WR);
  if (child_ == 0 && supervisor_ == 0) {
    return true;  // A fork server has not taken the job yet, and may be importing for a long time.
  }
  // The supervisor's end closes when all processes are gone. Events are read and dropped, so that it never blocks.
  pollfd readable{control.get(), POLLIN, 0};
  for (const double deadline = base::unix_seconds() + kLongestEndSeconds; control;) {
    if (poll(&readable, 1, 100) > 0 && base::read_some(control.get()).empty()) {
      break;
    }
    if (base::unix_seconds() > deadline) {
      return false;
    }
  }
  if (control && child_ > 0 && base::wait_for(child_) != 0 && was_subreaper_) {
    end_descendants();
  }
  return true;
}

}  // namespace rankwise::process
