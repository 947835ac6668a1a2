#include <fcntl.h>
#include <fmt/format.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "tensor/descriptor.hpp"
#include "tensor/error.hpp"
#include "tensor/safetensors.hpp"

namespace rankwise {
namespace {

constexpr size_t kAlignment = 64;

// Up to this size, copying the data behind the header costs less than a second system call.
constexpr size_t kLargestJoined = size_t{16} << 10U;

/// A file that is removed unless it is published under its final name.
class Draft {
 public:
  Draft(const std::filesystem::path& folder, std::string what) : what_(std::move(what)) {
    // Process ids repeat across hosts and containers, and a generator's state would be shared by forks.
    std::array<std::uint64_t, 2> random{};
    if (::getentropy(random.data(), sizeof(random)) != 0) {
      throw_errno(what_);
    }
    path_ = folder / fmt::format(".{:016x}{:016x}.tmp", random[0], random[1]);
    fd_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd_ < 0) {
      throw_errno(what_);
    }
  }
  Draft(const Draft&) = delete;
  Draft(Draft&&) = delete;
  Draft& operator=(const Draft&) = delete;
  Draft& operator=(Draft&&) = delete;
  ~Draft() {
    if (fd_ >= 0) {
      ::close(fd_);
    }
    if (!path_.empty()) {
      ::unlink(path_.c_str());
    }
  }

  void append(std::string_view bytes) const { write_all(fd_, bytes, what_); }

  void publish(const std::filesystem::path& file) {
    // A network file system may report a full disk only on close.
    if (::close(std::exchange(fd_, -1)) != 0 || std::rename(path_.c_str(), file.c_str()) != 0) {
      throw_errno(what_);
    }
    path_.clear();
  }

 private:
  std::string what_;
  std::filesystem::path path_;
  int fd_ = -1;
};

std::string header_for(const std::string& name, const TensorView& tensor) {
  using nlohmann::json;
  std::string header(sizeof(std::uint64_t), '\0');
  header += fmt::format(R"({{{}:{{"dtype":"{}","shape":{},"data_offsets":[0,{}]}}}})",
                        json(name).dump(-1, ' ', false, json::error_handler_t::replace), code_of(tensor.dtype),
                        json(tensor.shape).dump(), tensor.bytes());
  header.resize((header.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const std::uint64_t length = header.size() - sizeof(std::uint64_t);
  std::memcpy(header.data(), &length, sizeof(length));
  return header;
}

}  // namespace

void write_safetensors(const std::filesystem::path& file, const std::string& name, const TensorView& tensor) {
  const std::string what = "cannot write " + file.string();
  if (name == "__metadata__") {
    throw Error(what + ": the format reserves the name __metadata__");
  }
  std::string header = header_for(name, tensor);
  const std::string_view data(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
  Draft draft(file.parent_path(), what);
  if (data.size() <= kLargestJoined) {
    draft.append(header.append(data));
  } else {
    draft.append(header);
    draft.append(data);
  }
  draft.publish(file);
}

}  // namespace rankwise
