#pragma once

#include <gmock/gmock.h>

#include "rankwise/gtest_ranks.hpp"
#include "rankwise/trainer.hpp"

// Comparisons and inputs that the training tests share.
namespace rankwise {

/// A mesh of this rank alone, for the one-rank run that a test compares with.
inline Mesh alone(const Group& world, MeshOptions options) {
  return {subgroup(world, {world->getRank()}), {}, options};
}

inline bool same_bits(const at::Tensor& one, const at::Tensor& other) {
  const auto bytes = [](const at::Tensor& tensor) { return tensor.detach().contiguous().view(-1).view(at::kByte); };
  return one.sizes() == other.sizes() && one.dtype() == other.dtype() && at::equal(bytes(one), bytes(other));
}

inline void expect_same_bits(const Weights& actual, const Weights& reference) {
  ASSERT_EQ(actual.size(), reference.size());
  ASSERT_FALSE(reference.empty());
  for (const auto& [name, tensor] : reference) {
    EXPECT_TRUE(same_bits(actual.at(name), tensor)) << name;
  }
}

inline void expect_close(const Weights& actual, const Weights& reference, double tolerance) {
  ASSERT_EQ(actual.size(), reference.size());
  ASSERT_FALSE(reference.empty());
  for (const auto& [name, tensor] : reference) {
    EXPECT_LE((actual.at(name) - tensor).norm().item<double>(), tolerance * tensor.norm().item<double>()) << name;
  }
}

inline Weights weights_of(const torch::nn::Module& plain) {
  Weights weights;
  for (const auto& item : plain.named_parameters()) {
    weights[item.key()] = item.value().detach().clone();
  }
  return weights;
}

inline Weights gradients_of(const torch::nn::Module& plain) {
  Weights gradients;
  for (const auto& item : plain.named_parameters()) {
    if (item.value().grad().defined()) {
      gradients[item.key()] = item.value().grad().clone();
    }
  }
  return gradients;
}

/// Random values that are the same on every rank.
inline at::Tensor sample(std::int64_t seed, at::IntArrayRef shape) {
  return at::randn(shape, at::detail::createCPUGenerator(seed));
}

inline auto Refuses(const std::string& pattern) {
  return testing::Throws<std::exception>(testing::Property(&std::exception::what, testing::ContainsRegex(pattern)));
}

}  // namespace rankwise
