#include "failure/collectives/watch/races.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "failure/collectives/watch/access.hpp"

namespace rankwise::failure {
namespace {

// Calls that are never waited for must not pile up.
constexpr size_t kMostGuarded = 4096;

struct Guarded {
  std::shared_ptr<Flight> flight;
  std::function<bool()> is_running;
  std::thread::id caller;
  std::int64_t begin;  // Of all its buffers together.
  std::int64_t end;
};

struct Detector {
  const Interpreter* interpreter = nullptr;
  std::mutex mutex;
  std::vector<Guarded> guarded;
  bool listens = false;
};

// Never freed, since backends' threads may run operators while the process exits.
Detector* detector = nullptr;
at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;

thread_local int pauses = 0;
thread_local int depth = 0;
thread_local const char* outermost = nullptr;  // The name of the operator that the program called.

// The callback slows every operator down, so it is on only while there is something to guard.
void listen_if_needed() {
  const bool needed = !detector->guarded.empty();
  if (std::exchange(detector->listens, needed) != needed) {
    needed ? at::reenableCallback(callback) : at::disableCallback(callback);
  }
}

bool is_gone(const Guarded& entry) {
  return std::ranges::none_of(entry.flight->cargo().buffers, &WeakTensor::is_in_place);
}

/// The guarded calls near `footprint`. Other threads than the caller's and the main one may be the backend's own.
std::vector<Guarded> guarded_near(const tensor::Footprint& footprint) {
  std::vector<Guarded> near;
  const std::lock_guard lock(detector->mutex);
  for (const Guarded& entry : detector->guarded) {
    if (entry.begin < footprint.end() && footprint.begin() < entry.end &&
        (entry.caller == std::this_thread::get_id() || gettid() == getpid())) {
      near.push_back(entry);
    }
  }
  return near;
}

enum class Clash : std::uint8_t { kNone, kWithInput, kWithResult };

Clash clash_of(const Flight& flight, const tensor::Footprint& footprint, c10::Device device, Access access) {
  const std::span buffers(flight.cargo().buffers);
  const auto inputs = buffers.first(flight.cargo().send_only);
  const auto is_touched = [&](const WeakTensor& buffer) {
    return buffer.device() == device && buffer.footprint().overlaps(footprint) && buffer.is_in_place() &&
           (!access.is_partial || buffer.footprint().covers(footprint));
  };
  const bool writes = access.kind == Access::Kind::kWrite;
  // A gather in place leaves this rank's share of the result as it is.
  const bool gathers =
      flight.call().operation == Operation::kAllGather || flight.call().operation == Operation::kGather;
  const auto holds_it = [&](const WeakTensor& buffer) { return buffer.footprint().covers(footprint); };
  if (!writes && gathers && std::ranges::any_of(inputs, holds_it)) {
    return Clash::kNone;
  }
  if (std::ranges::any_of(buffers.subspan(inputs.size()), is_touched)) {
    return Clash::kWithResult;
  }
  return writes && std::ranges::any_of(inputs, is_touched) ? Clash::kWithInput : Clash::kNone;
}

Incident::Kind kind_of(Access access) {
  return access.kind == Access::Kind::kWrite ? Incident::Kind::kWrite : Incident::Kind::kRead;
}

void examine(const at::RecordFunction& function, size_t argument, const at::TensorBase& tensor) {
  if (!is_plain(tensor)) {
    return;
  }
  const tensor::Footprint footprint = footprint_of(tensor);
  const std::vector<Guarded> near = guarded_near(footprint);
  if (near.empty()) {
    return;
  }
  const Unseen unseen;
  // This is all that the dispatcher sees of tolist(), and also of numpy(), which only makes a view.
  const bool lists =
      depth == 1 && function.name() == std::string_view("aten::resolve_neg") && detector->interpreter->is_listing();
  const Access access = lists ? Access{Access::Kind::kRead} : access_of(function, argument);
  if (access.kind == Access::Kind::kNone) {
    return;
  }
  for (const Guarded& entry : near) {
    Flight& flight = *entry.flight;
    const Clash clash = clash_of(flight, footprint, tensor.device(), access);
    if (clash == Clash::kNone) {
      continue;
    }
    if (flight.device().is_cpu() || (!is_capturing(flight.device()) && entry.is_running())) {
      flight.report_race(kind_of(access), lists ? "tolist()" : outermost, detector->interpreter->place().site,
                         clash == Clash::kWithResult);
    } else {
      flight.expose();
    }
  }
}

std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& function) {
  if (!is_aten(function)) {
    return nullptr;
  }
  if (depth++ == 0) {
    outermost = function.name();
  }
  if (pauses > 0) {
    return nullptr;
  }
  const c10::ArrayRef<const c10::IValue> arguments = function.inputs();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensor()) {
      examine(function, i, arguments[i].toTensor());
    } else if (arguments[i].isList()) {
      for (const c10::IValue& element : arguments[i].toListRef()) {
        if (element.isTensor()) {
          examine(function, i, element.toTensor());
        }
      }
    }
  }
  return nullptr;
}

