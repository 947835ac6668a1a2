#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

// A program may use its option for the batch size outside the loader too: to shape a mask, to cut microbatches or to
// divide the loss. The reference then needs the size of the joined batch in that option.
namespace rankwise::check {

struct JoinedBatchSize {
  std::int64_t size = 0;
  /// By their place in the command, or beyond its end. Empty if there is no option.
  std::map<size_t, std::string> words;
};

/// Makes each option of `command` that gives a batch size of `sizes` larger by `factor`, except those for evaluation.
/// If there is none, it is sought in `defaults`, the detail of facts::kDefaultOptions.
JoinedBatchSize joined_batch_size(const std::vector<std::string>& command, const std::string& defaults,
                                  const std::set<std::int64_t>& sizes, int factor);

/// `command` with the words that `replay` has under kReplayedBatchSize, if any.
std::vector<std::string> with_batch_size(std::vector<std::string> command, const nlohmann::json& replay);

}  // namespace rankwise::check
