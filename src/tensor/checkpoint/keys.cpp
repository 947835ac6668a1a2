#include "tensor/checkpoint/keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <string_view>

#include "tensor/io/container.hpp"

namespace rankwise::tensor {
namespace {

using Words = std::set<std::string_view>;

// What DDP, torch.compile, FSDP and activation checkpointing put into a name, at any depth.
const Words kWrappers{"module.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_fpw_module."};
// What training scripts nest a state dict under. Unlike "encoder.", these say nothing of which tensor it is.
const Words kNestings{"app.", "base_model.", "checkpoint.", "model.", "model_state.", "model_state_dict.",
                      "net.", "network.",    "params.",     "state.", "state_dict.",  "weights."};
constexpr size_t kDeepestPrefix = 8;
constexpr int kMostRounds = 4;
constexpr std::array kSides{"expected", "actual"};

/// One side's keys that are still unpaired, by the name under which they seek a partner.
using Pool = std::map<std::string, std::string>;
using Pools = std::array<Pool, 2>;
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

/// Calls `visit(prefix, rest, is_nesting)` for each way to cut `name` after a dot, and for the empty prefix.
template <typename Visit>
void for_each_cut(std::string_view name, const Visit& visit) {
  bool nesting = true;
  size_t cut = 0;
  for (size_t depth = 0; depth <= kDeepestPrefix; ++depth) {
    visit(name.substr(0, cut), name.substr(cut), nesting);
    const size_t dot = name.find('.', cut);
    if (dot == std::string_view::npos) {
      return;
    }
    const std::string_view word = name.substr(cut, dot + 1 - cut);
    nesting = nesting && (kNestings.contains(word) || kWrappers.contains(word));
    cut = dot + 1;
  }
}

struct Candidate {
  Prefixes prefixes;
  size_t count = 0;
};

/// The prefixes whose removal pairs keys, best first. Any prefix may go if that accounts for a whole side, and for more
/// keys than are `paired` without it. The other side's must be mere nesting, or "encoder." would match "decoder.".
std::vector<Candidate> find_prefixes(const Pools& pools, size_t paired) {
  std::map<Prefixes, size_t> accepted;
  for (size_t side = 0; side < 2; ++side) {
    const Pool& other = pools[1 - side];
    std::multimap<std::string_view, std::string_view> nestings_by_rest;
    for (const auto& entry : other) {
      for_each_cut(entry.first, [&](std::string_view prefix, std::string_view rest, bool nesting) {
        if (nesting) {
          nestings_by_rest.emplace(rest, prefix);
        }
      });
    }
    std::map<std::pair<std::string_view, std::string_view>, std::pair<size_t, bool>> counts;
    for (const auto& entry : pools[side]) {
      for_each_cut(entry.first, [&](std::string_view prefix, std::string_view rest, bool nesting) {
        for (auto [at, end] = nestings_by_rest.equal_range(rest); at != end; ++at) {
          auto& tally = counts[{prefix, at->second}];
          tally = {tally.first + 1, nesting};
        }
      });
    }
    for (const auto& [cut, tally] : counts) {
      const auto [count, nesting] = tally;
      if (nesting || (count > paired && (count == other.size() || count == pools[side].size()))) {
        Prefixes prefixes;
        prefixes[side] = cut.first;
        prefixes[1 - side] = cut.second;
        accepted[prefixes] = count;
      }
    }
  }
  std::vector<Candidate> candidates;
  for (const auto& [prefixes, count] : accepted) {
    // "a.model." against "model." is only "a." against nothing, cut later.
    const auto last_word = [](std::string_view prefix) {
      return prefix.substr(prefix.rfind('.', prefix.size() - 2) + 1);
    };
    if (prefixes[0].size() < 2 || prefixes[1].size() < 2 || last_word(prefixes[0]) != last_word(prefixes[1])) {
      candidates.push_back({prefixes, count});
    }
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const auto& a, const auto& b) { return a.count > b.count; });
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

class Matcher {
 public:
  Matcher(const std::vector<std::string>& expected, const std::vector<std::string>& actual) {
    for (size_t side = 0; side < 2; ++side) {
      for (const std::string& key : side == 0 ? expected : actual) {
        pools_[side].emplace(key, key);
      }
    }
  }

