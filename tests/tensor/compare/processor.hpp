#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sched.h>

#include <thread>

// Runs a test on each instruction set, or on one CPU.
namespace rankwise::tensor {

class OnEveryTarget : public ::testing::TestWithParam<std::int64_t> {
 public:
  static auto targets() { return ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }
  static std::string name(const ::testing::TestParamInfo<std::int64_t>& target) {
    return hwy::TargetName(target.param);
  }

 private:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

/// Calls `body` on a thread that is pinned to one CPU, where a comparison starts no further threads.
void on_one_cpu(const auto& body) {
  std::thread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(::sched_getcpu(), &one);
    ASSERT_EQ(::sched_setaffinity(0, sizeof(one), &one), 0);
    body();
  }).join();
}

}  // namespace rankwise::tensor
