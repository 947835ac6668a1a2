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

  explicit Vote(std::vector<std::vector<Item>> grouped) : groups(std::move(grouped)) {
    std::ranges::stable_sort(groups, std::greater(), std::ranges::size);
  }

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

  [[nodiscard]] std::vector<Item> in_groups_of_at_most(size_t size) const {
    std::vector<Item> items;
    for (const std::vector<Item>& group : groups) {
      if (group.size() <= size) {
        items.insert(items.end(), group.begin(), group.end());
      }
    }
    return items;
  }

  /// The items outside the largest group, or all items if the vote is tied.
  [[nodiscard]] std::vector<Item> minority() const {
    return in_groups_of_at_most(is_unanimous() ? 0 : groups[1].size());
  }
};

}  // namespace rankwise::failure
