#include "runtime/rpc/roster.hpp"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "runtime/backend/backend.hpp"
#include "runtime/backend/staging.hpp"

namespace rankwise::rpc {
namespace {

using Texts = std::vector<std::string>;

/// A type and an index. The name of a device type may differ between processes.
using PlainDevice = std::tuple<std::int8_t, c10::DeviceIndex>;

/// A worker's name, its functions, their signatures, and for each callee the devices that it maps to.
using Greeting = std::tuple<std::string, Texts, Texts, std::map<std::string, std::vector<PlainDevice>>>;

c10::Device plain(c10::Device device) { return device.is_cpu() ? c10::Device(c10::kCPU) : device; }

Group own_group(const Group& parent) {
  TORCH_CHECK_VALUE(parent, "Worker: the group is null");
  std::vector<int> ranks(parent->getSize());
  std::iota(ranks.begin(), ranks.end(), 0);
  try {
    return subgroup(parent, ranks);
  } catch (const c10::ValueError&) {
    TORCH_CHECK_VALUE(false, "Worker: the group must come from join or subgroup");
  }
}

template <typename T>
std::vector<T> all_gather(const Group& group, const T& own) {
  Parcel parcel;
  put(parcel, own);
  std::vector longest{at::full({1}, std::ssize(parcel.bytes), at::kLong)};
  group->allreduce(longest, {.reduceOp = c10d::ReduceOp::MAX})->wait();
  parcel.bytes.resize(longest.front().item<std::int64_t>());

  const auto as_tensor = [](Parcel& each) {
    return comm::as_tensor(std::as_writable_bytes(std::span(each.bytes)), c10::kCPU);
  };
  std::vector<Parcel> parcels(group->getSize(), parcel);
  std::vector inputs{as_tensor(parcel)};
  std::vector<std::vector<at::Tensor>> outputs(1);
  std::ranges::transform(parcels, std::back_inserter(outputs.front()), as_tensor);
  group->allgather(outputs, inputs)->wait();

  std::vector<T> all;
  for (Parcel& each : parcels) {
    Reader reader(each);
    all.push_back(take<T>(reader));
  }
  return all;
}

Greeting greeting_of(const std::string& name, const std::map<std::string, Handler>& handlers,
                     const std::map<std::string, DeviceMap>& device_maps) {
  Greeting greeting;
  auto& [worker, functions, signatures, targets] = greeting;
  worker = name;
  for (const auto& [function, handler] : handlers) {
    functions.push_back(function);
    signatures.push_back(handler.signature);
  }
  for (const auto& [callee, map] : device_maps) {
    for (const auto& [own, theirs] : map) {
      targets[callee].emplace_back(static_cast<std::int8_t>(theirs.type()), theirs.index());
    }
  }
  return greeting;
}

std::string choices(const Texts& names) {
  return names.empty() ? "none" : fmt::format("\"{}\"", fmt::join(names, "\", \""));
}

std::string describe(const DeviceMap& map) {
  std::set<std::string> pairs;
  for (const auto& [own, theirs] : map) {
    pairs.insert(own.str() + " -> " + theirs.str());
  }
  return fmt::format("{{{}}}", fmt::join(pairs, ", "));
}

}  // namespace

Roster::Roster(const Group& parent, const std::string& name, const std::map<std::string, Handler>& handlers,
               const std::map<std::string, DeviceMap>& device_maps)
    : group_(own_group(parent)), members_(dynamic_cast<comm::Backend&>(*group_).members()), maps_(size()) {
  const std::vector<Greeting> greetings = all_gather(group_, greeting_of(name, handlers, device_maps));
  for (const auto& [worker, functions, signatures, targets] : greetings) {
    const auto namesake = std::ranges::find(names_, worker);
    TORCH_CHECK_VALUE(!worker.empty(), "Worker: rank ", names_.size(), " has an empty name");
    TORCH_CHECK_VALUE(namesake == names_.end(), "Worker: ranks ", namesake - names_.begin(), " and ", names_.size(),
                      " are both named \"", worker, "\"; give each a name of its own");
    names_.push_back(worker);
    functions_.push_back(functions);
    signatures_.push_back(signatures);
  }

  // Only this worker knows which devices it has.
  std::string error;
  try {
    adopt(device_maps);
    for (const auto& [caller, functions, signatures, targets] : greetings) {
      if (const auto mine = targets.find(name); mine != targets.end()) {
        for (const auto& [type, index] : mine->second) {
          use(c10::Device(static_cast<c10::DeviceType>(type), index), caller);
        }
      }
    }
  } catch (const c10::Error& error) {
    error = error.what_without_backtrace();
  }
  for (const std::string& each : all_gather(group_, error)) {
    TORCH_CHECK_VALUE(each.empty(), "Worker: ", each);
  }
  // A worker may be idle for any time, and across hosts a timeout would end all traffic. Calls keep their own time.
  group_->setTimeout(std::chrono::years(50));
}

void Roster::adopt(const std::map<std::string, DeviceMap>& device_maps) {
  for (const auto& [callee, map] : device_maps) {
    const auto known = std::ranges::find(names_, callee);
    TORCH_CHECK_VALUE(known != names_.end(), "worker \"", name(), "\" has a device map for \"", callee,
                      "\", and there is no such worker; there are ", choices(names_));
    DeviceMap inverse;
    for (const auto& [own, theirs] : map) {
      TORCH_CHECK_VALUE(inverse.emplace(plain(theirs), own).second, "the device map of worker \"", name(), "\" for \"",
                        callee, "\" is ", describe(map), ", which cannot be inverted for results: two devices map to ",
                        theirs);
      use(own, name());
      maps_[known - names_.begin()].emplace(plain(own), plain(theirs));
    }
  }
}

void Roster::use(c10::Device device, const std::string& mapper) {
  if (device.is_cpu() || std::ranges::count(devices_, device) > 0) {
    return;
  }
  const std::string where =
      fmt::format(R"(a device map of worker "{}" names {} on worker "{}")", mapper, device.str(), name());
  TORCH_CHECK_VALUE(device.has_index(), where, "; give the device an index");
  const bool has_streams = !device.is_meta() && c10::impl::hasDeviceGuardImpl(device.type());
  const int count =
      has_streams ? static_cast<std::uint8_t>(c10::impl::getDeviceGuardImpl(device.type())->deviceCount()) : 0;
  TORCH_CHECK_VALUE(device.index() < count, where, ", which has ", count, " devices of that type");
  TORCH_CHECK_VALUE(devices_.empty() || devices_.front().type() == device.type(), where, ", which also uses ",
                    devices_.front(), "; a worker can use one type of accelerator");
  devices_.push_back(device);
}

std::string Roster::where(std::string_view function, int callee) const {
  return fmt::format(R"({} ("{}" from worker "{}" to worker "{}"))", members_.where("call"), function, name(),
                     names_[callee]);
}

int Roster::rank_of(const std::string& worker) const {
  const auto found = std::ranges::find(names_, worker);
  TORCH_CHECK_VALUE(found != names_.end(), members_.where("call"), ": there is no worker \"", worker, "\"; there are ",
                    choices(names_));
  return static_cast<int>(found - names_.begin());
}

size_t Roster::number_of(std::string_view function, std::string_view signature, int callee) const {
  const Texts& functions = functions_[callee];
  const auto found = std::lower_bound(functions.begin(), functions.end(), function);
  TORCH_CHECK_VALUE(found != functions.end() && *found == function, where(function, callee),
                    ": no such function is registered there; it has ", choices(functions));
  const size_t number = found - functions.begin();
  TORCH_CHECK_TYPE(signatures_[callee][number] == signature, where(function, callee), ": called as ", signature,
                   ", but registered as ", signatures_[callee][number]);
  return number;
}

c10::Device Roster::to_callee(c10::Device own, std::string_view function, int callee) const {
  const DeviceMap& map = maps_[callee];
  const auto found = map.find(plain(own));
  TORCH_CHECK_VALUE(found != map.end() || own.is_cpu(), where(function, callee), ": an argument is on ", own,
                    ", and the device map for that worker is ", describe(map),
                    "; add the device to WorkerOptions::device_maps, or move the tensor");
  return found == map.end() ? c10::Device(c10::kCPU) : found->second;
}

c10::Device Roster::from_callee(c10::Device theirs, std::string_view function, int callee) const {
  const DeviceMap& map = maps_[callee];
  const auto found = std::ranges::find(map, plain(theirs), &DeviceMap::value_type::second);
  TORCH_CHECK_VALUE(found != map.end() || theirs.is_cpu(), where(function, callee), ": the result is on ", theirs,
                    ", and the device map for that worker is ", describe(map),
                    "; map a device to it in WorkerOptions::device_maps, or move the tensor");
  return found == map.end() ? c10::Device(c10::kCPU) : found->first;
}

}  // namespace rankwise::rpc
