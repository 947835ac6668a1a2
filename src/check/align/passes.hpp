#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "check/judge/renames.hpp"
#include "check/judge/slices.hpp"
#include "check/judge/target.hpp"

namespace rankwise::check {

struct ModuleCall {
  const CallEvent* event = nullptr;
  std::vector<Source> outputs;
  /// The last module with parameters that it called, which tells a whole model from a stage of it.
  std::optional<Path> last_inside;
};

/// An outermost module call, or a mark outside any.
struct Pass {
  const RankLog* log = nullptr;
  std::vector<Source> inputs;
  std::vector<ModuleCall> calls;  ///< In the order in which they returned, so the outermost is last.
  std::map<Path, std::vector<size_t>> by_path;
  int ordinal = 0;  ///< Among its rank's passes of the same module.

  [[nodiscard]] const CallEvent& root() const { return *calls.back().event; }
  /// A backward pass came through it, so it is no evaluation or warm-up.
  [[nodiscard]] bool is_trained() const { return log->trained_passes.contains(root().id); }
};

using CallFilter = std::function<bool(const RankLog&, const CallEvent&)>;

/// The passes that returned, by rank and then in order, without the calls that `is_left_out`.
std::vector<Pass> passes_of(const Run& run, const CallFilter& is_left_out);

/// The samples that a pass of the actual run shares with one pass of the reference.
struct Share {
  const Pass* pass = nullptr;
  IndexMap samples;  ///< Empty when the two have the very same input.
  std::int64_t expected_samples = 0;

  bool operator==(const Share&) const = default;
};

/// A tensor of a reference pass.
struct Candidate {
  const Pass* pass = nullptr;
  Source source;
};

struct SampleMatch {
  std::vector<Share> shares;
  size_t dim = 0;
  SliceHashes found;    ///< The reference's samples that were found.
  SliceHashes foreign;  ///< The actual samples that were not.
};

/// Finds the samples of one tensor among the reference's. Keeps the hashes that it has computed.
class SampleFinder {
 public:
  /// Nothing when no candidate's shape agrees with it in all dimensions but one. Earlier candidates are preferred.
  std::optional<SampleMatch> find(const Source& actual, const std::vector<Candidate>& candidates);
  const SliceHashes& hashes(const Source& source, size_t dim) { return hashes_.of(source, dim); }

 private:
  std::optional<SampleMatch> find_along(const Source& actual, std::vector<Candidate> candidates, size_t dim);

  SliceCache hashes_;
};

}  // namespace rankwise::check
