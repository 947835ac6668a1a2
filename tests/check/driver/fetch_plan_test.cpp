#include "check/driver/fetch_plan.hpp"

#include <gmock/gmock.h>

namespace rankwise::check {
namespace {

TEST(FetchPlan, TooManyKeysBecomeAGlobForEachOfTheirRoles) {
  std::vector<std::string> keys{"initial/0/head.weight", "2/gradient/0/head.weight", "initial/0/head.weight"};
  EXPECT_THAT(shortened(keys), testing::ElementsAre("2/gradient/0/head.weight", "initial/0/head.weight"));
  for (int expert = 0; expert < 4000; ++expert) {
    keys.push_back("*/updated/0/experts." + std::to_string(expert));
  }
  EXPECT_THAT(shortened(keys), testing::ElementsAre("*/updated/*", "2/gradient/*", "initial/*"));
}

}  // namespace
}  // namespace rankwise::check
