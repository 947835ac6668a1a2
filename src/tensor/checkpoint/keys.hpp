#pragma once

#include <string>
#include <utility>
#include <vector>

// Pairs the keys of two state dicts.
namespace rankwise::tensor {

struct KeyMatch {
  std::vector<std::pair<std::string, std::string>> pairs;  ///< Expected, then actual.
  std::vector<std::string> only_expected;
  std::vector<std::string> only_actual;
  std::vector<std::string> stripped;     ///< The wrappers and prefixes that were ignored, in words.
  std::vector<std::string> ambiguities;  ///< Why some keys that might belong together were not paired.
};

/// Pairs keys that differ at most by wrappers and by a prefix. A key with two equally good matches stays unpaired. Each
/// list of the result is in natural order, with "layers.2" before "layers.10".
KeyMatch match_keys(const std::vector<std::string>& expected, const std::vector<std::string>& actual);

}  // namespace rankwise::tensor
