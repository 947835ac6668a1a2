#include "runtime/backend/shm/members.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace rankwise::shm {

Members Members::all(int rank, int size) {
  Members members{rank, std::vector<int>(size)};
  std::iota(members.in_job.begin(), members.in_job.end(), 0);
  return members;
}

std::string Members::name(std::span<const int> ranks) const {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    const char* separator = i + 1 == ranks.size() ? " and " : ", ";
    text += fmt::format("{}{}", i == 0 ? "" : separator, in_job[ranks[i]]);
  }
  return text;
}

std::string Members::where(std::string_view operation) const {
  const bool counts_alike = std::ranges::is_sorted(in_job) && in_job.back() == size() - 1;
  return fmt::format("{} on {} {} {}", operation, name(rank), counts_alike ? "of" : "in a group of", size());
}

}  // namespace rankwise::shm
