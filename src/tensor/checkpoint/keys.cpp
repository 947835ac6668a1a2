#include "tensor/checkpoint/keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <string_view>

#include "tensor/io/untrusted_input.hpp"

namespace rankwise::tensor {
namespace {

using Words = std::set<std::string_view>;

// Name components that DDP, torch.compile, FSDP and activation checkpointing insert, at any depth.
const Words kWrappers{"module.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_fpw_module."};
// Keys under which training scripts nest a state dict. Unlike "encoder.", they do not identify a tensor.
const Words kNestings{"app.", "base_model.", "checkpoint.", "model.", "model_state.", "model_state_dict.",
                      "net.", "network.",    "params.",     "state.", "state_dict.",  "weights."};
constexpr size_t kMaxPrefixDepth = 8;
constexpr int kMaxIterations = 4;
constexpr std::array kSides{"expected", "actual"};

/// One side's unpaired keys: the name to match, which may have had its wrappers removed, and the original key.
using UnpairedKeys = std::map<std::string, std::string>;
using UnpairedSides = std::array<UnpairedKeys, 2>;
using Prefixes = std::array<std::string, 2>;

std::string without_wrappers(std::string_view key, Words& dropped) {
  std::string name;
  for (size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.')) {
    const std::string_view word = key.substr(0, dot + 1);
    if (const auto wrapper = kWrappers.find(word); wrapper != kWrappers.end()) {
      dropped.insert(*wrapper);
    } else {
      name += word;
    }
    key.remove_prefix(dot + 1);
  }
  return name.append(key);
}

/// Calls `visit(prefix, rest, is_nesting)` for each split of `name` after a dot, and for the empty prefix. `is_nesting`
/// says that the prefix consists only of kNestings and kWrappers.
template <typename Visit>
void for_each_split(std::string_view name, const Visit& visit) {
  bool nesting = true;
  size_t split = 0;
  for (size_t depth = 0; depth <= kMaxPrefixDepth; ++depth) {
    visit(name.substr(0, split), name.substr(split), nesting);
    const size_t dot = name.find('.', split);
    if (dot == std::string_view::npos) {
      return;
    }
    const std::string_view word = name.substr(split, dot + 1 - split);
    nesting = nesting && (kNestings.contains(word) || kWrappers.contains(word));
    split = dot + 1;
  }
}

struct Candidate {
  Prefixes prefixes;
  size_t count = 0;
};

/// The pairs of prefixes whose removal pairs keys, best first. An arbitrary prefix is accepted only if removing it
/// matches all of one side's remaining keys, and more than the `paired` ones so far. The other side's prefix must then
/// be only nesting, or "encoder." would match "decoder.".
std::vector<Candidate> find_prefixes(const UnpairedSides& sides, size_t paired) {
  std::map<Prefixes, size_t> accepted;
  for (size_t side = 0; side < 2; ++side) {
    const UnpairedKeys& other = sides[1 - side];
    std::multimap<std::string_view, std::string_view> nestings_by_rest;
    for (const auto& entry : other) {
      for_each_split(entry.first, [&](std::string_view prefix, std::string_view rest, bool nesting) {
        if (nesting) {
          nestings_by_rest.emplace(rest, prefix);
        }
      });
    }
    std::map<std::pair<std::string_view, std::string_view>, std::pair<size_t, bool>> counts;
    for (const auto& entry : sides[side]) {
      for_each_split(entry.first, [&](std::string_view prefix, std::string_view rest, bool nesting) {
        for (auto [at, end] = nestings_by_rest.equal_range(rest); at != end; ++at) {
          auto& matches = counts[{prefix, at->second}];
          matches = {matches.first + 1, nesting};
        }
      });
    }
    for (const auto& [split, matches] : counts) {
      const auto [count, nesting] = matches;
      if (nesting || (count > paired && (count == other.size() || count == sides[side].size()))) {
        Prefixes prefixes;
        prefixes[side] = split.first;
        prefixes[1 - side] = split.second;
        accepted[prefixes] = count;
      }
    }
  }
  std::vector<Candidate> candidates;
  for (const auto& [prefixes, count] : accepted) {
    // Drop pairs with a common last component: "a.model." against "model." repeats "a." against "".
    const auto last_word = [](std::string_view prefix) {
      return prefix.substr(prefix.rfind('.', prefix.size() - 2) + 1);
    };
    if (prefixes[0].size() < 2 || prefixes[1].size() < 2 || last_word(prefixes[0]) != last_word(prefixes[1])) {
      candidates.push_back({prefixes, count});
    }
  }
  std::ranges::stable_sort(candidates, std::greater<>(), &Candidate::count);
  return candidates;
}

std::string describe_prefixes(const Prefixes& prefixes) {
  std::string text;
  for (size_t side = 0; side < 2; ++side) {
    if (!prefixes[side].empty()) {
      text += fmt::format("{}the prefix {} of {} keys", text.empty() ? "" : " and ", in_quotes(prefixes[side]),
                          kSides[side]);
    }
  }
  return text;
}

class KeyMatcher {
 public:
  KeyMatcher(const std::vector<std::string>& expected, const std::vector<std::string>& actual) {
    for (size_t side = 0; side < 2; ++side) {
      for (const std::string& key : side == 0 ? expected : actual) {
        sides_[side].emplace(key, key);
      }
    }
  }

