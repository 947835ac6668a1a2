#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

namespace rankwise::failure {

/// Groups items by a key, to find the ranks that differ from the rest.
template <typename Item>
struct Vote {
  /// Largest first. Groups of equal size, and the items within a group, stay in order of appearance.
  std::vector<std::vector<Item>> groups;

  template <typename Key>
  Vote(const std::vector<Item>& items, const Key& key) {
    std::map<std::decay_t<decltype(key(items[0]))>, size_t> indices;
    for (const Item& item : items) {
      const auto [entry, is_new] = indices.emplace(key(item), groups.size());
      (is_new ? groups.emplace_back() : groups[entry->second]).push_back(item);
    }
    std::ranges::stable_sort(groups, std::greater(), std::ranges::size);
  }

  [[nodiscard]] bool is_unanimous() const { return groups.size() < 2; }
  [[nodiscard]] bool is_tied() const { return !is_unanimous() && groups[0].size() == groups[1].size(); }

  /// The items outside the largest group, or all items if the vote is tied.
  [[nodiscard]] std::vector<Item> minority() const {
    std::vector<Item> items;
    for (size_t i = is_tied() ? 0 : 1; i < groups.size(); ++i) {
      items.insert(items.end(), groups[i].begin(), groups[i].end());
    }
    return items;
  }
};

}  // namespace rankwise::failure
