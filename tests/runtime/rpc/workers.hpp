#pragma once

#include <gmock/gmock.h>

#include <latch>
#include <ranges>

#include "rankwise/gtest_ranks.hpp"
#include "rankwise/rpc.hpp"

// Functions and matchers that the tests of remote calls share.
namespace rankwise {

inline std::string worker_name(int rank) { return "w" + std::to_string(rank); }

inline constexpr Function<at::Tensor(at::Tensor)> kEcho{"echo"};
inline constexpr Function<int(int, int)> kAdd{"add"};

inline Functions basics() {
  return Functions().add(kEcho, [](at::Tensor tensor) { return tensor; }).add(kAdd, std::plus());
}

auto generate(int count, const auto& make) { return c10::fmap(std::views::iota(0, count), make); }

template <typename Error = c10::ValueError>
auto Says(const std::string& text) {
  return testing::Throws<Error>(testing::Property(&Error::what, testing::HasSubstr(text)));
}

inline auto FailsAt(const std::string& worker, RemoteError::Cause cause, const std::string& text) {
  using testing::HasSubstr;
  using testing::Property;
  return testing::Throws<RemoteError>(
      testing::AllOf(Property(&RemoteError::worker, worker), Property(&RemoteError::cause, cause),
                     Property(&RemoteError::what, testing::AllOf(HasSubstr('"' + worker + '"'), HasSubstr(text)))));
}

}  // namespace rankwise
