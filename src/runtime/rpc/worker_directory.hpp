#pragma once

#include "rankwise/rpc.hpp"
#include "runtime/backend/shm/call.hpp"
#include "runtime/rpc/streams.hpp"

namespace rankwise::runtime {

/// The names, functions and devices that the workers exchange at the start. Immutable, and so thread-safe.
class WorkerDirectory {
 public:
  /// Every rank of `parent` must call it. If one of them has a bad name or device map, all throw c10::ValueError.
  WorkerDirectory(const Group& parent, const std::string& name, const std::map<std::string, Handler>& handlers,
                  const std::map<std::string, DeviceMap>& device_maps);

  /// The workers' private group, in which nothing times out.
  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] int rank() const { return group_->getRank(); }
  [[nodiscard]] int size() const { return group_->getSize(); }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] const std::string& name() const { return names_[rank()]; }

  /// This worker's accelerators that some worker's map names.
  [[nodiscard]] const Devices& devices() const { return devices_; }

  /// For errors, which name ranks as the backend does, so that `rankwise run` can read them.
  [[nodiscard]] const Members& members() const { return members_; }

  [[nodiscard]] std::string where(std::string_view function, int callee) const;

  // The next four throw c10::ValueError or c10::TypeError, with the valid choices.
  [[nodiscard]] int rank_of(const std::string& worker) const;
  /// Functions are numbered in the order of their names.
  [[nodiscard]] size_t number_of(std::string_view function, std::string_view signature, int callee) const;
  [[nodiscard]] c10::Device to_callee(c10::Device local, std::string_view function, int callee) const;
  [[nodiscard]] c10::Device from_callee(c10::Device remote, std::string_view function, int callee) const;

  /// Whether results from the callee can end up on an accelerator.
  [[nodiscard]] bool has_map(int callee) const { return !maps_[callee].empty(); }

 private:
  void add_device_maps(const std::map<std::string, DeviceMap>& device_maps);
  void add_device(c10::Device device, const std::string& mapper);

  Group group_;
  Members members_;
  std::vector<std::string> names_;
  std::vector<std::vector<std::string>> functions_;
  std::vector<std::vector<std::string>> signatures_;
  std::vector<DeviceMap> maps_;
  Devices devices_;
};

}  // namespace rankwise::runtime
