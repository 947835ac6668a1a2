#include "failure/collectives/watch/weak_tensor.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>

#include "failure/collectives/watch/watch.hpp"
#include "tensor/strided.hpp"

namespace rankwise::failure {
namespace {

// On the host a piece stays in the cache between its readers. From an accelerator each piece costs a round trip.
constexpr std::int64_t kHostPieceBytes = std::int64_t{128} << 10U;
constexpr std::int64_t kDevicePieceBytes = std::int64_t{16} << 20U;

// Unlike data(), this does not throw for a storage that forbids access.
const void* base_of(c10::StorageImpl& storage) { return storage._mutable_data_ptr_no_checks().get(); }

/// The largest box of at most `limit` elements that continues the row-major order from `origin`.
tensor::Shape extent_from(const tensor::Shape& origin, const tensor::Shape& shape, std::int64_t limit) {
  tensor::Shape extent(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 0; limit /= shape[i]) {
    extent[i] = std::min(shape[i] - origin[i], limit);
    if (extent[i] < shape[i]) {
      break;
    }
  }
  return extent;
}

std::atomic<bool> is_any_capture_open = false;

// Older versions of PyTorch cannot ask a stream.
template <typename Stream>
bool records_graph(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  }
  return is_any_capture_open;
}

}  // namespace

void note_capture(bool is_open) { is_any_capture_open = is_open; }

bool is_plain(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet kIndirect({c10::DispatchKey::ZeroTensor, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::Python, c10::DispatchKey::FuncTorchGradWrapper,
                                           c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched});
  return tensor.defined() && !tensor.key_set().has_any(kIndirect) && tensor.has_storage() && !tensor.is_meta() &&
         tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

tensor::MemoryRegion memory_region_of(const at::TensorBase& tensor) {
  const auto base = reinterpret_cast<std::intptr_t>(base_of(*tensor.storage().unsafeGetStorageImpl()));
  const std::int64_t width = tensor.element_size();
  return {base + (tensor.storage_offset() * width), tensor.sizes(), tensor.strides(), width};
}

bool is_capturing(c10::Device device) {
  try {
    return !device.is_cpu() && records_graph(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  } catch (const c10::Error&) {
    return false;  // A device without graphs may not implement the query.
  }
}

WeakTensor::WeakTensor(const at::TensorBase& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()),
      base_(base_of(*tensor.storage().unsafeGetStorageImpl())),
      offset_(tensor.storage_offset()),
      shape_(tensor.is_contiguous() ? tensor::Shape{tensor.numel()} : tensor.sizes().vec()),
      strides_(tensor.is_contiguous() ? tensor::Shape{1} : tensor.strides().vec()),
      type_(tensor.scalar_type()),
      device_(tensor.device()),
      memory_region_(memory_region_of(tensor)) {}

bool WeakTensor::is_in_place() const {
  c10::StorageImpl& storage = *storage_._unsafe_get_target();
  return !storage_.expired() && base_of(storage) == base_ &&
         memory_region_.end() <= reinterpret_cast<std::intptr_t>(base_) + static_cast<std::int64_t>(storage.nbytes());
}

void WeakTensor::copy(const c10::Storage& storage, std::int64_t offset, const tensor::Shape& extent,
                      std::byte* to) const {
  // The program's dispatch modes and transforms must not see these operators.
  const c10::impl::ForceDispatchKeyGuard bare(c10::default_included_set, c10::default_excluded_set);
  const RaceDetectionPause pause;
  const at::TensorOptions options = at::TensorOptions().dtype(type_);
  const at::Tensor piece = at::empty({0}, options.device(device_)).set_(storage, offset, extent, strides_);
  at::from_blob(to, extent, options.device(at::kCPU)).copy_(piece);
}

bool WeakTensor::read(std::int64_t first, std::int64_t count, const Reader& reader) const {
  if (count == 0) {
    return true;
  }
  const c10::Storage storage(pin());
  if (!storage || !is_in_place() || first < 0 || count < 0 || first + count > tensor::numel_of(shape_) ||
      is_capturing(device_)) {
    return false;
  }
  const auto size = static_cast<std::int64_t>(width());
  const std::int64_t most = std::min(count, (device_.is_cpu() ? kHostPieceBytes : kDevicePieceBytes) / size);
  const bool is_direct = device_.is_cpu() && strides_ == tensor::Shape{1};
  const auto scratch = is_direct ? nullptr : std::make_unique_for_overwrite<std::byte[]>(most * size);
  for (const std::int64_t end = first + count; first < end;) {
    const tensor::Shape origin = tensor::unravel(first, shape_);
    const tensor::Shape extent = extent_from(origin, shape_, std::min(most, end - first));
    const std::int64_t offset = std::inner_product(origin.begin(), origin.end(), strides_.begin(), offset_);
    const std::byte* data = static_cast<const std::byte*>(base_) + (offset * size);
    if (!device_.is_cpu()) {
      copy(storage, offset, extent, scratch.get());
    } else if (!is_direct) {
      tensor::copy_strided(extent, width(), data, strides_, scratch.get(), tensor::row_major_strides(extent));
    }
    reader(is_direct ? data : scratch.get(), tensor::numel_of(extent));
    first += tensor::numel_of(extent);
  }
  return true;
}

}  // namespace rankwise::failure
