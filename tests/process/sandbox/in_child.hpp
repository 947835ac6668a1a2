#pragma once

#include <grp.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <functional>

#include "base/wait_status.hpp"

namespace rankwise::process {

/// Runs `body` in a child, which prints its failed expectations and passes them to the parent as its exit status.
inline void in_child(const std::function<void()>& body) {
  const pid_t child = base::fork_child();
  if (child == 0) {
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  EXPECT_EQ(base::wait_for(child), 0);
}

/// For root: gives `folder` to the user nobody, and becomes that user.
inline void become_nobody(const std::filesystem::path& folder) {
  constexpr uid_t kNobody = 65534;
  ASSERT_EQ(chown(folder.c_str(), kNobody, kNobody), 0);
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    ASSERT_EQ(lchown(entry.path().c_str(), kNobody, kNobody), 0);
  }
  ASSERT_TRUE(setgroups(0, nullptr) == 0 && setgid(kNobody) == 0 && setuid(kNobody) == 0);
  prctl(PR_SET_DUMPABLE, 1);  // As exec would; until then /proc/self belongs to root.
}

}  // namespace rankwise::process
