#include "process/sandbox/tracer.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <csignal>
#include <random>
#include <thread>

#include "base/descriptor.hpp"
#include "in_child.hpp"
#include "process/process_tree.hpp"
#include "process/sandbox/landlock.hpp"
#include "process/scratch_folder.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

// Every name below `folder`, with its mode and its text or target.
std::map<std::string, std::string> tree_of(const fs::path& folder, bool with_times = false) {
  std::map<std::string, std::string> tree;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    struct stat info = {};
    lstat(entry.path().c_str(), &info);
    const std::string content =
        entry.is_symlink() ? fs::read_symlink(entry).string() : (entry.is_regular_file() ? text_of(entry) : "");
    tree[entry.path().lexically_relative(folder)] =
        fmt::format("{:o} {} {}", info.st_mode, content, with_times ? info.st_ctim.tv_nsec : 0);
  }
  return tree;
}

void populate(const fs::path& folder) {
  fs::create_directories(folder / "a/a");
  fs::create_directories(folder / "b");
  for (const char* name : {"c", "a/b", "a/a/c"}) {
    put_text(folder / name, name);
  }
  fs::create_symlink("a/b", folder / "d");
  fs::create_symlink("../a", folder / "b/a");
}

// Makes `count` calls on a few names, so that they often meet, and returns what each gave.
std::vector<std::string> random_calls(unsigned seed, int count) {
  std::mt19937 random(seed);
  const auto name = [&] {
    std::string path(1, "abcd"[random() % 4]);
    while (random() % 5 < 2) {
      path += std::string("/") + "abcd"[random() % 4];
    }
    return path;
  };
  const auto write = [](const std::string& path, int flags) {
    const base::Descriptor file(open(path.c_str(), O_WRONLY | flags, 0644));
    return file ? static_cast<int>(::write(file.get(), "+", 1)) : -1;
  };
  std::vector<std::string> results;
  for (int i = 0; i < count; ++i) {
    const std::string first = name();
    const std::string second = name();
    const std::vector<std::function<int()>> calls{
        [&] { return write(first, O_CREAT | O_TRUNC); },
        [&] { return write(first, O_APPEND); },
        [&] { return write(first, O_CREAT | O_EXCL); },
        [&] { return mkdir(first.c_str(), 0755); },
        [&] { return rmdir(first.c_str()); },
        [&] { return unlink(first.c_str()); },
        [&] { return rename(first.c_str(), second.c_str()); },
        [&] { return renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE); },
        [&] { return renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_NOREPLACE); },
        [&] { return link(first.c_str(), second.c_str()); },
        [&] { return symlink(second.c_str(), first.c_str()); },
        [&] { return truncate(first.c_str(), 1); },
        [&] { return chmod(first.c_str(), 0750); },
        [&] { return access(first.c_str(), R_OK | W_OK); }};
    const size_t call = random() % calls.size();
    results.push_back(fmt::format("call {} on {} and {}: {}", call, first, second, calls[call]() < 0 ? "fails" : "ok"));
  }
  for (const auto& [path, content] : tree_of(".")) {
    results.push_back(path + ": " + content);
  }
  return results;
}

// The parameter says whether root gives up its privileges first.
class Tracer : public testing::TestWithParam<bool> {
 protected:
  // Expects the real files to be as they were, down to the times of their last change.
  void traced(const std::function<void()>& body, const std::function<void()>& before = {}) const {
    in_child([&] {
      populate(project_);
      fs::create_directory(out_);
      if (GetParam() && geteuid() == 0) {
        become_nobody(dir_);
      }
      fs::current_path(project_);
      before ? before() : void();
      const auto real = tree_of(project_, true);
      in_child([&] {
        enter_sandbox(plan_);
        body();
      });
      EXPECT_EQ(tree_of(project_, true), real);
    });
  }

  static int shell(const std::string& script) {
    const pid_t child = fork();
    if (child == 0) {
      execle("/bin/sh", "sh", "-ec", script.c_str(), nullptr, std::array<char*, 1>{}.data());
      _exit(1);
    }
    return base::wait_for(child);
  }

  ScratchFolder scratch_;
  fs::path dir_ = scratch_.path;
  fs::path project_ = dir_ / "project";
  fs::path out_ = dir_ / "out";
  SandboxPlan plan_{.private_dir = out_ / "private", .shared = {out_}, .overlay = false, .tracer = true};
  std::string shared_memory_ = "/dev/shm/rankwise-test-" + std::to_string(getpid());
};

