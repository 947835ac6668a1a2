#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

// A program may use its option for the batch size outside the loader too: to shape a mask, to cut microbatches or to
// divide the loss. The reference then needs the size of the joined batch in that option.
namespace rankwise::check {

/// The new size for each place in `command` that gives a batch size of `sizes`: `factor` times as large.
/// Options for evaluation are left alone.
std::map<size_t, std::int64_t> joined_batch_sizes(const std::vector<std::string>& command,
                                                  const std::set<std::int64_t>& sizes, int factor);

/// `command` with the sizes that `replay` has under kReplayedBatchSizes, if any.
std::vector<std::string> with_batch_sizes(std::vector<std::string> command, const nlohmann::json& replay);

}  // namespace rankwise::check
