#pragma once

#include "runtime/trainer/bucket.hpp"

namespace rankwise::parallel {

/// The buckets that one wrapper's calls need. A tied weight puts its bucket in several units.
struct Unit {
  std::vector<std::shared_ptr<Bucket>> buckets{};
  std::optional<at::ScalarType> compute{};
  bool reshards_after_forward = true;
  /// The calls in its last call as the outermost, from its own on. They predict the next.
  std::vector<std::weak_ptr<Unit>> last_order{};
};

}  // namespace rankwise::parallel
