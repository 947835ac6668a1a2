#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "tensor/io/safetensors.hpp"
#include "tensor/io/safetensors_header.hpp"

namespace rankwise::tensor {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian and used in place");

using nlohmann::json;

constexpr size_t kPrefix = sizeof(std::uint64_t);
constexpr std::uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
constexpr int kDeepestHeader = 3;                      // The header, a tensor, its shape.
constexpr std::uint64_t kLargestCount = std::numeric_limits<std::int64_t>::max();

// Reading a small file costs less than mapping it, and a process may hold only about 65,000 mappings.
constexpr size_t kLargestCopied = size_t{16} << 10U;

struct Contents {
  std::shared_ptr<const void> owner;
  size_t size = 0;
};

Contents copy_contents(int fd, size_t size, const std::string& what) {
  const auto buffer = std::make_shared<std::vector<std::byte>>(size);
  size_t filled = 0;
  while (filled < size) {
    const ssize_t count = ::read(fd, buffer->data() + filled, size - filled);
    if (count > 0) {
      filled += static_cast<size_t>(count);
    } else if (count == 0) {
      break;
    } else if (errno != EINTR) {
      base::throw_errno(what);
    }
  }
  return {std::shared_ptr<const void>(buffer, buffer->data()), filled};
}

Contents open_contents(const std::filesystem::path& file) {
  const std::string what = "cannot read " + file.string();
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const base::Descriptor fd(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!fd || ::fstat(fd.get(), &status) != 0) {
    base::throw_errno(what);
  }
  if (!S_ISREG(status.st_mode)) {
    throw base::Error(what + ": not a regular file");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size <= kLargestCopied) {
    return copy_contents(fd.get(), size, what);
  }
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, fd.get(), 0);
  if (address == MAP_FAILED) {
    base::throw_errno(what);
  }
  return {std::shared_ptr<void>(address, [size](void* mapping) { ::munmap(mapping, size); }), size};
}

std::vector<std::int64_t> counts_of(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) {
    throw base::Error(fmt::format("\"{}\" is missing or not a list", key));
  }
  std::vector<std::int64_t> counts;
  counts.reserve(list->size());
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<std::uint64_t>() > kLargestCount) {
      throw base::Error(fmt::format("\"{}\" must hold integers from 0 to 2^63 - 1", key));
    }
    counts.push_back(item.get<std::int64_t>());
  }
  return counts;
}

struct Placed {
  TensorView view;    ///< Without data.
  size_t offset = 0;  ///< From the end of the header.
};

Placed parse_tensor(const json& entry, size_t size) {
  const auto code = entry.find("dtype");
  if (code == entry.end() || !code->is_string()) {
    throw base::Error("\"dtype\" is missing or not a string");
  }
  TensorView view{dtype_from_code(code->get_ref<const std::string&>()), counts_of(entry, "shape"), nullptr};
  checked_bytes(view.dtype, view.shape);
  const std::vector<std::int64_t> offsets = counts_of(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw base::Error("\"data_offsets\" must be a start and an end, in that order");
  }
  if (std::cmp_greater(offsets[1], size)) {
    throw base::Error(
        fmt::format("it ends at byte {}, but the file is truncated to {} bytes of data", offsets[1], size));
  }
  if (std::cmp_not_equal(offsets[1] - offsets[0], view.bytes())) {
    throw base::Error(fmt::format("{} elements of {} need {} bytes, but it has {}", view.numel(), name_of(view.dtype),
                                  view.bytes(), offsets[1] - offsets[0]));
  }
  return {view, static_cast<size_t>(offsets[0])};
}

// This also exposes a name that is used twice: the parser keeps one entry, and the other's bytes are left over.
void require_exact_cover(const std::map<std::string, Placed>& tensors, size_t size) {
  std::vector<std::pair<size_t, size_t>> extents;
  extents.reserve(tensors.size() + 1);
  for (const auto& [name, tensor] : tensors) {
    extents.emplace_back(tensor.offset, tensor.view.bytes());
  }
  std::sort(extents.begin(), extents.end());
  extents.emplace_back(size, 0);
  size_t covered = 0;
  for (const auto& [begin, bytes] : extents) {
    if (begin < covered) {
      throw base::Error(fmt::format("two tensors overlap at byte {} of the data", begin));
    }
    if (begin > covered) {
      throw base::Error(fmt::format("bytes {}-{} of the data belong to no tensor", covered, begin - 1));
    }
    covered += bytes;
  }
}

/// `start` is the beginning of a file of `size` bytes.
size_t header_length(const void* start, size_t size) {
  if (size < kPrefix) {
    throw base::Error(fmt::format("it is truncated to {} bytes", size));
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start, kPrefix);
  if (length > kLargestHeader) {
    throw base::Error(fmt::format("its header claims {} bytes, and the format allows {}", length, kLargestHeader));
  }
  if (length > size - kPrefix) {
    throw base::Error(fmt::format("its header claims {} bytes, but the file is truncated to {}", length, size));
  }
  return length;
}

/// `size` bytes of data follow the header.
std::map<std::string, Placed> parse_header(std::string_view text, size_t size) {
  if (nests_deeper(text, kDeepestHeader)) {
    throw base::Error("its header is nested too deeply");
  }
  const json header = json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) {
    throw base::Error("its header is not a JSON object");
  }
  std::map<std::string, Placed> tensors;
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

std::map<std::string, Tensor> parse_contents(const Contents& contents) {
  const size_t length = header_length(contents.owner.get(), contents.size);
  const std::string_view text(static_cast<const char*>(contents.owner.get()) + kPrefix, length);
  const std::byte* data = static_cast<const std::byte*>(contents.owner.get()) + kPrefix + length;
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, placed] : parse_header(text, contents.size - kPrefix - length)) {
    tensors.emplace(name, Tensor{{placed.view.dtype, placed.view.shape, data + placed.offset}, contents.owner});
  }
  return tensors;
}

}  // namespace

bool nests_deeper(std::string_view text, int levels) {
  std::int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= levels; ++i) {
    const char c = text[i];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
  return depth > levels;
}

StoredTensors index_safetensors(const SharedContainer& file) {
  const size_t length = header_length(file->text(0, kPrefix).data(), file->size);
  const size_t start = kPrefix + length;
  StoredTensors tensors;
  for (const auto& [name, placed] : parse_header(file->text(kPrefix, length), file->size - start)) {
    tensors.emplace(name, whole_tensor(placed.view.dtype, placed.view.shape, file, start + placed.offset));
  }
  return tensors;
}

std::map<std::string, Tensor> map_safetensors(const std::filesystem::path& file) {
  const Contents contents = open_contents(file);
  try {
    return parse_contents(contents);
  } catch (const base::Error& error) {
    throw base::Error(fmt::format("{} is not a valid safetensors file: {}", file.string(), error.what()));
  }
}

}  // namespace rankwise::tensor
