#include <bit>
#include <type_traits>

#include "base/error.hpp"
#include "failure/collectives/call_log.hpp"

namespace rankwise::failure {
namespace {

constexpr std::int64_t kMostMembers = 1 << 20;

// The order of these fields is the format.
auto fields(CallLogOwner& x) { return std::tie(x.rank, x.world, x.job, x.watches_data); }
auto fields(Sketch& x) { return std::tie(x.dtype, x.sums, x.norm, x.samples); }
auto fields(Payload& x) { return std::tie(x.peer, x.count, x.shape, x.digest, x.sketch); }
auto fields(Call& x) {
  return std::tie(x.id, x.sequence, x.history, x.time, x.group, x.backend, x.operation, x.reduction, x.root, x.tag,
                  x.dtype, x.shapes, x.sent, x.expected, x.site, x.strided, x.handling, x.raised_at);
}
auto fields(Blocked& x) { return std::tie(x.id); }
auto fields(Completion& x) { return std::tie(x.id, x.error, x.received, x.time, x.sequence, x.balance); }
auto fields(Incident& x) { return std::tie(x.kind, x.call, x.what, x.site, x.time); }

constexpr tensor::DType last_of(tensor::DType /*any*/) { return tensor::DType::kC128; }
constexpr Operation last_of(Operation /*any*/) { return Operation::kRecv; }
constexpr Reduction last_of(Reduction /*any*/) { return Reduction::kPremulSum; }
constexpr Incident::Kind last_of(Incident::Kind /*any*/) { return Incident::Kind::kNan; }

/// A run of members `first`, `first + step` and so on. A mesh's group is one run, however large.
struct Progression {
  int first = 0;
  int step = 0;
  int count = 0;
};
auto fields(Progression& x) { return std::tie(x.first, x.step, x.count); }

struct Encoder {
  std::string bytes;

  void put(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7U) {
      bytes += static_cast<char>(value | 0x80U);
    }
    bytes += static_cast<char>(value);
  }
  void put(double value) { put(std::bit_cast<std::uint64_t>(value)); }
  void put(const std::string& text) {
    put(std::uint64_t{text.size()});
    bytes += text;
  }
  void put(const CallGroup& group) {
    std::vector<Progression> runs;
    for (const int member : group.members) {
      if (!runs.empty() && runs.back().count == 1) {
        runs.back().step = member - runs.back().first;
      }
      if (runs.empty() || member != runs.back().first + (runs.back().step * runs.back().count)) {
        runs.push_back({member});
      }
      runs.back().count += 1;
    }
    put(group.name);
    put(group.epoch);
    put(runs);
  }
  template <typename T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) {
      put(*value);
    }
  }
  template <typename T>
  void put(const T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const auto number = static_cast<std::int64_t>(value);
      put((static_cast<std::uint64_t>(number) << 1U) ^ static_cast<std::uint64_t>(number >> 63));
    } else if constexpr (std::ranges::range<T>) {
      put(std::uint64_t{value.size()});
      std::ranges::for_each(value, [&](const auto& element) { put(element); });
    } else {
      std::apply([&](const auto&... field) { (put(field), ...); }, fields(const_cast<T&>(value)));
    }
  }
};

struct Decoder {
  std::string_view rest;

  static void require(bool condition) {
    if (!condition) {
      throw base::Error("a record cannot be decoded");
    }
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
  }

  size_t length() {
    const auto count = next<std::uint64_t>();
    require(count <= rest.size());
    return count;
  }

  void get(std::uint64_t& value) {
    value = 0;
    for (unsigned shift = 0, byte = 0x80; byte >= 0x80; shift += 7) {
      require(!rest.empty() && shift < 64);
      byte = static_cast<unsigned char>(rest.front());
      rest.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7FU} << shift;
    }
  }
  void get(double& value) { value = std::bit_cast<double>(next<std::uint64_t>()); }
  void get(std::string& text) {
    const size_t count = length();
    text = rest.substr(0, count);
    rest.remove_prefix(count);
  }
  void get(CallGroup& group) {
    get(group.name);
    get(group.epoch);
    for (const Progression& run : next<std::vector<Progression>>()) {
      require(run.count <= kMostMembers - std::ssize(group.members));
      for (std::int64_t i = 0, member = run.first; i < run.count; ++i, member += run.step) {
        require(member >= 0 && member < kMostMembers);
        group.members.push_back(static_cast<int>(member));
      }
    }
  }
  template <typename T>
  void get(std::optional<T>& value) {
    if (next<bool>()) {
      value = next<T>();
    }
  }
  template <typename T>
  void get(T& value) {
    if constexpr (std::is_integral_v<T>) {
      const auto zigzag = next<std::uint64_t>();
      value = static_cast<T>(static_cast<std::int64_t>((zigzag >> 1U) ^ (0 - (zigzag & 1U))));
    } else if constexpr (std::is_enum_v<T>) {
      const auto number = next<std::int64_t>();
      require(number >= 0 && number <= static_cast<std::int64_t>(last_of(value)));
      value = static_cast<T>(number);
    } else if constexpr (std::ranges::range<T>) {
      const size_t count = length();
      if constexpr (requires { value.resize(count); }) {
        value.resize(count);
      }
      require(value.size() == count);
      std::ranges::for_each(value, [&](auto& element) { get(element); });
    } else {
      std::apply([&](auto&... field) { (get(field), ...); }, fields(value));
    }
  }
};

template <typename T>
std::string record_of(char kind, const T& value) {
  Encoder encoder{std::string(1, kind)};
  encoder.put(value);
  return std::move(encoder.bytes);
}

// Readers use a call's root and peers as indices into its group's members, so they must be in range.
void require_valid(const Call& call) {
  const auto is_peer = [&](int peer) { return peer >= kEveryone && peer < std::ssize(call.group.members); };
  Decoder::require(is_peer(call.root) && std::ranges::all_of(call.sent, is_peer, &Payload::peer) &&
                   std::ranges::all_of(call.expected, is_peer, &Payload::peer));
}

}  // namespace

std::string encode(const CallLogOwner& owner) { return record_of('o', owner); }
std::string encode(const Call& call) { return record_of('c', call); }
std::string encode(const Blocked& blocked) { return record_of('b', blocked); }
std::string encode(const Completion& completion) { return record_of('d', completion); }
std::string encode(const Incident& incident) { return record_of('i', incident); }

CallLogOwner decode_owner(std::string_view record) {
  Decoder::require(record.starts_with('o'));
  auto owner = Decoder{record.substr(1)}.next<CallLogOwner>();
  Decoder::require(owner.rank >= 0 && owner.rank < owner.world && owner.world <= kMostMembers);
  return owner;
}

CallEvent decode_event(std::string_view record) {
  Decoder::require(!record.empty());
  Decoder decoder{record.substr(1)};
  if (record[0] == 'c') {
    Call call = decoder.next<Call>();
    require_valid(call);
    return call;
  }
  if (record[0] == 'i') {
    auto incident = decoder.next<Incident>();
    require_valid(incident.call);
    return incident;
  }
  Decoder::require(record[0] == 'b' || record[0] == 'd');
  return record[0] == 'b' ? CallEvent(decoder.next<Blocked>()) : decoder.next<Completion>();
}

}  // namespace rankwise::failure
