#include "tensor/io/input_file.hpp"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "base/host.hpp"
#include "tensor/io/untrusted_input.hpp"

namespace rankwise::tensor {
namespace {

auto version_of(const struct stat& status) {
  return std::make_tuple(status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

base::Descriptor open_regular(const std::filesystem::path& path, struct stat& status) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  base::Descriptor fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd || ::fstat(fd.get(), &status) != 0) {
    base::throw_errno("cannot read " + path.string());
  }
  reject_if(!S_ISREG(status.st_mode), "cannot read {}: not a regular file", path.native());
  return fd;
}

size_t read_up_to(const base::Descriptor& fd, std::int64_t offset, size_t count, void* out, const std::string& name) {
  size_t filled = 0;
  while (filled < count) {
    const ssize_t got =
        ::pread(fd.get(), static_cast<char*>(out) + filled, count - filled, offset + static_cast<off_t>(filled));
    if (got > 0) {
      filled += static_cast<size_t>(got);
    } else if (got == 0) {
      break;
    } else if (errno != EINTR) {
      base::throw_errno("cannot read " + name);
    }
  }
  return filled;
}

void InputFile::read(const base::Descriptor& fd, std::int64_t offset, size_t count, void* out) const {
  reject_if(read_up_to(fd, offset, count, out, name) < count, "{} was truncated while it was being read", name);
}

std::string InputFile::read_string(std::int64_t offset, std::int64_t limit) const {
  std::string bytes(static_cast<size_t>(std::clamp<std::int64_t>(size - offset, 0, limit)), '\0');
  read(open(), offset, bytes.size(), bytes.data());
  return bytes;
}

SharedFile input_file(const std::filesystem::path& path) {
  struct stat first = {};
  open_regular(path, first);
  const auto reopen = [path, version = version_of(first)] {
    struct stat now = {};
    base::Descriptor fd = open_regular(path, now);
    reject_if(version_of(now) != version, "{} changed while it was being read; wait until it has been written",
              path.native());
    return fd;
  };
  return std::make_shared<InputFile>(InputFile{path.string(), first.st_size, reopen});
}

SharedFile input_file(base::Descriptor fd, const std::string& name) {
  struct stat status = {};
  if (::fstat(fd.get(), &status) != 0) {
    base::throw_errno("cannot read " + name);
  }
  const auto duplicate = [name, held = std::make_shared<base::Descriptor>(std::move(fd))] {
    base::Descriptor copy(::fcntl(held->get(), F_DUPFD_CLOEXEC, 0));
    if (!copy) {
      base::throw_errno("cannot read " + name);
    }
    return copy;
  };
  return std::make_shared<InputFile>(InputFile{name, status.st_size, duplicate});
}

base::Descriptor temporary_file(std::int64_t size) {
  const std::string variable = base::variable("TMPDIR");
  const std::string folder = variable.empty() ? "/tmp" : variable;
  std::string name = folder + "/rankwise-XXXXXX";
  base::Descriptor fd(::mkostemp(name.data(), O_CLOEXEC));
  struct statvfs disk = {};
  if (!fd || ::unlink(name.c_str()) != 0 || ::fstatvfs(fd.get(), &disk) != 0) {
    base::throw_errno("cannot create a temporary file in " + folder + " (set TMPDIR)");
  }
  const std::uint64_t free = disk.f_bavail * disk.f_frsize;
  reject_if(std::cmp_less(free, size), "{} bytes are needed in {}, which has {} free (set TMPDIR)", size, folder, free);
  return fd;
}

}  // namespace rankwise::tensor
