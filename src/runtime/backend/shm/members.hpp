#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise::shm {

/// Who is in a group. Code counts its ranks from 0; messages use their ranks in the whole job, which users know.
struct Members {
  int rank = 0;
  std::vector<int> in_job{};

  /// The group of all ranks of a job.
  static Members all(int rank, int size);

  [[nodiscard]] int size() const { return static_cast<int>(in_job.size()); }

  /// Such as "rank 2" or "ranks 0, 1 and 3".
  [[nodiscard]] std::string name(std::span<const int> ranks) const;
  [[nodiscard]] std::string name(int one) const { return name({&one, 1}); }

  /// How an error begins, such as "all_reduce on rank 2 of 4".
  [[nodiscard]] std::string where(std::string_view operation) const;
};

}  // namespace rankwise::shm
