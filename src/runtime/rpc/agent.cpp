#include "runtime/rpc/agent.hpp"

#include <fmt/format.h>

namespace rankwise::rpc {
namespace {

constexpr size_t kLongestError = size_t{64} << 10U;
constexpr std::string_view kLostPeer = "lost a peer: ";

/// Blocks until the message's streams have got there, and moves its tensors to the host.
void bring_to_host(Message& message) {
  message.ready.synchronize();
  for (at::Tensor& tensor : message.parcel.tensors) {
    if (!tensor.is_cpu()) {
      tensor = copy_to(c10::kCPU, tensor);
    }
  }
}

}  // namespace

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& cause) {
    return cause.what_without_backtrace();
  } catch (const std::exception& cause) {
    return cause.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

Agent::Agent(Worker& worker, Roster roster, std::vector<Handler> handlers, std::chrono::milliseconds timeout)
    : worker_(worker),
      roster_(std::move(roster)),
      handlers_(std::move(handlers)),
      timeout_(timeout),
      venue_(std::make_shared<Venue>(Venue{executor_, roster_.devices()})) {
  for (int peer = 0; peer < roster_.size(); ++peer) {
    if (peer != roster_.rank()) {
      channels_.try_emplace(peer, roster_.group(), peer);
    }
  }
}

void Agent::start() {
  const auto release = [weak = weak_from_this()](int lender, std::uint64_t loan) {
    if (const std::shared_ptr<Agent> self = weak.lock()) {
      self->channels_.at(lender).send({.kind = Kind::kRelease, .subject = loan});
    }
  };
  references_ = std::make_shared<References>(weak_from_this(), roster_.rank(), roster_.names(), release);
  for (const auto& entry : channels_) {
    listeners_.emplace_back([this, peer = entry.first] { listen(peer); });
  }
}

std::shared_ptr<Reference> Agent::keep(Value value) {
  Ready ready(roster_.devices(), value);
  return references_->own(std::move(value), std::move(ready));
}

std::shared_ptr<Outcome> Agent::call(int callee, std::string_view function, Message request, Take take,
                                     Patience timeout) {
  const std::function<std::string()> where = [&] { return roster_.where(function, callee); };
  TORCH_CHECK(!closed_.load(), where(), ": the caller has shut down");
  TORCH_CHECK_VALUE(!timeout || timeout->count() > 0, where(), ": the timeout must be positive, got ", timeout->count(),
                    " ms");
  require_sendable(request.parcel, where);
  references_->require_own(request.parcel, where);
  for (const at::Tensor& tensor : request.parcel.tensors) {
    request.devices.push_back(roster_.to_callee(tensor.device(), function, callee));
  }
  // A call to oneself ends before its streams do, so the next must follow the caller's streams on all devices.
  request.ready = Ready(callee == roster_.rank() ? roster_.devices() : Devices(), request.parcel.tensors);

  auto outcome = std::make_shared<Outcome>(venue_);
  const std::optional<std::uint64_t> number =
      calls_.add({callee, std::string(function), timeout.value_or(timeout_), take, outcome, executor_->occupy()});
  if (!number) {
    return outcome;
  }
  request.call = *number;
  if (callee == roster_.rank()) {
    dispatch(callee, std::move(request));
  } else if (request.ready.is_empty()) {
    send_request(callee, std::move(request));
  } else {
    executor_->post(
        [this, callee, request = std::move(request)]() mutable { send_request(callee, std::move(request)); });
  }
  return outcome;
}

void Agent::send_request(int callee, Message request) {
  const std::uint64_t number = request.call;
  try {
    const SideStreams streams(request.ready.is_empty() ? Devices() : roster_.devices());
    transmit(callee, std::move(request));
  } catch (...) {
    if (const std::optional<Call> call = calls_.take(number, callee)) {
      call->outcome->fail(std::current_exception());
    }
  }
}

void Agent::transmit(int peer, Message message) {
  if (peer == roster_.rank()) {
    return dispatch(peer, std::move(message));
  }
  bring_to_host(message);
  for (const std::shared_ptr<Reference>& reference : message.parcel.references) {
    message.loans.push_back(references_->lend(reference, peer));
  }
  channels_.at(peer).send(message);
}

void Agent::listen(int peer) {
  Channel& channel = channels_.at(peer);
  std::string loss;
  try {
    Message message;
    while ((message = channel.receive()).kind != Kind::kLast) {
      for (const Loan& loan : message.loans) {
        message.parcel.references.push_back(references_->borrow(loan, peer));
      }
      dispatch(peer, std::exchange(message, {}));
    }
    if (!message.parcel.bytes.empty()) {
      loss = fmt::format("{}{} has left: {}", kLostPeer, roster_.members().name(peer), message.parcel.bytes);
      channel.send({.kind = Kind::kLast});
    }
  } catch (const c10::DistBackendError& error) {
    channel.cut();
    loss = error.what_without_backtrace();
    if (const size_t start = loss.find(kLostPeer); start != std::string::npos) {
      loss.erase(0, start);
    }
  } catch (...) {
    // What follows on the wire can no longer be understood.
    loss = fmt::format(R"(worker "{}" could not read a message from worker "{}": {})", roster_.name(),
                       roster_.names()[peer], text_of(std::current_exception()));
    channel.send({.kind = Kind::kLast, .parcel = {loss}});
  }
  if (!loss.empty()) {
    executor_->post([this, peer] { references_->write_off(peer); });
  }
  calls_.lose(peer, loss.empty() ? "the callee has shut down" : loss);
  parting_.hear_last(peer, loss);
  if (!loss.empty()) {
    channel.flush(Clock::now() + kLeavingGrace);
    channel.cut();
  }
}

void Agent::dispatch(int peer, Message message) {
  switch (message.kind) {
    case Kind::kResult:
    case Kind::kFailure: {
      std::optional<Call> call = calls_.take(message.call, peer);
      // A copy to a device may block, and dropping a reference may destroy a value.
      const bool is_quick = message.parcel.references.empty() && !roster_.has_map(peer);
      auto job = [this, call = std::move(call), message = std::move(message)]() mutable {
        if (call) {
          conclude(*call, std::move(message));
        }
      };
      return is_quick ? job() : executor_->post(std::move(job));
    }
    case Kind::kRelease:
      return executor_->post([this, peer, loan = message.subject] { references_->end_loan(peer, loan); });
    case Kind::kVote:
      return parting_.hear_vote(peer, message.subject != 0);
    default:
      return executor_->post([this, peer, message = std::move(message)]() mutable { serve(peer, std::move(message)); });
  }
}

/// Puts each tensor on its device, on the current streams.
void Agent::land(int peer, Message& message) const {
  message.ready.order_current_streams();
  for (size_t i = 0; at::Tensor& tensor : message.parcel.tensors) {
    const c10::Device device = message.devices[i++];
    TORCH_CHECK(device.is_cpu() || std::ranges::count(roster_.devices(), device) > 0, "no device map names ", device);
    if (peer == roster_.rank() || !device.is_cpu()) {
      tensor = copy_to(device, tensor);
    }
  }
}

void Agent::serve(int caller, Message request) {
  const std::uint64_t number = request.call;
  try {
    const SideStreams streams(roster_.devices());
    transmit(caller, answer(caller, std::move(request)));
  } catch (...) {
    const std::string text = text_of(std::current_exception()).substr(0, kLongestError);
    transmit(caller, {.kind = Kind::kFailure, .call = number, .parcel = {text}});
  }
}

Message Agent::answer(int caller, Message request) {
  land(caller, request);
  Reader arguments(request.parcel);
  Value value;
  if (request.kind == Kind::kFetch) {
    value = local_value(*arguments.reference());
    TORCH_CHECK(value.put != nullptr, "the value's type cannot travel");
  } else {
    TORCH_CHECK(request.subject < handlers_.size(), "there is no function number ", request.subject);
    value = handlers_[request.subject].run(worker_, arguments);
  }
  Message result{.kind = Kind::kResult, .call = request.call};
  if (request.kind == Kind::kKeep) {
    result.parcel.references.push_back(keep(std::move(value)));
  } else {
    value.put(result.parcel, value.object.get());
  }
  const std::function<std::string()> where = [] { return "the result"; };
  require_sendable(result.parcel, where);
  references_->require_own(result.parcel, where);
  std::ranges::transform(result.parcel.tensors, std::back_inserter(result.devices), &at::Tensor::device);
  // On all devices, so that whatever the function has written is there for the caller's next call.
  result.ready = Ready(roster_.devices(), result.parcel.tensors);
  return result;
}

void Agent::conclude(const Call& call, Message answer) {
  if (answer.kind == Kind::kFailure) {
    return calls_.fail(call, RemoteError::Cause::kException, "the callee threw: " + answer.parcel.bytes);
  }
  Value value;
  Ready ready;
  try {
    for (c10::Device& device : answer.devices) {
      device = roster_.from_callee(device, call.function, call.callee);
    }
    const bool uses_streams = !answer.ready.is_empty() || !std::ranges::all_of(answer.devices, &c10::Device::is_cpu);
    const Devices devices = uses_streams ? roster_.devices() : Devices();
    const SideStreams streams(devices);
    land(call.callee, answer);
    ready = Ready(devices, answer.parcel.tensors);
    Reader reader(answer.parcel);
    value = call.take(reader);
  } catch (...) {
    return call.outcome->fail(std::current_exception());
  }
  call.outcome->succeed(std::move(value), std::move(ready));
}

}  // namespace rankwise::rpc
