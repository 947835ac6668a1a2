#include <fmt/format.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/atomic_file.hpp"
#include "base/error.hpp"
#include "tensor/io/safetensors.hpp"

namespace rankwise::tensor {
namespace {

constexpr size_t kAlignment = 64;

// Up to this size, copying the data behind the header costs less than a second system call.
constexpr size_t kMaxJoinedBytes = size_t{16} << 10U;

}  // namespace

std::string safetensors_header(std::span<const std::pair<std::string, TensorView>> tensors) {
  using nlohmann::json;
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
  if (name == "__metadata__") {
    throw base::Error("cannot write " + file.string() + ": the format reserves the name __metadata__");
  }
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
