#include "runtime/backend/shm/segment.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <bit>

namespace rankwise::runtime {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
constexpr size_t kPage = 4 * kKiB;

}  // namespace

Segment::Layout::Layout(int ranks) {
  if (ranks < 1 || ranks > kMaxRanks) {
    throw base::Error(fmt::format("a group in shared memory has 1 to {} ranks, not {}", kMaxRanks, ranks));
  }
  const auto count = static_cast<size_t>(ranks);
  slot_bytes = 512 * kKiB;
  // Every pair of ranks may use its cells and pipes, so they shrink as the group grows.
  cell_bytes = std::clamp(std::bit_floor(kMiB / count), 4 * kKiB, slot_bytes);
  pipe_bytes = std::clamp(std::bit_floor(32 * kMiB / (count * count)), 16 * kKiB, kMiB);
  statuses = kFalseSharingRange;
  headers = statuses + (count * sizeof(SharedStatus));
  pipe_controls = headers + (2 * count * sizeof(RoundHeader));
  cells = round_up(pipe_controls + (count * count * sizeof(PipeControl)), kPage);
  slots = cells + (count * count * cell_bytes);
  pipes = slots + (2 * count * slot_bytes);
  end = pipes + (count * count * pipe_bytes);
}

base::Descriptor Segment::create(int ranks) {
  const Layout layout(ranks);
  base::Descriptor memory(::memfd_create("rankwise-group", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memory || ::fchmod(memory.get(), S_IRUSR | S_IWUSR) != 0 ||
      ::ftruncate(memory.get(), static_cast<off_t>(layout.end)) != 0 ||
      ::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    base::throw_errno(fmt::format("cannot create {} bytes of shared memory for {} ranks", layout.end, ranks));
  }
  return memory;
}

Segment::Segment(const base::Descriptor& memory, int ranks)
    : ranks_(ranks),
      layout_(ranks),
      base_(
          static_cast<std::byte*>(::mmap(nullptr, layout_.end, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0))) {
  if (base_ == MAP_FAILED) {
    base::throw_errno(fmt::format("cannot map {} bytes of shared memory for {} ranks", layout_.end, ranks));
  }
  // A forked child, such as a DataLoader's worker, is no rank and must not keep the memory alive. A core dump would
  // allocate every untouched page.
  ::madvise(base_, layout_.end, MADV_DONTFORK);
  ::madvise(base_, layout_.end, MADV_DONTDUMP);
}

Segment::~Segment() { ::munmap(base_, layout_.end); }

}  // namespace rankwise::runtime
