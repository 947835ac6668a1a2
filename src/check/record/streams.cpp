#include "check/record/streams.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/clock.hpp"
#include "check/record/operator_watch.hpp"
#include "check/record/tuning.hpp"

namespace rankwise::check {
namespace {

struct DelayedStream {
  int number = 0;
  double busy_until = 0;  ///< When the sleeps that it was given will be over.
};

struct StreamState {
  std::function<bool()> observer;
  std::atomic<bool> host_waits = false;
  StreamDelay order = StreamDelay::kNone;
  StreamSleep sleep;
  std::mutex mutex;
  std::unordered_map<c10::Stream, DelayedStream> streams;
  std::optional<c10::Stream> last;
  double seconds = 0;
  double seconds_lost = 0;  ///< In delays that the host did not spend on launching kernels.
};

// Never destroyed, since its functions must not outlive Python.
StreamState& stream_state() {
  static StreamState& instance = *new StreamState;
  return instance;
}

// The current stream on the device of the first tensor that is on an accelerator.
std::optional<c10::Stream> stream_among(std::span<const c10::IValue> values) {
  for (const at::Tensor& tensor : tensors_among(values)) {
    if (has_own_storage(tensor) && !tensor.is_cpu()) {
      return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
    }
  }
  return std::nullopt;
}

std::optional<c10::Stream> stream_of(const at::RecordFunction& function) {
  return stream_among({function.inputs().data(), function.inputs().size()});
}

void notice_other_stream(std::optional<c10::Stream> stream) {
  thread_local std::optional<c10::Stream> last;
  const std::optional<c10::Stream> before = stream ? std::exchange(last, stream) : std::nullopt;
  if (stream && before && before != stream && before->device() == stream->device()) {
    const at::DisableRecordFunctionGuard unobserved;
    if (stream_state().observer()) {
      stream_state().host_waits = true;
    }
  }
}

// How long `stream` must sleep so that the next kernel on it is as late as it should be.
double seconds_to_add(c10::Stream stream) {
  StreamState& state = stream_state();
  const std::lock_guard lock(state.mutex);
  const int next_number = static_cast<int>(state.streams.size()) % tuning::kStreamDelays;
  DelayedStream& delayed = state.streams.try_emplace(stream, DelayedStream{.number = next_number}).first->second;
  if (state.streams.size() == 1) {  // Moving a model to its device waits very often, and has nothing to race with.
    return 0;
  }
  const int place =
      state.order == StreamDelay::kLaterStreams ? delayed.number : tuning::kStreamDelays - 1 - delayed.number;
  const double now = base::unix_seconds();
  const double backlog = std::max(0.0, delayed.busy_until - now);
  const bool is_in_budget = state.seconds_lost < tuning::kMaxSecondsLostToDelays / 2;
  const double unit =
      is_in_budget ? std::max(state.seconds, tuning::kMinStreamDelaySeconds) : tuning::kMinStreamDelaySeconds;
  // A stream that has just been switched to may wait for another, and must lag behind that too.
  const double after_switch = std::exchange(state.last, stream) == stream ? 0 : place * tuning::kMinStreamDelaySeconds;
  const double seconds = std::max(after_switch, backlog < place * unit ? ((place + 0.25) * unit) - backlog : 0);
  if (seconds == 0 || state.seconds_lost > tuning::kMaxSecondsLostToDelays) {
    return 0;
  }
  state.seconds_lost += backlog == 0 ? seconds : after_switch;
  delayed.busy_until = now + backlog + seconds;
  return seconds;
}

std::unique_ptr<at::ObserverContext> delay_stream(const at::RecordFunction& function) {
  if (const std::optional<c10::Stream> stream = stream_of(function)) {
    if (const double seconds = seconds_to_add(*stream); seconds > 0) {
      const at::DisableRecordFunctionGuard unobserved;
      stream_state().sleep(stream->device(), seconds);
    }
  }
  return nullptr;
}

struct Launched : at::ObserverContext {
  std::optional<c10::Stream> stream;  ///< Empty if the inputs do not tell, as for a factory.
};

// A collective is left out, since its peers may join it only after a later call of this rank.
std::unique_ptr<at::ObserverContext> note_stream(const at::RecordFunction& function) {
  if (!std::string_view(function.name()).starts_with("aten::")) {
    return nullptr;
  }
  auto launched = std::make_unique<Launched>();
  launched->stream = stream_of(function);
  if (!stream_state().host_waits) {
    notice_other_stream(launched->stream);
  }
  return stream_state().host_waits ? std::move(launched) : nullptr;
}

void wait_for_stream(const at::RecordFunction& function, at::ObserverContext* context) {
  if (const auto* launched = static_cast<Launched*>(context)) {
    if (const auto stream = launched->stream ? launched->stream : stream_among(function.outputs())) {
      stream->synchronize();
    }
  }
}

OperatorCallback& waiting_callback() {
  static OperatorCallback callback(
      at::RecordFunctionCallback(note_stream, wait_for_stream).needsInputs(true).needsOutputs(true));
  return callback;
}

}  // namespace

void watch_streams(std::function<bool()> observer) {
  stream_state().observer = std::move(observer);
  waiting_callback().switch_to(true);
}

// A function is never reset, because another thread may be about to call it.
void delay_streams(StreamDelay order, double seconds, StreamSleep sleep) {
  static OperatorCallback delaying(at::RecordFunctionCallback(delay_stream).needsInputs(true));
  if (order != StreamDelay::kNone) {
    stream_state().order = order;
    stream_state().host_waits = order == StreamDelay::kHost;
    stream_state().seconds = seconds;
    stream_state().sleep = std::move(sleep);
  }
  delaying.switch_to(order == StreamDelay::kEarlierStreams || order == StreamDelay::kLaterStreams);
  waiting_callback().switch_to(order == StreamDelay::kHost);
}

}  // namespace rankwise::check
