#include "runtime/rpc/worker_directory.hpp"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/ranges.h>

#include <set>

#include "runtime/backend/backend.hpp"

namespace rankwise::runtime {
namespace {

using Texts = std::vector<std::string>;

/// A type and an index, since the name of a device type may differ between processes.
using PlainDevice = std::tuple<std::int8_t, c10::DeviceIndex>;

/// A worker's name, its functions, their signatures, and for each callee the devices that it maps to.
using WorkerInfo = std::tuple<std::string, Texts, Texts, std::map<std::string, std::vector<PlainDevice>>>;

c10::Device canonical(c10::Device device) { return device.is_cpu() ? c10::Device(c10::kCPU) : device; }

Group own_group(const Group& parent) {
  TORCH_CHECK_VALUE(parent, "Worker: the group is null");
  try {
    return subgroup(parent, Members::all(0, parent->getSize()).in_job);
  } catch (const c10::ValueError&) {
    TORCH_CHECK_VALUE(false, "Worker: the group must come from join or subgroup");
  }
}

std::vector<WorkerInfo> all_gather_infos(const Group& group, const WorkerInfo& local) {
  Payload sent;
  put(sent, local);
  return c10::fmap(all_gather(group, sent.bytes), [](const std::string& bytes) {
    Payload received{bytes};
    PayloadReader reader(received);
    return take<WorkerInfo>(reader);
  });
}

WorkerInfo info_of(const std::string& name, const std::map<std::string, Handler>& handlers,
                   const std::map<std::string, DeviceMap>& device_maps) {
  WorkerInfo info;
  auto& [worker, functions, signatures, targets] = info;
  worker = name;
  for (const auto& [function, handler] : handlers) {
    functions.push_back(function);
    signatures.push_back(handler.signature);
  }
  for (const auto& [callee, map] : device_maps) {
    for (const auto& [local, remote] : map) {
      targets[callee].emplace_back(static_cast<std::int8_t>(remote.type()), remote.index());
    }
  }
  return info;
}

std::string choices(const Texts& names) {
  return names.empty() ? "none" : fmt::format("\"{}\"", fmt::join(names, "\", \""));
}

std::string describe(const DeviceMap& map) {
  std::set<std::string> pairs;
  for (const auto& [local, remote] : map) {
    pairs.insert(local.str() + " -> " + remote.str());
  }
  return fmt::format("{{{}}}", fmt::join(pairs, ", "));
}

}  // namespace

WorkerDirectory::WorkerDirectory(const Group& parent, const std::string& name,
                                 const std::map<std::string, Handler>& handlers,
                                 const std::map<std::string, DeviceMap>& device_maps)
    : group_(own_group(parent)), members_(dynamic_cast<Backend&>(*group_).members()), maps_(size()) {
  const std::vector<WorkerInfo> infos = all_gather_infos(group_, info_of(name, handlers, device_maps));
  for (const auto& [worker, functions, signatures, targets] : infos) {
    const auto duplicate = std::ranges::find(names_, worker);
    TORCH_CHECK_VALUE(!worker.empty(), "Worker: rank ", names_.size(), " has an empty name");
    TORCH_CHECK_VALUE(duplicate == names_.end(), "Worker: ranks ", duplicate - names_.begin(), " and ", names_.size(),
                      " are both named \"", worker, "\"; give each a name of its own");
    names_.push_back(worker);
    functions_.push_back(functions);
    signatures_.push_back(signatures);
  }

  // Only this worker knows which devices it has.
  std::string first_error;
  try {
    add_device_maps(device_maps);
    for (const auto& [caller, functions, signatures, targets] : infos) {
      if (const auto targeted = targets.find(name); targeted != targets.end()) {
        for (const auto& [type, index] : targeted->second) {
          add_device(c10::Device(static_cast<c10::DeviceType>(type), index), caller);
        }
      }
    }
  } catch (const c10::Error& error) {
    first_error = error.what_without_backtrace();
  }
  for (const std::string& each : all_gather(group_, first_error)) {
    TORCH_CHECK_VALUE(each.empty(), "Worker: ", each);
  }
  // A worker may be idle for any time, and across hosts a timeout would end all traffic. PendingCalls times out calls.
  group_->setTimeout(std::chrono::years(50));
}

void WorkerDirectory::add_device_maps(const std::map<std::string, DeviceMap>& device_maps) {
  for (const auto& [callee, map] : device_maps) {
    const auto known = std::ranges::find(names_, callee);
    TORCH_CHECK_VALUE(known != names_.end(), "worker \"", name(), "\" has a device map for \"", callee,
                      "\", and there is no such worker; there are ", choices(names_));
    DeviceMap inverse;
    for (const auto& [local, remote] : map) {
      TORCH_CHECK_VALUE(inverse.emplace(canonical(remote), local).second, "the device map of worker \"", name(),
                        "\" for \"", callee, "\" is ", describe(map),
                        ", which cannot be inverted for results: two devices map to ", remote);
      add_device(local, name());
      maps_[known - names_.begin()].emplace(canonical(local), canonical(remote));
    }
  }
}

void WorkerDirectory::add_device(c10::Device device, const std::string& mapper) {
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

std::string WorkerDirectory::where(std::string_view function, int callee) const {
  return fmt::format(R"({} ("{}" from worker "{}" to worker "{}"))", members_.where("call"), function, name(),
                     names_[callee]);
}

int WorkerDirectory::rank_of(const std::string& worker) const {
  const auto found = std::ranges::find(names_, worker);
  TORCH_CHECK_VALUE(found != names_.end(), members_.where("call"), ": there is no worker \"", worker, "\"; there are ",
                    choices(names_));
  return static_cast<int>(found - names_.begin());
}

size_t WorkerDirectory::number_of(std::string_view function, std::string_view signature, int callee) const {
  const Texts& functions = functions_[callee];
  const auto found = std::lower_bound(functions.begin(), functions.end(), function);
  TORCH_CHECK_VALUE(found != functions.end() && *found == function, where(function, callee),
                    ": no such function is registered there; it has ", choices(functions));
  const size_t number = found - functions.begin();
  TORCH_CHECK_TYPE(signatures_[callee][number] == signature, where(function, callee), ": called as ", signature,
                   ", but registered as ", signatures_[callee][number]);
  return number;
}

c10::Device WorkerDirectory::to_callee(c10::Device local, std::string_view function, int callee) const {
  const DeviceMap& map = maps_[callee];
  const auto found = map.find(canonical(local));
  TORCH_CHECK_VALUE(found != map.end() || local.is_cpu(), where(function, callee), ": an argument is on ", local,
                    ", and the device map for that worker is ", describe(map),
                    "; add the device to WorkerOptions::device_maps, or move the tensor");
  return found == map.end() ? c10::Device(c10::kCPU) : found->second;
}

c10::Device WorkerDirectory::from_callee(c10::Device remote, std::string_view function, int callee) const {
  const DeviceMap& map = maps_[callee];
  const auto found = std::ranges::find(map, canonical(remote), &DeviceMap::value_type::second);
  TORCH_CHECK_VALUE(found != map.end() || remote.is_cpu(), where(function, callee), ": the result is on ", remote,
                    ", and the device map for that worker is ", describe(map),
                    "; map a device to it in WorkerOptions::device_maps, or move the tensor");
  return found == map.end() ? c10::Device(c10::kCPU) : found->first;
}

}  // namespace rankwise::runtime
