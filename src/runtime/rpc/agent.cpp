#include "runtime/rpc/agent.hpp"

#include <fmt/format.h>

namespace rankwise::runtime {
namespace {

constexpr size_t kLongestError = size_t{64} << 10U;

/// Blocks until the message's tensors are written, and copies them to the host.
void copy_to_host(Message& message) {
  message.ready.synchronize();
  for (at::Tensor& tensor : message.payload.tensors) {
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

Agent::Agent(Worker& worker, WorkerDirectory directory, std::vector<Handler> handlers,
             std::chrono::milliseconds timeout)
    : worker_(worker),
      directory_(std::move(directory)),
      handlers_(std::move(handlers)),
      timeout_(timeout),
      context_(std::make_shared<CallbackContext>(CallbackContext{pool_, directory_.devices()})) {
  for (int peer = 0; peer < directory_.size(); ++peer) {
    if (peer != directory_.rank()) {
      channels_.try_emplace(peer, directory_.group(), peer);
    }
  }
}

void Agent::start() {
  const auto release = [weak = weak_from_this()](int grantor, std::uint64_t lease) {
    if (const std::shared_ptr<Agent> self = weak.lock()) {
      self->channels_.at(grantor).send({.kind = MessageKind::kRelease, .subject = lease});
    }
  };
  references_ = std::make_shared<References>(weak_from_this(), directory_.rank(), directory_.names(), release);
  for (const auto& entry : channels_) {
    listeners_.emplace_back([this, peer = entry.first] { listen(peer); });
  }
}

std::shared_ptr<Reference> Agent::keep(AnyValue value) {
  ReadyEvents ready(directory_.devices(), value);
  return references_->own(std::move(value), std::move(ready));
}

std::shared_ptr<FutureState> Agent::call(int callee, std::string_view function, Message request, Decoder take,
                                         OptionalTimeout timeout) {
  const std::function<std::string()> where = [&] { return directory_.where(function, callee); };
  TORCH_CHECK(!closed_.load(), where(), ": the caller has shut down");
  TORCH_CHECK_VALUE(!timeout || timeout->count() > 0, where(), ": the timeout must be positive, got ", timeout->count(),
                    " ms");
  require_sendable(request.payload, where);
  references_->require_own(request.payload, where);
  for (const at::Tensor& tensor : request.payload.tensors) {
    request.devices.push_back(directory_.to_callee(tensor.device(), function, callee));
  }
  // A call to oneself ends before its streams do, so the next must follow the caller's streams on all devices.
  request.ready = ReadyEvents(callee == directory_.rank() ? directory_.devices() : Devices(), request.payload.tensors);

  auto state = std::make_shared<FutureState>(context_);
  const std::optional<std::uint64_t> number =
      calls_.add({callee, std::string(function), timeout.value_or(timeout_), take, state, pool_->keep_busy()});
  if (!number) {
    return state;
  }
  request.call = *number;
  if (callee == directory_.rank()) {
    dispatch(callee, std::move(request));
  } else if (request.ready.is_empty()) {
    send_request(callee, std::move(request));
  } else {
    pool_->post([this, callee, request = std::move(request)]() mutable { send_request(callee, std::move(request)); });
  }
  return state;
}

void Agent::send_request(int callee, Message request) {
  const std::uint64_t number = request.call;
  try {
    const auto streams = side_streams(request.ready.is_empty() ? Devices() : directory_.devices());
    transmit(callee, std::move(request));
  } catch (...) {
    if (const std::optional<PendingCall> call = calls_.take(number, callee)) {
      call->state->fail(std::current_exception());
    }
  }
}

void Agent::transmit(int peer, Message message) {
  if (peer == directory_.rank()) {
    return dispatch(peer, std::move(message));
  }
  copy_to_host(message);
  for (const std::shared_ptr<Reference>& reference : message.payload.references) {
    message.leases.push_back(references_->grant(reference, peer));
  }
  channels_.at(peer).send(message);
}

void Agent::listen(int peer) {
  Channel& channel = channels_.at(peer);
  std::string loss;
  try {
    Message message;
    while ((message = channel.receive()).kind != MessageKind::kLast) {
      for (const Lease& lease : message.leases) {
        message.payload.references.push_back(references_->accept(lease, peer));
      }
      dispatch(peer, std::exchange(message, {}));
    }
    if (!message.payload.bytes.empty()) {
      loss = failure::describe(failure::LostPeer{.ranks = {directory_.members().in_job[peer]},
                                                 .detail = " has left: " + message.payload.bytes});
      channel.send({.kind = MessageKind::kLast});
    }
  } catch (const c10::DistBackendError& error) {
    channel.abort();
    loss = error.what_without_backtrace();
    if (const auto parsed = failure::parse_backend_error(loss); parsed && parsed->lost) {
      loss = failure::describe(*parsed->lost);
    }
  } catch (...) {
    // After a malformed message, the rest of the peer's stream cannot be parsed.
    loss = fmt::format(R"(worker "{}" could not read a message from worker "{}": {})", directory_.name(),
                       directory_.names()[peer], text_of(std::current_exception()));
    channel.send({.kind = MessageKind::kLast, .payload = {loss}});
  }
  if (!loss.empty()) {
    pool_->post([this, peer] { references_->end_all_leases(peer); });
  }
  calls_.lose(peer, loss.empty() ? "the callee has shut down" : loss);
  votes_.record_last_message(peer, loss);
  if (!loss.empty()) {
    channel.flush(Clock::now() + kLastMessageGrace);
    channel.abort();
  }
}

void Agent::dispatch(int peer, Message message) {
  switch (message.kind) {
    case MessageKind::kResult:
    case MessageKind::kFailure: {
      std::optional<PendingCall> call = calls_.take(message.call, peer);
      // A copy to a device may block, and dropping a reference may destroy a value.
      const bool is_quick = message.payload.references.empty() && !directory_.has_map(peer);
      auto job = [this, call = std::move(call), message = std::move(message)]() mutable {
        if (call) {
          complete_call(*call, std::move(message));
        }
      };
      return is_quick ? job() : pool_->post(std::move(job));
    }
    case MessageKind::kRelease:
      return pool_->post([this, peer, lease = message.subject] { references_->end_lease(peer, lease); });
    case MessageKind::kVote:
      return votes_.record_vote(peer, message.subject != 0);
    default:
      return pool_->post([this, peer, message = std::move(message)]() mutable { serve(peer, std::move(message)); });
  }
}

void Agent::place_on_devices(int peer, Message& message) const {
  message.ready.order_current_streams();
  for (size_t i = 0; at::Tensor& tensor : message.payload.tensors) {
    const c10::Device device = message.devices[i++];
    TORCH_CHECK(device.is_cpu() || std::ranges::count(directory_.devices(), device) > 0, "no device map names ",
                device);
    if (peer == directory_.rank() || !device.is_cpu()) {
      tensor = copy_to(device, tensor);
    }
  }
}

void Agent::serve(int caller, Message request) {
  const std::uint64_t number = request.call;
  try {
    const auto streams = side_streams(directory_.devices());
    transmit(caller, answer(caller, std::move(request)));
  } catch (...) {
    const std::string text = text_of(std::current_exception()).substr(0, kLongestError);
    transmit(caller, {.kind = MessageKind::kFailure, .call = number, .payload = {text}});
  }
}

Message Agent::answer(int caller, Message request) {
  place_on_devices(caller, request);
  PayloadReader arguments(request.payload);
  AnyValue value;
  if (request.kind == MessageKind::kFetch) {
    value = local_value(*arguments.reference());
    TORCH_CHECK(value.put != nullptr, "the value's type cannot travel");
  } else {
    TORCH_CHECK(request.subject < handlers_.size(), "there is no function number ", request.subject);
    value = handlers_[request.subject].run(worker_, arguments);
  }
  Message result{.kind = MessageKind::kResult, .call = request.call};
  if (request.kind == MessageKind::kKeep) {
    result.payload.references.push_back(keep(std::move(value)));
  } else {
    value.put(result.payload, value.object.get());
  }
  const std::function<std::string()> where = [] { return "the result"; };
  require_sendable(result.payload, where);
  references_->require_own(result.payload, where);
  std::ranges::transform(result.payload.tensors, std::back_inserter(result.devices), &at::Tensor::device);
  // Events on all devices, so that the caller's next call sees whatever the function has written.
  result.ready = ReadyEvents(directory_.devices(), result.payload.tensors);
  return result;
}

void Agent::complete_call(const PendingCall& call, Message answer) {
  if (answer.kind == MessageKind::kFailure) {
    return calls_.fail(call, RemoteError::Cause::kException, "the callee threw: " + answer.payload.bytes);
  }
  AnyValue value;
  ReadyEvents ready;
  try {
    for (c10::Device& device : answer.devices) {
      device = directory_.from_callee(device, call.function, call.callee);
    }
    const bool uses_streams = !answer.ready.is_empty() || !std::ranges::all_of(answer.devices, &c10::Device::is_cpu);
    const Devices devices = uses_streams ? directory_.devices() : Devices();
    const auto streams = side_streams(devices);
    place_on_devices(call.callee, answer);
    ready = ReadyEvents(devices, answer.payload.tensors);
    PayloadReader reader(answer.payload);
    value = call.take(reader);
  } catch (...) {
    return call.state->fail(std::current_exception());
  }
  call.state->succeed(std::move(value), std::move(ready));
}

}  // namespace rankwise::runtime