  KeyMatch run() && {
    pair_all_or_equal();
    unwrap();
    pair_all_or_equal();
    for (int iteration = 0; iteration < kMaxIterations && pair_by_best_prefixes(); ++iteration) {
    }
    for (size_t side = 0; side < 2; ++side) {
      for (const auto& entry : sides_[side]) {
        unpaired(side).push_back(entry.second);
      }
      for (const std::string_view wrapper : dropped_[side]) {
        match_.stripped.push_back(fmt::format("the wrapper \"{}\" in {} keys", wrapper, kSides[side]));
      }
    }
    return std::move(match_);
  }

 private:
  std::vector<std::string>& unpaired(size_t side) { return side == 0 ? match_.only_expected : match_.only_actual; }

  void pair_by(const Prefixes& prefixes) {
    for (auto expected = sides_[0].begin(); expected != sides_[0].end();) {
      const auto actual = expected->first.starts_with(prefixes[0])
                              ? sides_[1].find(prefixes[1] + expected->first.substr(prefixes[0].size()))
                              : sides_[1].end();
      if (actual == sides_[1].end()) {
        ++expected;
        continue;
      }
      if (unwrapped_) {
        without_wrappers(expected->second, dropped_[0]);
        without_wrappers(actual->second, dropped_[1]);
      }
      match_.pairs.emplace_back(expected->second, actual->second);
      sides_[1].erase(actual);
      expected = sides_[0].erase(expected);
    }
    if (prefixes != Prefixes{}) {
      match_.stripped.push_back(describe_prefixes(prefixes));
    }
  }

  // A prefix that pairs every key wins over equal names, because "model.w" may be the other side's "w" even if that
  // side has a "model.w" too.
  void pair_all_or_equal() {
    const auto same_name = [](const auto& a, const auto& b) { return a.first == b.first; };
    if (sides_[0].size() == sides_[1].size() && match_.pairs.empty() &&
        !std::equal(sides_[0].begin(), sides_[0].end(), sides_[1].begin(), same_name)) {
      const std::vector<Candidate> candidates = find_prefixes(sides_, 0);
      if (!candidates.empty() && candidates[0].count == sides_[0].size()) {
        pair_by(candidates[0].prefixes);
      }
    }
    pair_by({});
  }

  void unwrap() {
    for (size_t side = 0; side < 2; ++side) {
      std::map<std::string, std::vector<std::string>> keys_by_name;
      Words ignored;
      for (const auto& entry : std::exchange(sides_[side], {})) {
        keys_by_name[without_wrappers(entry.second, ignored)].push_back(entry.second);
      }
      for (const auto& [name, keys] : keys_by_name) {
        if (keys.size() == 1) {
          sides_[side].emplace(name, keys[0]);
          continue;
        }
        unpaired(side).insert(unpaired(side).end(), keys.begin(), keys.end());
        if (match_.ambiguities.empty()) {
          match_.ambiguities.push_back(fmt::format("{} and {} differ only by wrappers, so neither was paired",
                                                   in_quotes(keys[0]), in_quotes(keys[1])));
        }
      }
    }
    unwrapped_ = true;
  }

  bool pair_by_best_prefixes() {
    const std::vector<Candidate> candidates = find_prefixes(sides_, match_.pairs.size());
    if (candidates.empty()) {
      return false;
    }
    if (candidates.size() > 1 && candidates[0].count == candidates[1].count) {
      match_.ambiguities.push_back(
          fmt::format("keys pair equally well without {} and without {}, so neither was removed",
                      describe_prefixes(candidates[0].prefixes), describe_prefixes(candidates[1].prefixes)));
      return false;
    }
    pair_by(candidates[0].prefixes);
    return true;
  }

  UnpairedSides sides_;
  bool unwrapped_ = false;
  std::array<Words, 2> dropped_;
  KeyMatch match_;
};

bool comes_before(const std::string& a, const std::string& b) { return ::strverscmp(a.c_str(), b.c_str()) < 0; }

// numpy.savez calls an array that was given no name "arr_0".
bool is_unnamed(const std::string& key) { return key.empty() || key == "arr_0"; }

}  // namespace

KeyMatch match_keys(const std::vector<std::string>& expected, const std::vector<std::string>& actual) {
  if (expected.size() == 1 && actual.size() == 1 && (is_unnamed(expected[0]) || is_unnamed(actual[0]))) {
    return {.pairs = {{expected[0], actual[0]}}};
  }
  KeyMatch match = KeyMatcher(expected, actual).run();
  std::ranges::stable_sort(match.pairs, comes_before, &std::pair<std::string, std::string>::first);
  std::ranges::stable_sort(match.only_expected, comes_before);
  std::ranges::stable_sort(match.only_actual, comes_before);
  return match;
}

}  // namespace rankwise::tensor
