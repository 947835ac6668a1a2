#include "check/trace/store.hpp"

#include <fmt/format.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "base/error.hpp"

namespace rankwise::check {
namespace {

constexpr const char* kTensorName = "tensor";

std::filesystem::path file_in(const std::filesystem::path& trace, const std::string& hash) {
  return trace / "tensors" / (hash + ".safetensors");
}

}  // namespace

std::string hash_of(const tensor::TensorView& tensor) {
  const auto seed = XXH3_64bits_withSeed(tensor.shape.data(), tensor.shape.size() * sizeof(std::int64_t),
                                         static_cast<XXH64_hash_t>(tensor.dtype));
  const auto hash = XXH3_128bits_withSeed(tensor.data, tensor.bytes(), seed);
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::filesystem::path TensorStore::file_of(const std::string& hash) const { return file_in(trace_, hash); }

bool TensorStore::has(const std::string& hash) const {
  const auto file = file_of(hash);
  return ::access(file.c_str(), F_OK) == 0 || std::ranges::any_of(neighbours_, [&](const auto& neighbour) {
           return ::link(file_in(neighbour, hash).c_str(), file.c_str()) == 0 || errno == EEXIST;
         });
}

void TensorStore::add(const std::string& hash, const tensor::TensorView& tensor) const {
  if (!has(hash)) {
    tensor::write_safetensors(file_of(hash), kTensorName, tensor);
  }
}

tensor::Tensor TensorStore::open(const std::string& hash) const { return open_stored_tensor(file_of(hash)); }

tensor::Tensor open_stored_tensor(const std::filesystem::path& file) {
  auto tensors = tensor::map_safetensors(file);
  const auto found = tensors.find(kTensorName);
  if (found == tensors.end()) {
    throw base::Error(file.string() + " holds no tensor named '" + kTensorName + "'");
  }
  return std::move(found->second);
}

}  // namespace rankwise::check
