#include "failure/collectives/call_ring.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "base/descriptor.hpp"

namespace rankwise::failure {
namespace {

constexpr std::array<char, 16> kMagic{"rankwise-calls"};
constexpr std::uint64_t kVersion = 1;
using Length = std::uint32_t;

}  // namespace

// Positions count every byte ever written. The writer moves `oldest` before it overwrites anything, so a reader that
// finds `oldest` still behind it after a copy has copied a whole record.
struct CallRing::Header {
  std::array<char, 16> magic;
  std::uint64_t version;
  std::uint64_t capacity;
  std::atomic<std::uint64_t> oldest;
  std::atomic<std::uint64_t> end;
  std::array<std::atomic<std::uint64_t>, kSlots> slot_sizes;
  std::array<std::array<char, kSlotBytes>, kSlots> slots;
};

void CallRing::map(int fd, size_t size, int protection) {
  void* address = ::mmap(nullptr, size, protection, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) {
    base::throw_errno("cannot map " + name_);
  }
  header_ = static_cast<Header*>(address);
  records_ = static_cast<char*>(address) + sizeof(Header);
  capacity_ = size - sizeof(Header);
}

CallRing::CallRing(const std::filesystem::path& file, size_t bytes, std::string_view first) : name_(file) {
  const std::string temporary = name_ + ".new";
  const base::Descriptor fd(::open(temporary.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd) {
    base::throw_errno("cannot write " + name_);
  }
  // The space is reserved now, because a store to a mapping on a full disk would kill the program.
  if (const int failure = ::posix_fallocate(fd.get(), 0, static_cast<off_t>(sizeof(Header) + bytes)); failure != 0) {
    ::unlink(temporary.c_str());
    errno = failure;
    base::throw_errno("cannot write " + name_);
  }
  map(fd.get(), sizeof(Header) + bytes, PROT_READ | PROT_WRITE);
  header_->magic = kMagic;
  header_->version = kVersion;
  header_->capacity = bytes;
  pin(0, first);
  std::filesystem::rename(temporary, file);
}

CallRing::CallRing(const std::filesystem::path& file) : name_(file) {
  const base::Descriptor fd(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!fd || ::fstat(fd.get(), &status) != 0) {
    base::throw_errno("cannot read " + name_);
  }
  struct {
    std::array<char, 16> magic;
    std::uint64_t version;
    std::uint64_t capacity;
  } start{};
  if (::pread(fd.get(), &start, sizeof(start), 0) != sizeof(start) || start.magic != kMagic) {
    throw base::Error(name_ + " is no log of calls");
  }
  if (start.version != kVersion) {
    throw base::Error(
        fmt::format("{} has version {}, and this Rankwise reads version {}", name_, start.version, kVersion));
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size <= sizeof(Header) + sizeof(Length) || size - sizeof(Header) != start.capacity) {
    throw base::Error(name_ + " is cut off; copy it again");
  }
  map(fd.get(), size, PROT_READ);
}

CallRing::~CallRing() { ::munmap(header_, sizeof(Header) + capacity_); }

void CallRing::copy_in(std::uint64_t position, const void* from, size_t count) {
  const size_t before_wrap = std::min(count, capacity_ - (position % capacity_));
  std::memcpy(records_ + (position % capacity_), from, before_wrap);
  std::memcpy(records_, static_cast<const char*>(from) + before_wrap, count - before_wrap);
}

void CallRing::copy_out(std::uint64_t position, void* to, size_t count) const {
  const size_t before_wrap = std::min(count, capacity_ - (position % capacity_));
  std::memcpy(to, records_ + (position % capacity_), before_wrap);
  std::memcpy(static_cast<char*>(to) + before_wrap, records_, count - before_wrap);
}

void CallRing::append(std::string_view record) {
  const std::uint64_t start = header_->end.load(std::memory_order_relaxed);
  const std::uint64_t end = start + sizeof(Length) + record.size();
  const bool fits = end - start <= capacity_;
  std::uint64_t oldest = fits ? header_->oldest.load(std::memory_order_relaxed) : end;
  while (end - oldest > capacity_) {
    Length length = 0;
    copy_out(oldest, &length, sizeof(length));
    oldest += sizeof(Length) + length;
  }
  header_->oldest.store(oldest, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  if (fits) {
    const auto length = static_cast<Length>(record.size());
    copy_in(start, &length, sizeof(length));
    copy_in(start + sizeof(length), record.data(), record.size());
  }
  header_->end.store(end, std::memory_order_release);
}

void CallRing::pin(size_t slot, std::string_view record) {
  if (header_->slot_sizes[slot] == 0 && record.size() <= kSlotBytes) {
    std::ranges::copy(record, header_->slots[slot].begin());
    header_->slot_sizes[slot].store(record.size(), std::memory_order_release);
  }
}

std::string CallRing::pinned(size_t slot) const {
  const std::uint64_t size = header_->slot_sizes[slot].load(std::memory_order_acquire);
  return {header_->slots[slot].data(), std::min<size_t>(size, kSlotBytes)};
}

bool CallRing::read(std::uint64_t& position, const std::function<void(std::string_view)>& take) const {
  const std::uint64_t end = header_->end.load(std::memory_order_acquire);
  bool whole = true;
  std::string record;
  while (position < end) {
    Length length = 0;
    copy_out(position, &length, sizeof(length));
    const bool is_valid = end - position <= capacity_ && sizeof(length) + length <= end - position;
    if (is_valid) {
      record.resize(length);
      copy_out(position + sizeof(length), record.data(), length);
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    if (const std::uint64_t oldest = header_->oldest.load(std::memory_order_relaxed); oldest > position) {
      position = oldest;
      whole = false;
    } else if (is_valid) {
      position += sizeof(length) + length;
      take(record);
    } else {
      throw base::Error(name_ + " is damaged: a record runs past the end of the log");
    }
  }
  return whole;
}

}  // namespace rankwise::failure
