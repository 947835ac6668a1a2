#include "tensor/io/safetensors.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "tensor/io/untrusted_input.hpp"

namespace rankwise::tensor {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian and used in place");

using nlohmann::json;

constexpr size_t kPrefixBytes = sizeof(std::uint64_t);
constexpr std::uint64_t kMaxJsonBytes = 100'000'000;  // The format's own limit.
constexpr int kMaxHeaderDepth = 3;                    // The header, a tensor, its shape.
constexpr std::uint64_t kMaxCount = std::numeric_limits<std::int64_t>::max();

// Reading a small file costs less than mapping it, and a process may hold only about 65,000 mappings.
constexpr size_t kMaxCopiedBytes = size_t{16} << 10U;

constexpr size_t kAlignment = 64;  // Of the data in a file that is written.

// Up to this size, copying the data behind the header costs less than a second system call.
constexpr size_t kMaxJoinedBytes = size_t{16} << 10U;

/// The file's bytes, mapped or copied, and their number.
std::pair<std::shared_ptr<const void>, size_t> open_contents(const std::filesystem::path& file) {
  struct stat status = {};
  const base::Descriptor fd = open_regular(file, status);
  const auto size = static_cast<size_t>(status.st_size);
  if (size <= kMaxCopiedBytes) {
    const auto buffer = std::make_shared<std::vector<std::byte>>(size);
    return {std::shared_ptr<const void>(buffer, buffer->data()), read_up_to(fd, 0, size, buffer->data(), file)};
  }
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, fd.get(), 0);
  if (address == MAP_FAILED) {
    base::throw_errno("cannot read " + file.string());
  }
  return {std::shared_ptr<void>(address, [size](void* mapping) { ::munmap(mapping, size); }), size};
}

std::vector<std::int64_t> counts_of(const json& entry, const char* key) {
  const auto list = entry.find(key);
  reject_if(list == entry.end() || !list->is_array(), "\"{}\" is missing or not a list", key);
  std::vector<std::int64_t> counts;
  counts.reserve(list->size());
  for (const json& item : *list) {
    reject_if(!item.is_number_unsigned() || item.get<std::uint64_t>() > kMaxCount,
              "\"{}\" must hold integers from 0 to 2^63 - 1", key);
    counts.push_back(item.get<std::int64_t>());
  }
  return counts;
}

struct HeaderEntry {
  TensorView view;    ///< Without data.
  size_t offset = 0;  ///< From the end of the header.
};

// Values of four or six bits are read as the bytes that hold them, by rows if each row ends with a byte.
TensorView stored_view(const std::string& code, Shape shape) {
  const std::int64_t bits = code == "F4" ? 4 : (code == "F6_E2M3" || code == "F6_E3M2" ? 6 : 0);
  if (bits == 0) {
    return {dtype_from_code(code), std::move(shape), nullptr};
  }
  checked_bytes(DType::kI64, shape);
  if (shape.empty() || shape.back() * bits % 8 != 0) {
    shape = {numel_of(shape)};
  }
  reject_if(shape.back() * bits % 8 != 0, "{} elements of {} do not fill whole bytes", shape.back(), code);
  shape.back() = shape.back() * bits / 8;
  return {DType::kU8, std::move(shape), nullptr};
}

HeaderEntry parse_tensor(const json& entry, size_t size) {
  const auto code = entry.find("dtype");
  reject_if(code == entry.end() || !code->is_string(), "\"dtype\" is missing or not a string");
  const TensorView view = stored_view(code->get_ref<const std::string&>(), counts_of(entry, "shape"));
  checked_bytes(view.dtype, view.shape);
  const std::vector<std::int64_t> offsets = counts_of(entry, "data_offsets");
  reject_if(offsets.size() != 2 || offsets[0] > offsets[1],
            "\"data_offsets\" must be a start and an end, in that order");
  reject_if(std::cmp_greater(offsets[1], size), "it ends at byte {}, but the file is truncated to {} bytes of data",
            offsets[1], size);
  reject_if(std::cmp_not_equal(offsets[1] - offsets[0], view.bytes()), "{} elements of {} need {} bytes, but it has {}",
            view.numel(), name_of(view.dtype), view.bytes(), offsets[1] - offsets[0]);
  return {view, static_cast<size_t>(offsets[0])};
}

