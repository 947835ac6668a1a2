#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>
#include <unistd.h>

#include <set>
#include <sstream>

#include "base/describe_count.hpp"
#include "base/error.hpp"
#include "base/host.hpp"
#include "process/rank_environment.hpp"
#include "rankwise/gtest_ranks.hpp"
#include "testing/multirank/disabled_list.hpp"
#include "testing/multirank/gtest/rank_process.hpp"
#include "testing/multirank/gtest/test_run.hpp"

namespace rankwise {
namespace {

// Runs before `main`, so it initialises no accelerator and validates no name. An unknown name fails its tests later.
std::set<std::string> device_types() {
  std::set<std::string> types;
  std::istringstream names(base::variable("RANKWISE_TEST_DEVICES"));
  for (std::string name; std::getline(names >> std::ws, name, ',');) {
    types.insert(name);
  }
  types.erase("");
  if (types.empty()) {
    types.insert("cpu");
    for (const c10::DeviceType type : {c10::kCUDA, c10::kXPU, c10::kPrivateUse1}) {
      if (c10::impl::hasDeviceGuardImpl(type)) {
        types.insert(c10::DeviceTypeName(type, true));
      }
    }
  }
  return types;
}

c10::DeviceType type_named(const std::string& name) {
  try {
    return c10::Device(name).type();
  } catch (const c10::Error& error) {
    throw base::Error(fmt::format("RANKWISE_TEST_DEVICES names \"{}\": {}", name, error.what_without_backtrace()));
  }
}

int count_of(c10::DeviceType type) {
  return static_cast<std::uint8_t>(c10::impl::getDeviceGuardImpl(type)->deviceCount());
}

/// Ranks share GPUs if there are too few. NCCL allows that only to ranks of different hosts.
c10::Device take_device(c10::DeviceType type, int rank, int world) {
  const int count = count_of(type);
  if (count < world) {
    process::set_variables(
        {{"NCCL_HOSTID", fmt::format("rankwise-{}", getpid())}, {"NCCL_NET", "Socket"}, {"NCCL_SOCKET_IFNAME", "lo"}});
  }
  const c10::Device device(type, static_cast<c10::DeviceIndex>(rank % count));
  c10::impl::getDeviceGuardImpl(type)->setDevice(device);
  return device;
}

/// Why the test must be skipped for lack of devices, or empty if there are enough.
std::string device_skip_reason(const std::string& name, int world) {
  const c10::DeviceType type = type_named(name);
  if (type == c10::kCPU) {
    return "";
  }
  const std::string needs = "needs " + base::describe_count(world, name + " device");
  if (!c10::impl::hasDeviceGuardImpl(type)) {
    return fmt::format("{}, and this program is not linked with support for {}", needs, name);
  }
  const int count = count_of(type);
  return count >= (type == c10::kCUDA ? 1 : world) ? "" : fmt::format("{}, and found {}", needs, count);
}

/// Why the disabled list skips the test, or empty if it does not.
std::string disabled_reason(const std::string& test) {
  const std::string file = base::variable("RANKWISE_TEST_DISABLED");
  const std::vector<testing::DisabledEntry> entries =
      file.empty() ? std::vector<testing::DisabledEntry>{} : testing::read_disabled_list(file);
  const testing::DisabledEntry* entry = testing::find_disabled(entries, test);
  return entry == nullptr ? "" : "disabled: " + entry->reason;
}

void run_as_parent(const std::string& test, const std::string& device_type, int world) {
  if (world < 1) {
    throw base::Error(fmt::format("{} has a world size of {}; give at least 1", test, world));
  }
  for (const std::string& reason : {disabled_reason(test), device_skip_reason(device_type, world)}) {
    if (!reason.empty()) {
      testing::skip_test(reason);
      return;
    }
  }
  testing::report_results(test, testing::run_test_on_ranks(test, world));
}

}  // namespace

class RankTestFactory : public ::testing::internal::TestFactoryBase {
 public:
  RankTestFactory(std::unique_ptr<RankTest> (*make)(), std::string device_type, int world_size)
      : make_(make), device_type_(std::move(device_type)), world_size_(world_size) {}

  ::testing::Test* CreateTest() override {
    std::unique_ptr<RankTest> test = make_();
    test->device_type_ = device_type_;
    test->world_size_ = world_size_;
    return test.release();
  }

 private:
  std::unique_ptr<RankTest> (*make_)();
  std::string device_type_;
  int world_size_;
};

bool RankTest::register_instances(const char* suite, const char* name, const char* file, int line,
                                  std::initializer_list<int> world_sizes, std::unique_ptr<RankTest> (*make)()) {
  testing::rank_settings();
  for (const std::string& type : device_types()) {
    for (const int world : std::set<int>(world_sizes)) {
      // This is how TEST registers. With ::testing::RegisterTest, a TEST and a RANKWISE_TEST could not share a suite.
      ::testing::internal::MakeAndRegisterTestInfo(suite, fmt::format("{}/{}_{}", name, type, world).c_str(), nullptr,
                                                   nullptr, {file, line}, ::testing::internal::GetTestTypeId(), nullptr,
                                                   nullptr, new RankTestFactory(make, type, world));
    }
  }
  return true;
}

void RankTest::TestBody() {
  const ::testing::TestInfo& info = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::string test = fmt::format("{}.{}", info.test_suite_name(), info.name());
  const std::optional<testing::RankSettings>& settings = testing::rank_settings();
  if (!settings) {
    run_as_parent(test, device_type_, world_size_);
    return;
  }
  ASSERT_EQ(settings->test, test) << "a rank must run one test alone; let `main` leave --gtest_filter as it is given";
  rank_ = settings->rank;
  testing::wait_for_all_ranks(*settings);
  if (const c10::DeviceType type = type_named(device_type_); type != c10::kCPU) {
    device_ = take_device(type, rank_, world_size_);
  }
  run_rank();
}

}  // namespace rankwise