  KeyMatch run() && {
    pair_all_or_equal();
    unwrap();
    pair_all_or_equal();
    for (int round = 0; round < kMostRounds && pair_by_best_prefixes(); ++round) {
    }
    for (size_t side = 0; side < 2; ++side) {
      for (const auto& entry : pools_[side]) {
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
    for (auto mine = pools_[0].begin(); mine != pools_[0].end();) {
      const auto theirs = mine->first.starts_with(prefixes[0])
                              ? pools_[1].find(prefixes[1] + mine->first.substr(prefixes[0].size()))
                              : pools_[1].end();
      if (theirs == pools_[1].end()) {
        ++mine;
        continue;
      }
      if (unwrapped_) {
        without_wrappers(mine->second, dropped_[0]);
        without_wrappers(theirs->second, dropped_[1]);
      }
      match_.pairs.emplace_back(mine->second, theirs->second);
      pools_[1].erase(theirs);
      mine = pools_[0].erase(mine);
    }
    if (prefixes != Prefixes{}) {
      match_.stripped.push_back(describe_prefixes(prefixes));
    }
  }

  // A prefix that pairs every key beats equal names: "model.w" may be one side's "w" and also a key of its own.
  void pair_all_or_equal() {
    const auto same_name = [](const auto& a, const auto& b) { return a.first == b.first; };
    if (pools_[0].size() == pools_[1].size() && match_.pairs.empty() &&
        !std::equal(pools_[0].begin(), pools_[0].end(), pools_[1].begin(), same_name)) {
      const std::vector<Candidate> candidates = find_prefixes(pools_, 0);
      if (!candidates.empty() && candidates[0].count == pools_[0].size()) {
        pair_by(candidates[0].prefixes);
      }
    }
    pair_by({});
  }

  void unwrap() {
    for (size_t side = 0; side < 2; ++side) {
      std::map<std::string, std::vector<std::string>> keys_by_name;
      Words ignored;
      for (const auto& entry : std::exchange(pools_[side], {})) {
        keys_by_name[without_wrappers(entry.second, ignored)].push_back(entry.second);
      }
      for (const auto& [name, keys] : keys_by_name) {
        if (keys.size() == 1) {
          pools_[side].emplace(name, keys[0]);
          continue;
        }
        unpaired(side).insert(unpaired(side).end(), keys.begin(), keys.end());
        if (match_.doubts.empty()) {
          match_.doubts.push_back(fmt::format("{} and {} differ only by wrappers, so neither was paired",
                                              in_quotes(keys[0]), in_quotes(keys[1])));
        }
      }
    }
    unwrapped_ = true;
  }

  bool pair_by_best_prefixes() {
    const std::vector<Candidate> candidates = find_prefixes(pools_, match_.pairs.size());
    if (candidates.empty()) {
      return false;
    }
    if (candidates.size() > 1 && candidates[0].count == candidates[1].count) {
      match_.doubts.push_back(fmt::format("keys pair equally well without {} and without {}, so neither was removed",
                                          describe_prefixes(candidates[0].prefixes),
                                          describe_prefixes(candidates[1].prefixes)));
      return false;
    }
    pair_by(candidates[0].prefixes);
    return true;
  }

  Pools pools_;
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
  KeyMatch match = Matcher(expected, actual).run();
  std::stable_sort(match.pairs.begin(), match.pairs.end(),
                   [](const auto& a, const auto& b) { return comes_before(a.first, b.first); });
  std::stable_sort(match.only_expected.begin(), match.only_expected.end(), comes_before);
  std::stable_sort(match.only_actual.begin(), match.only_actual.end(), comes_before);
  return match;
}

}  // namespace rankwise::tensor
