#include "tensor/io/container.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <tuple>

namespace rankwise::tensor {
namespace {

namespace fs = std::filesystem;

base::Descriptor open_regular(const fs::path& path, struct stat& status) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  base::Descriptor fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd || ::fstat(fd.get(), &status) != 0) {
    base::throw_errno("cannot read " + path.string());
  }
  if (!S_ISREG(status.st_mode)) {
    throw base::Error("cannot read " + path.string() + ": not a regular file");
  }
  return fd;
}

auto version_of(const struct stat& status) {
  return std::make_tuple(status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

void Container::read(const base::Descriptor& fd, std::int64_t offset, size_t count, void* out) const {
  for (size_t filled = 0; filled < count;) {
    const ssize_t got =
        ::pread(fd.get(), static_cast<char*>(out) + filled, count - filled, offset + static_cast<off_t>(filled));
    if (got > 0) {
      filled += static_cast<size_t>(got);
    } else if (got == 0) {
      throw base::Error(name + " was truncated while it was being read");
    } else if (errno != EINTR) {
      base::throw_errno("cannot read " + name);
    }
  }
}

std::string Container::text(std::int64_t offset, std::int64_t most) const {
  std::string bytes(static_cast<size_t>(std::clamp<std::int64_t>(size - offset, 0, most)), '\0');
  read(open(), offset, bytes.size(), bytes.data());
  return bytes;
}

SharedContainer file_container(const fs::path& path) {
  struct stat first = {};
  open_regular(path, first);
  const auto reopen = [path, version = version_of(first)] {
    struct stat now = {};
    base::Descriptor fd = open_regular(path, now);
    if (version_of(now) != version) {
      throw base::Error(path.string() + " changed while it was being read; wait until it has been written");
    }
    return fd;
  };
  return std::make_shared<Container>(Container{path.string(), first.st_size, reopen});
}

SharedContainer descriptor_container(base::Descriptor fd, const std::string& name) {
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
  return std::make_shared<Container>(Container{name, status.st_size, duplicate});
}

base::Descriptor temporary_file(std::int64_t size) {
  const char* variable = std::getenv("TMPDIR");
  const std::string folder = variable == nullptr || *variable == '\0' ? "/tmp" : variable;
  std::string name = folder + "/rankwise-XXXXXX";
  base::Descriptor fd(::mkostemp(name.data(), O_CLOEXEC));
  struct statvfs disk = {};
  if (!fd || ::unlink(name.c_str()) != 0 || ::fstatvfs(fd.get(), &disk) != 0) {
    base::throw_errno("cannot create a temporary file in " + folder + " (set TMPDIR)");
  }
  if (const std::uint64_t free = disk.f_bavail * disk.f_frsize; std::cmp_less(free, size)) {
    throw base::Error(fmt::format("{} bytes are needed in {}, which has {} free (set TMPDIR)", size, folder, free));
  }
  return fd;
}

fs::path path_below(const fs::path& folder, const std::string& name) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
      std::any_of(relative.begin(), relative.end(), [](const fs::path& part) { return part == ".."; })) {
    throw base::Error(fmt::format("it names the file {}, which is not inside its folder", in_quotes(name)));
  }
  return folder / relative;
}

std::string in_quotes(std::string_view name) {
  using nlohmann::json;
  return json(std::string(name.substr(0, 200))).dump(-1, ' ', true, json::error_handler_t::replace);
}

}  // namespace rankwise::tensor
