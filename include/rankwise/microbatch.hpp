#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

// Splits a batch into microbatches, and merges them.
namespace rankwise {

/// The tensors of one call, or its results.
struct Arguments {
  std::vector<at::Tensor> positional{};
  std::map<std::string, at::Tensor> named{};
};

/// The dimension along which each argument is split, which is 0 if it has no entry. Undefined tensors stay so.
struct ChunkSpec {
  using Dim = std::optional<std::int64_t>;
  /// In place of a dimension: every microbatch gets the whole tensor.
  static constexpr std::nullopt_t kReplicate = std::nullopt;

  std::vector<Dim> positional{};
  std::map<std::string, Dim> named{};
};

/// Views of the batch. If `count` does not divide its size, the first microbatches are one longer. Throws
/// c10::ValueError, naming the argument, if one is shorter than `count` or would be cut at other samples.
[[nodiscard]] std::vector<Arguments> split_microbatches(const Arguments& batch, std::int64_t count,
                                                        const ChunkSpec& spec = {});

/// The inverse of `split_microbatches`. A replicated argument must be equal in all microbatches.
[[nodiscard]] Arguments merge_microbatches(const std::vector<Arguments>& microbatches, const ChunkSpec& spec = {});

}  // namespace rankwise
