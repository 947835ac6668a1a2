#include "base/atomic_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <utility>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace rankwise::base {

AtomicFile::AtomicFile(std::filesystem::path file, bool durable)
    : file_(std::move(file)),
      folder_(file_.has_parent_path() ? file_.parent_path() : "."),
      what_("cannot write " + file_.string()),
      durable_(durable) {
  // Process ids repeat across hosts and containers, and a generator's state would be shared by forks.
  std::array<std::uint64_t, 2> random{};
  if (::getentropy(random.data(), sizeof(random)) != 0) {
    throw_errno(what_);
  }
  temporary_ = folder_ / fmt::format(".{:016x}{:016x}.tmp", random[0], random[1]);
  if (durable && ::access("/proc/self/fd", X_OK) == 0) {
    fd_ = ::open(folder_.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  }
  if (fd_ < 0) {
    fd_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    named_ = true;
  }
  if (fd_ < 0) {
    throw_errno(what_);
  }
}

AtomicFile::~AtomicFile() {
  if (fd_ >= 0) {
    ::close(fd_);
  }
  if (named_) {
    ::unlink(temporary_.c_str());
  }
}

void AtomicFile::append(std::string_view bytes) const { write_all(fd_, bytes, what_); }

void AtomicFile::publish() {
  if (durable_ && ::fsync(fd_) != 0) {
    throw_errno(what_);
  }
  if (!named_ && ::linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", fd_).c_str(), AT_FDCWD, temporary_.c_str(),
                          AT_SYMLINK_FOLLOW) != 0) {
    throw_errno(what_);
  }
  named_ = true;
  // A network file system may report a full disk only on close.
  if (::close(std::exchange(fd_, -1)) != 0 || std::rename(temporary_.c_str(), file_.c_str()) != 0) {
    throw_errno(what_);
  }
  named_ = false;
  if (durable_) {
    // Some file systems cannot sync a folder. That is no error: either the old or the new file is complete.
    const Descriptor folder(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    ::fsync(folder.get());
  }
}

}  // namespace rankwise::base
