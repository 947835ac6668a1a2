#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <map>
#include <span>

// The tensors that an operator takes or returns, and their storages.
namespace rankwise::tensor {

/// Whether `tensor` has dense values in a storage of its own, and is no wrapper of another.
inline bool has_own_storage(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.defined() && !tensor.key_set().has_any(kWrappers) && tensor.layout() == at::kStrided &&
         !tensor.is_meta() && !tensor.is_nested() && tensor.has_storage();
}

inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

/// The tensors among `values`, and in the lists among them.
inline std::vector<at::Tensor> tensors_among(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      tensors.push_back(value.toTensor());
    } else if (value.isList()) {
      std::ranges::copy(tensors_among({value.toListRef().data(), value.toListRef().size()}),
                        std::back_inserter(tensors));
    }
  }
  return tensors;
}

/// A value for each of some storages, which it does not keep alive.
template <typename Value>
class ByStorage {
 public:
  /// Null if `tensor` has no storage of its own, or that has no value.
  [[nodiscard]] Value* find(const at::Tensor& tensor) {
    const auto found = has_own_storage(tensor) ? entries_.find(storage_of(tensor)) : entries_.end();
    return found == entries_.end() ? nullptr : &found->second.value;
  }

  Value& operator[](const at::Tensor& tensor) {
    if (entries_.size() >= purge_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.owner.expired(); });
      purge_at_ = (2 * entries_.size()) + 1;
    }
    return entries_.try_emplace(storage_of(tensor), Entry{tensor.storage().getWeakStorageImpl(), {}})
        .first->second.value;
  }

  void erase(const at::Tensor& tensor) { entries_.erase(storage_of(tensor)); }
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> owner;  ///< Keeps the map's key, an address, from being reused.
    Value value;
  };
  std::map<const c10::StorageImpl*, Entry> entries_;
  size_t purge_at_ = 1;
};

}  // namespace rankwise::tensor