TEST_P(Tracer, RandomCallsGiveWhatTheyGiveOnRealFiles) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::vector<std::string> expected;
    traced([&] { EXPECT_EQ(random_calls(seed, 150), expected); },
           [&] {
             populate(dir_ / "twin");
             fs::current_path(dir_ / "twin");
             expected = random_calls(seed, 150);
             fs::current_path(project_);
           });
    std::ranges::for_each(std::array{project_, out_, dir_ / "twin"}, remove_tree);
  }
}

TEST_P(Tracer, OtherProgramsWithNoEnvironmentRunInFoldersThatOnlyTheyHave) {
  traced([&] {
    EXPECT_EQ(
        shell("mkdir -p new/deep; cd new/deep; /bin/pwd > ../../where; cp -a ../../a .; rm -r ../../a;"
              "printf '#!/bin/sh\\ncat \"$(dirname \"$0\")/../../c\" a/a/c' > run; chmod +x run; ./run > ../../c2"),
        0);
    EXPECT_EQ(text_of("where"), (project_ / "new/deep\n").string());
    EXPECT_EQ(text_of("c2"), "ca/a/c");
    EXPECT_FALSE(fs::exists("a"));
  });
}

TEST_P(Tracer, AWriteIsKeptUnderItsOwnPathAndSharedFoldersStayReal) {
  traced([&] { EXPECT_TRUE(put_text("d", "through the link") && put_text(out_ / "trace", "kept")); });
  EXPECT_EQ(text_of(plan_.private_dir / "files" / project_.relative_path() / "a/b"), "through the link");
  EXPECT_EQ(text_of(out_ / "trace"), "kept");
}

TEST_P(Tracer, ADescriptorThatOnlyReadsIsNoWayToTheRealFile) {
  traced([] {
    const base::Descriptor file(open("c", O_RDONLY));
    const std::string link = fmt::format("/proc/self/fd/{}", file.get());
    EXPECT_EQ(fchmod(file.get(), 0600), 0);
    EXPECT_EQ(futimens(file.get(), nullptr), 0);
    EXPECT_TRUE(put_text(link, "reopened"));
    EXPECT_EQ(linkat(AT_FDCWD, link.c_str(), AT_FDCWD, "twin", AT_SYMLINK_FOLLOW), 0);
    EXPECT_TRUE(put_text("/proc/self/cwd/twin", "linked"));
    EXPECT_EQ(text_of("c"), "linked");
  });
}

TEST_P(Tracer, AFolderCanBeEmptiedWhileItIsListed) {
  constexpr int kFiles = 3000;
  traced(
      [&] {
        put_text("b/own", "");
        int removed = 0;
        for (const auto& entry : fs::directory_iterator("b")) {
          removed += fs::remove(entry) ? 1 : 0;
        }
        EXPECT_EQ(removed, kFiles + 2);
        EXPECT_TRUE(fs::remove("b"));
      },
      [&] {
        for (int i = 0; i < kFiles; ++i) {
          put_text("b/" + std::to_string(i), "");
        }
      });
}

TEST_P(Tracer, ThreadsAppendToOneCopy) {
  traced([] {
    std::vector<std::jthread> threads(8);
    std::ranges::generate(threads, [] { return std::jthread([] { std::ofstream("c", std::ios::app) << "+"; }); });
    threads.clear();
    EXPECT_EQ(text_of("c"), "c++++++++");
  });
}

TEST_P(Tracer, ASocketWorksHoweverLongItsPrivatePathIs) {
  plan_.private_dir = out_ / std::string(120, 'p');
  traced([] {
    const sockaddr_un address{AF_UNIX, "b/socket"};
    const auto* generic = reinterpret_cast<const sockaddr*>(&address);
    const base::Descriptor server(socket(AF_UNIX, SOCK_STREAM, 0));
    const base::Descriptor client(socket(AF_UNIX, SOCK_STREAM, 0));
    ASSERT_TRUE(bind(server.get(), generic, sizeof address) == 0 && listen(server.get(), 1) == 0);
    EXPECT_EQ(connect(client.get(), generic, sizeof address), 0);
    EXPECT_TRUE(fs::is_socket("b/socket"));
  });
}

