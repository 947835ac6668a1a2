#pragma once

#include "rankwise/parallel.hpp"
#include "runtime/data_parallel/bucket.hpp"
#include "runtime/wrapper/wrapper.hpp"

namespace rankwise::runtime {

/// The buckets that one wrapper's calls need. A tied weight puts its bucket in several units.
struct Unit {
  Buckets buckets{};
  std::optional<at::ScalarType> compute{};
  bool reshards_after_forward = true;
  /// The order of calls when this unit was last the outermost, itself included. Decides what is prefetched.
  std::vector<std::weak_ptr<Unit>> last_order{};
};

/// The parameters' buckets, each once, in the order in which a backward pass tends to fill them. Every block needs one.
Buckets buckets_of(const std::vector<NamedParameter>& parameters);

/// Makes a unit of the parameters that no inner wrapper has sharded, and sets `wrapper.sharded_call`.
void make_unit(Wrapper& wrapper, const ShardOptions& options, const char* operation);

}  // namespace rankwise::runtime
