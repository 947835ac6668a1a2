#include "launch/sandbox.hpp"

#include <grp.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdio>

#include "launch/mounts.hpp"
#include "launch/process_tree.hpp"
#include "scratch_folder.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr uid_t kNobody = 65534;

// A child prints its own failed expectations, and its exit status carries them to the parent.
void in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  EXPECT_EQ(wait_for(child), 0);
}

// The parameter says whether root gives up its privileges first.
class Sandbox : public testing::TestWithParam<bool> {
 protected:
  void as_user(const std::function<void()>& body, const std::function<void()>& mount_first = {}) const {
    in_child([&] {
      const bool drop = GetParam() && geteuid() == 0;
      fs::create_directories(project_);
      fs::create_directories(out_);
      if (mount_first) {
        enter_mount_namespace();
        mount_first();
        drop_namespace_capabilities();
      }
      put_text(project_ / "weights", "old");
      if (drop) {
        become_nobody();
      }
      fs::current_path(project_);
      body();
    });
  }

  void become_nobody() const {
    ASSERT_EQ(chown(dir_.c_str(), kNobody, kNobody), 0);
    for (const auto& entry : fs::recursive_directory_iterator(dir_)) {
      ASSERT_EQ(chown(entry.path().c_str(), kNobody, kNobody), 0);
    }
    ASSERT_TRUE(setgroups(0, nullptr) == 0 && setgid(kNobody) == 0 && setuid(kNobody) == 0);
    prctl(PR_SET_DUMPABLE, 1);  // As exec would; until then /proc/self belongs to root.
  }

  void sandboxed(const std::function<void()>& body) const {
    in_child([&] {
      enter_sandbox(plan_);
      body();
    });
  }

  ScratchFolder scratch_;
  fs::path dir_ = scratch_.path;
  fs::path project_ = dir_ / "project";
  fs::path out_ = project_ / "out";
  SandboxPlan plan_{.private_dir = out_ / "private", .shared = {out_, dir_ / "absent"}, .anchors = {project_}};
};

TEST_P(Sandbox, WritesAnywhereLeaveTheRealFilesAlone) {
  const std::vector<fs::path> fresh = {"new", dir_ / "new", dir_.string() + ".new", "/var/tmp" / dir_.filename()};
  as_user([&] {
    put_text("doomed", "here");
    sandboxed([&] {
      EXPECT_EQ(text_of("weights"), "old");
      EXPECT_TRUE(put_text("weights", "new"));
      EXPECT_EQ(text_of(project_ / "weights"), "new");
      EXPECT_TRUE(fs::remove("doomed"));
      for (const fs::path& path : fresh) {
        EXPECT_TRUE(put_text(path, "new")) << path;
      }
    });
    EXPECT_EQ(text_of("weights"), "old");
    EXPECT_EQ(text_of("doomed"), "here");
    for (const fs::path& path : fresh) {
      EXPECT_FALSE(fs::remove(path)) << path;
    }
  });
}

TEST_P(Sandbox, SharedFoldersStayReal) {
  as_user([&] {
    sandboxed([] { put_text("out/trace", "kept"); });
    EXPECT_EQ(text_of("out/trace"), "kept");
  });
}

TEST_P(Sandbox, AProjectInsideASharedFolderIsStillProtected) {
  plan_.shared.push_back(dir_);
  as_user([&] {
    sandboxed([] { EXPECT_TRUE(put_text("weights", "new") && put_text("../cache", "kept")); });
    EXPECT_EQ(text_of("weights"), "old");
    EXPECT_EQ(text_of("../cache"), "kept");
  });
}

TEST_P(Sandbox, IdentityModesAndDevicesAreKept) {
  as_user([&] {
    const uid_t user = geteuid();
    const fs::perms mode = fs::status("/tmp").permissions();
    sandboxed([&] {
      EXPECT_EQ(geteuid(), user);
      EXPECT_EQ(fs::status("/tmp").permissions(), mode);
      EXPECT_TRUE(put_text("/dev/null", "x"));
      EXPECT_TRUE(fs::exists("/proc/self/stat"));
    });
  });
}

TEST_P(Sandbox, NestedMountsAndTheFilesBesideThemAreCovered) {
  as_user(
      [&] {
        sandboxed([] {
          EXPECT_EQ(text_of("data/shard"), "old");
          EXPECT_TRUE(put_text("data/shard", "new"));
          EXPECT_TRUE(put_text("weights", "new"));
        });
        EXPECT_EQ(text_of("data/shard"), "old");
        EXPECT_EQ(text_of("weights"), "old");
      },
      [&] {
        fs::create_directory(project_ / "data");
        mount_tmpfs(project_ / "data");
        put_text(project_ / "data/shard", "old");
      });
}

TEST_P(Sandbox, WritesCanBeBrowsedAndThenRemoved) {
  as_user(
      [&] {
        sandboxed([] { put_text("weights", "new"); });
        EXPECT_EQ(text_of(plan_.private_dir / "files" / project_.relative_path() / "weights"), "new");
        remove_tree(plan_.private_dir);
        EXPECT_TRUE(fs::is_empty(out_));
      },
      [&] { mount_tmpfs(out_); });  // The folder for temporary files need not be fit for an upper layer.
}

TEST_P(Sandbox, AnOutputFolderOnAnOverlayFallsBackToMemory) {
  as_user([&] {
    sandboxed([&] {
      enter_sandbox({.private_dir = dir_ / "inner", .anchors = {project_}});
      EXPECT_TRUE(put_text("weights", "new"));
      EXPECT_EQ(text_of("weights"), "new");
    });
    EXPECT_EQ(text_of("weights"), "old");
  });
}

TEST_P(Sandbox, TheRootFolderCanBeTheWorkingDirectory) {
  as_user([&] {
    fs::current_path("/");
    sandboxed([&] { EXPECT_TRUE(put_text(dir_.filename(), "new")); });
    EXPECT_FALSE(fs::remove(dir_.filename()));
  });
}

TEST_P(Sandbox, TheTrialNamesAnObstacleAndLeavesNoFiles) {
  plan_.private_dir = out_ / "deep/private";
  as_user([&] {
    EXPECT_EQ(sandbox_obstacle(plan_), std::nullopt);
    fs::current_path("/proc");
    EXPECT_TRUE(sandbox_obstacle(plan_).value_or("").starts_with("the working directory /proc"));
    EXPECT_TRUE(fs::is_empty(out_));
  });
}

TEST_P(Sandbox, RemovingATreeDoesNotFollowLinks) {
  as_user([&] {
    fs::create_directory_symlink(project_, out_ / "link");
    remove_tree(out_);
    EXPECT_FALSE(fs::exists(out_));
    EXPECT_EQ(text_of("weights"), "old");
  });
}

INSTANTIATE_TEST_SUITE_P(Users, Sandbox, testing::Bool(),
                         [](const auto& user) { return user.param ? "Unprivileged" : "Current"; });

}  // namespace
}  // namespace rankwise