void leave_operator(const at::RecordFunction& function, at::ObserverContext* /*none*/) {
  depth -= is_aten(function) ? 1 : 0;
}

}  // namespace

void pause_race_detection() { ++pauses; }
void resume_race_detection() { --pauses; }

void start_race_detection(const Interpreter& interpreter) {
  detector = new Detector{.interpreter = &interpreter, .listens = detector != nullptr && detector->listens};
}

void guard(const std::shared_ptr<Flight>& flight, std::function<bool()> is_running) {
  const std::vector<WeakTensor>& buffers = flight->cargo().buffers;
  if (buffers.empty() || pauses > 0) {
    return;
  }
  Guarded entry{flight, std::move(is_running), std::this_thread::get_id(), buffers[0].footprint().begin(), 0};
  for (const WeakTensor& buffer : buffers) {
    entry.begin = std::min(entry.begin, buffer.footprint().begin());
    entry.end = std::max(entry.end, buffer.footprint().end());
  }
  const std::lock_guard lock(detector->mutex);
  if (callback == at::INVALID_CALLBACK_HANDLE) {
    callback = at::addGlobalCallback(at::RecordFunctionCallback(enter_operator, leave_operator)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
    detector->listens = true;
  }
  std::vector<Guarded>& guarded = detector->guarded;
  if (guarded.size() == kMostGuarded) {
    guarded.front().flight->expose();
    guarded.erase(guarded.begin());
  }
  guarded.push_back(std::move(entry));
  listen_if_needed();
}

void release(const Flight& flight) {
  // An accelerator's stream runs a group's calls in order.
  const bool ends_earlier = flight.call().operation == Operation::kBarrier || !flight.device().is_cpu();
  const std::lock_guard lock(detector->mutex);
  std::erase_if(detector->guarded, [&](const Guarded& entry) {
    if (ends_earlier && entry.flight->call().id < flight.call().id && entry.flight->shares_group(flight)) {
      entry.flight->expose();
      return true;
    }
    return entry.flight.get() == &flight || is_gone(entry);
  });
  listen_if_needed();
}

bool admit(const Call& call, const Cargo& cargo) {
  bool is_free = true;
  for (size_t i = 0; i < cargo.buffers.size() && pauses == 0; ++i) {
    const WeakTensor& buffer = cargo.buffers[i];
    const Access access{i < cargo.send_only ? Access::Kind::kRead : Access::Kind::kWrite};
    for (const Guarded& entry : guarded_near(buffer.footprint())) {
      const Clash clash = clash_of(*entry.flight, buffer.footprint(), buffer.device(), access);
      is_free = is_free && clash == Clash::kNone;
      // On an accelerator, the order of a stream may make this sound.
      if (clash != Clash::kNone && buffer.device().is_cpu()) {
        entry.flight->report_race(kind_of(access), std::string(name_of(call.operation)), call.site,
                                  clash == Clash::kWithResult);
      } else if (clash != Clash::kNone) {
        entry.flight->expose();
      }
    }
  }
  return is_free;
}

}  // namespace rankwise::failure
