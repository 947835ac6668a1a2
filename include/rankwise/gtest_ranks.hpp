#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <memory>
#include <string>

namespace c10d {
class Store;
}  // namespace c10d

/// RANKWISE_TEST(Suite, Name, 1, 2, 4) { EXPECT_LT(rank(), world_size()); }
///
/// Defines one test for each device type and world size, such as Suite.Name/cpu_4. Each runs the body on that many
/// fresh processes of the test program, with the variables that torchrun sets. Link rankwise::gtest.
#define RANKWISE_TEST(suite, name, ...)                                                                            \
  class suite##_##name##_Test final : public ::rankwise::RankTest {                                                \
    void run_rank() override;                                                                                      \
    static const bool kRegistered;                                                                                 \
  };                                                                                                               \
  const bool suite##_##name##_Test::kRegistered =                                                                  \
      register_instances(#suite, #name, __FILE__, __LINE__, {__VA_ARGS__},                                         \
                         []() -> std::unique_ptr<RankTest> { return std::make_unique<suite##_##name##_Test>(); }); \
  void suite##_##name##_Test::run_rank()

namespace rankwise {

/// The base class of a RANKWISE_TEST. The test's body may call these functions from any of its threads.
class RankTest : public ::testing::Test {
 protected:
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world_size() const { return world_size_; }

  /// The CPU, or the accelerator whose index is the rank. That accelerator is also the current device.
  [[nodiscard]] c10::Device device() const { return device_; }

  /// A store that the ranks of this one run share, and that starts empty. To use it, include c10d's Store.hpp.
  [[nodiscard]] c10::intrusive_ptr<c10d::Store> store() const;

  static bool register_instances(const char* suite, const char* name, const char* file, int line,
                                 std::initializer_list<int> world_sizes, std::unique_ptr<RankTest> (*make)());

 private:
  friend class RankTestFactory;

  virtual void run_rank() = 0;
  void TestBody() final;

  int rank_ = 0;
  int world_size_ = 0;
  std::string device_type_;
  c10::Device device_ = c10::kCPU;
};

}  // namespace rankwise
