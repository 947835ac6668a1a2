#include "failure/collectives/watch/flight.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "failure/collectives/sketch.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kLongestError = 1000;

std::string first_line(std::string_view error) {
  error.remove_prefix(std::min(error.size(), error.find_first_not_of('\n')));
  return error.empty() ? "failed" : std::string(error.substr(0, std::min(error.find('\n'), kLongestError)));
}

struct Look {
  std::optional<std::uint64_t> digest{};
  std::optional<Sketch> sketch{};
};

enum class Sketched : std::uint8_t { kNothing, kFloats, kAll };

std::optional<Sketcher> sketcher_for(const Cargo& cargo, const std::vector<Stretch>& stretches, Sketched sketched) {
  if (sketched == Sketched::kNothing || stretches.empty()) {
    return std::nullopt;
  }
  const std::optional<tensor::DType> dtype = cargo.buffers[stretches[0].buffer].dtype();
  if (!dtype || tensor::is_complex(*dtype) || (sketched == Sketched::kFloats && !tensor::is_floating(*dtype))) {
    return std::nullopt;
  }
  std::int64_t count = 0;
  for (const Stretch& stretch : stretches) {
    if (cargo.buffers[stretch.buffer].width() != tensor::size_of(*dtype) ||
        (&stretch != stretches.data() && cargo.buffers[stretch.buffer].dtype() != dtype)) {
      return std::nullopt;
    }
    count += stretch.count;
  }
  return Sketcher(*dtype, count);
}

Look look_at(const Cargo& cargo, const std::vector<Stretch>& stretches, bool digested, Sketched sketched) {
  std::optional<Sketcher> sketcher = sketcher_for(cargo, stretches, sketched);
  XXH3_state_t hash;
  XXH3_INITSTATE(&hash);
  XXH3_64bits_reset(&hash);
  try {
    for (const Stretch& stretch : stretches) {
      const WeakTensor& buffer = cargo.buffers[stretch.buffer];
      const auto take = [&](const std::byte* data, std::int64_t count) {
        if (digested) {
          XXH3_64bits_update(&hash, data, count * buffer.width());
        }
        if (sketcher) {
          sketcher->add(data, count);
        }
      };
      if (!buffer.read(stretch.first, stretch.count, take)) {
        return {};
      }
    }
  } catch (const c10::Error&) {
    return {};  // A device that has failed will tell the program so itself.
  }
  return {digested ? std::optional<std::uint64_t>(XXH3_64bits_digest(&hash)) : std::nullopt,
          sketcher ? std::optional(sketcher->sketch()) : std::nullopt};
}

}  // namespace

Flight::Flight(std::shared_ptr<CallLog> log, Call call, Cargo cargo, c10::Device device)
    : log_(std::move(log)), call_(std::move(call)), cargo_(std::move(cargo)), device_(device) {
  const bool reduces = call_.reduction != Reduction::kNone;
  bool sends_nan = false;
  for (size_t i = 0; i < cargo_.sent.size(); ++i) {
    const Look look =
        look_at(cargo_, cargo_.sent[i], cargo_.send_only > 0, reduces ? Sketched::kAll : Sketched::kFloats);
    call_.sent[i].digest = look.digest;
    call_.sent[i].sketch = reduces ? look.sketch : std::nullopt;
    sends_nan |= look.sketch && std::isnan(look.sketch->norm);
  }
  log_->enter(call_);
  if (sends_nan) {
    log_->report({.kind = Incident::Kind::kNan, .call = call_});
  }
}

void Flight::report_race(Incident::Kind kind, std::string what, std::string site, bool touches_result) {
  expose();
  Incident race{.kind = kind, .call = call_, .what = std::move(what), .site = std::move(site)};
  if (touches_result || is_point_to_point(call_.operation)) {
    log_->report(std::move(race));
    return;
  }
  // A functional collective whose result is not used is never waited for, and its input may be updated for ever after.
  const std::lock_guard lock(mutex_);
  if (!held_race_) {
    held_race_ = std::move(race);
  }
}

void Flight::report_held_race() {
  if (held_race_) {
    log_->report(*std::exchange(held_race_, std::nullopt));
  }
}

void Flight::block() {
  if (!over_) {
    log_->block(call_.id);
  }
}

// NumPy and other extensions write through no operator.
void Flight::check_sent_buffers() {
  const std::span<const WeakTensor> results = std::span(cargo_.buffers).subspan(cargo_.send_only);
  const auto is_also_result = [&](const Stretch& stretch) {
    const tensor::Footprint& footprint = cargo_.buffers[stretch.buffer].footprint();
    return std::ranges::any_of(results,
                               [&](const WeakTensor& result) { return result.footprint().overlaps(footprint); });
  };
  for (size_t i = 0; i < cargo_.sent.size(); ++i) {
    if (!call_.sent[i].digest || std::ranges::any_of(cargo_.sent[i], is_also_result)) {
      continue;
    }
    const auto digest = look_at(cargo_, cargo_.sent[i], true, Sketched::kNothing).digest;
    if (digest && digest != call_.sent[i].digest) {
      log_->report({.kind = Incident::Kind::kWrite, .call = call_});
      return;
    }
  }
}

void Flight::land(int source) {
  if (over_) {
    return;
  }
  Completion completion{.received = call_.expected};
  if (call_.operation == Operation::kRecv && call_.root == kEveryone && !completion.received.empty()) {
    completion.received[0].peer = source;
    completion.received.resize(source >= 0 && source < std::ssize(call_.group.members) ? 1 : 0);
  }
  end(std::move(completion));
}

void Flight::fail(std::string_view error) {
  expose();
  end({.error = first_line(error)});
}

void Flight::withdraw(std::string_view error) { log_->withdraw(call_, first_line(error)); }

void Flight::end(Completion completion) {
  // Declared before the lock, so that they are let go after it.
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> pins(cargo_.buffers.size());
  std::ranges::transform(cargo_.buffers, pins.begin(), &WeakTensor::pin);
  const std::lock_guard lock(mutex_);
  if (over_) {
    return;
  }
  report_held_race();
  if (wants_look()) {
    if (cargo_.is_lent) {
      check_sent_buffers();
    }
    const bool reduces = call_.reduction != Reduction::kNone;
    for (size_t i = 0; i < completion.received.size(); ++i) {
      const Look look = look_at(cargo_, cargo_.expected[i], !reduces || call_.operation == Operation::kAllReduce,
                                reduces ? Sketched::kAll : Sketched::kNothing);
      completion.received[i].digest = look.digest;
      completion.received[i].sketch = look.sketch;
    }
  }
  log_->complete(call_, std::move(completion));
  over_ = true;
}

}  // namespace rankwise::failure