TEST_P(Tracer, NewSharedMemoryIsRealUntilTheEndAndOtherFilesThereAreRedirected) {
  const std::string name = fs::path(shared_memory_).filename();
  traced(
      [&] {
        EXPECT_TRUE(base::Descriptor(shm_open((name + "-new").c_str(), O_RDWR | O_CREAT, 0600)));
        sem_post(sem_open(name.c_str(), O_CREAT, 0600, 0));
        EXPECT_EQ(sem_trywait(sem_open(name.c_str(), 0)), 0);
        EXPECT_TRUE(put_text(shared_memory_, "new"));
        EXPECT_FALSE(fs::exists(plan_.private_dir / "removed" / "dev"));
        EXPECT_EQ(std::ranges::distance(fs::directory_iterator(plan_.private_dir / "shared-memory")), 1);
      },
      [&] { put_text(shared_memory_, "old"); });
  EXPECT_EQ(text_of(shared_memory_), "old");
  EXPECT_FALSE(fs::remove(shared_memory_ + "-new") || fs::remove("/dev/shm/sem." + name));
  EXPECT_FALSE(fs::exists(plan_.private_dir / "files/dev/shm" / (name + "-new")));
  fs::remove(shared_memory_);
}

TEST_P(Tracer, WhatMayNotBeWrittenStillMayNot) {
  traced(
      [] {
        const bool is_root = geteuid() == 0;
        EXPECT_EQ(put_text("a/a/new", ""), is_root);
        EXPECT_EQ(put_text("c", ""), is_root);
        EXPECT_EQ(unlink("a/a/c") == 0, is_root);
        EXPECT_EQ(access("a/a", W_OK) == 0, is_root);
      },
      [] { ASSERT_TRUE(chmod("a/a", 0555) == 0 && chmod("c", 0444) == 0); });
}

TEST_P(Tracer, ACallThatCannotBeRedirectedIsRefusedAndListed) {
  traced([] { EXPECT_EQ(mount("none", "b", "tmpfs", 0, nullptr), -1); });
  EXPECT_THAT(refused_calls(plan_.private_dir), testing::ElementsAre("mount"));
}

TEST_P(Tracer, AStoppedProcessStaysStoppedAndASignalStillKills) {
  traced([] {
    const pid_t child = fork();
    if (child == 0) {
      signal(SIGTERM, SIG_DFL);
      raise(SIGSTOP);
      _exit(0);
    }
    int status = 0;
    EXPECT_TRUE(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    kill(child, SIGTERM);
    kill(child, SIGCONT);
    EXPECT_EQ(base::wait_for(child), SIGTERM);
  });
}

TEST_P(Tracer, AProgramThatKillsItsTracerWritesNothing) {
  traced([] {},
         [&] {
           const auto real = tree_of(project_, true);
           adopt_orphans();
           const pid_t tracer = fork();
           if (tracer == 0) {
             enter_sandbox(plan_);
             kill(getppid(), SIGKILL);
             while (true) {
               put_text("c", "lost");
             }
           }
           EXPECT_EQ(base::wait_for(tracer), SIGKILL);
           EXPECT_EQ(base::wait_for(-1), SIGKILL);
           EXPECT_EQ(tree_of(project_, true), real);
         });
}

TEST_P(Tracer, LandlockAloneForbidsWhatItCannotRedirect) {
  plan_.tracer = false;
  plan_.landlock = true;
  if (landlock_version() == 0) {
    in_child([&] { EXPECT_THROW(enter_sandbox(plan_), base::Error); });
    return;
  }
  traced([&] {
    EXPECT_FALSE(put_text("c", "new") || put_text("new", "new"));
    EXPECT_TRUE(unlink("c") != 0 && rename("c", "e") != 0 && mkdir("e", 0755) != 0);
    EXPECT_TRUE(put_text(out_ / "trace", "kept") && put_text("/dev/null", ""));
  });
}

TEST_P(Tracer, TheTrialPassesHereAndFailsUnderAnotherTracer) {
  EXPECT_EQ(why_no_tracer(dir_ / "trial"), std::nullopt);
  EXPECT_FALSE(fs::exists(dir_ / "trial"));
  traced([&] { EXPECT_THAT(why_no_tracer(out_ / "trial").value_or(""), testing::HasSubstr("ptrace")); });
}

INSTANTIATE_TEST_SUITE_P(Users, Tracer, testing::Bool(),
                         [](const auto& user) { return user.param ? "Unprivileged" : "Current"; });

}  // namespace
}  // namespace rankwise::process
