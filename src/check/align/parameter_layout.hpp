#pragma once

#include <map>
#include <vector>

#include "check/judge/renames.hpp"
#include "check/judge/target.hpp"

namespace rankwise::check {

/// Which elements of one of the reference's parameters a rank's parameter holds.
struct Link {
  size_t expected = 0;  ///< An index into Layout::expected.
  Spans spans;
  /// When it is a cut along one dimension: which, and the indices.
  size_t dim = 0;
  IndexMap cut;
  bool guessed = false;
};

/// One parameter of one rank of the actual run.
struct Holding {
  Source initial;
  std::vector<Link> links;
};

struct RankLayout {
  const RankLog* log = nullptr;
  std::vector<Holding> holdings;
  Renames renames;
  bool has_every_name = false;  ///< Its parameters are named as all of the reference's are, so none was renamed.
};

/// How the actual run's parameters lie in the reference's, learnt from the initial values.
struct Layout {
  /// The reference's parameters or shards, each once however many ranks have a copy.
  std::vector<Source> expected;
  std::vector<RankLayout> ranks;
  bool paired = false;  ///< The runs have one layout, and each rank is compared with its namesake.
};

Layout learn_layout(const Run& reference, const Run& actual);

/// The event of `role` in `round` for the parameter whose initial value is `initial`. With `unclipped` it is
/// the gradient before clipping, which is the gradient itself if it was not clipped.
const TensorEvent* parameter_event(const Source& initial, Role role, int round, bool unclipped = false);

inline Path path_of(const TensorEvent& event) { return {event.model, event.name}; }

}  // namespace rankwise::check