// Also catches a name that is used twice: the JSON parser keeps one entry, which leaves the other's bytes unclaimed.
void require_exact_cover(const std::map<std::string, HeaderEntry>& tensors, size_t size) {
  std::vector<std::pair<size_t, size_t>> extents;
  extents.reserve(tensors.size() + 1);
  for (const auto& [name, tensor] : tensors) {
    extents.emplace_back(tensor.offset, tensor.view.bytes());
  }
  std::sort(extents.begin(), extents.end());
  extents.emplace_back(size, 0);
  size_t covered = 0;
  for (const auto& [begin, bytes] : extents) {
    reject_if(begin < covered, "two tensors overlap at byte {} of the data", begin);
    reject_if(begin > covered, "bytes {}-{} of the data belong to no tensor", covered, begin - 1);
    covered += bytes;
  }
}

/// `start` is the beginning of a file of `size` bytes.
size_t header_length(const void* start, size_t size) {
  reject_if(size < kPrefixBytes, "it is truncated to {} bytes", size);
  std::uint64_t length = 0;
  std::memcpy(&length, start, kPrefixBytes);
  reject_if(length > kMaxJsonBytes, "its header claims {} bytes, and the format allows {}", length, kMaxJsonBytes);
  reject_if(length > size - kPrefixBytes, "its header claims {} bytes, but the file is truncated to {}", length, size);
  return length;
}

/// `size` is the number of data bytes after the header.
std::map<std::string, HeaderEntry> parse_header(std::string_view text, size_t size) {
  reject_if(nests_deeper(text, kMaxHeaderDepth), "its header is nested too deeply");
  const json header = json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
  reject_if(!header.is_object(), "its header is not a JSON object");
  std::map<std::string, HeaderEntry> tensors;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") {
      continue;
    }
    try {
      tensors.emplace(name, parse_tensor(entry, size));
    } catch (const base::Error& error) {
      throw base::Error(fmt::format("tensor {}: {}", in_quotes(name), error.what()));
    }
  }
  require_exact_cover(tensors, size);
  return tensors;
}

}  // namespace

StoredTensors index_safetensors(const SharedFile& file) {
  const size_t length = header_length(file->read_string(0, kPrefixBytes).data(), file->size);
  const size_t start = kPrefixBytes + length;
  StoredTensors tensors;
  for (const auto& [name, entry] : parse_header(file->read_string(kPrefixBytes, length), file->size - start)) {
    tensors.emplace(name, whole_tensor(entry.view.dtype, entry.view.shape, file, start + entry.offset));
  }
  return tensors;
}

std::map<std::string, Tensor> map_safetensors(const std::filesystem::path& file) {
  const auto [owner, size] = open_contents(file);
  try {
    const size_t length = header_length(owner.get(), size);
    const std::string_view text(static_cast<const char*>(owner.get()) + kPrefixBytes, length);
    const std::byte* data = static_cast<const std::byte*>(owner.get()) + kPrefixBytes + length;
    std::map<std::string, Tensor> tensors;
    for (const auto& [name, entry] : parse_header(text, size - kPrefixBytes - length)) {
      tensors.emplace(name, Tensor{{entry.view.dtype, entry.view.shape, data + entry.offset}, owner});
    }
    return tensors;
  } catch (const base::Error& error) {
    throw base::Error(fmt::format("{} is not a valid safetensors file: {}", file.string(), error.what()));
  }
}

std::string safetensors_header(std::span<const std::pair<std::string, TensorView>> tensors) {
  std::string header = std::string(sizeof(std::uint64_t), '\0') + "{";
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header += fmt::format(R"({}{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", header.back() == '{' ? "" : ",",
                          json(name).dump(-1, ' ', false, json::error_handler_t::replace), code_of(tensor.dtype),
                          json(tensor.shape).dump(), offset, offset + tensor.bytes());
    offset += tensor.bytes();
  }
  header += '}';
  header.resize((header.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const std::uint64_t length = header.size() - sizeof(std::uint64_t);
  std::memcpy(header.data(), &length, sizeof(length));
  return header;
}

void write_safetensors(const std::filesystem::path& file, const std::string& name, const TensorView& tensor) {
  reject_if(name == "__metadata__", "cannot write {}: the format reserves the name __metadata__", file.native());
  const std::pair entry(name, tensor);
  std::string header = safetensors_header({&entry, 1});
  const std::string_view data(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
  base::AtomicFile output(file);
  if (data.size() <= kMaxJoinedBytes) {
    output.append(header.append(data));
  } else {
    output.append(header);
    output.append(data);
  }
  output.publish();
}

}  // namespace rankwise::tensor
