#include "check/align/flat_search.hpp"

#include <algorithm>

#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

constexpr std::int64_t kWindow = tuning::kFlatWindow;

struct Position {
  size_t tensor = 0;
  std::int64_t offset = 0;
};

class RunSearch {
 public:
  RunSearch(const tensor::TensorView& flat, const std::vector<tensor::TensorView>& tensors)
      : flat_(flat), size_(flat.numel()), tensors_(tensors), found_(tensors.size()) {}

  std::vector<Spans> run() {
    int misses = 0;
    for (std::int64_t at = 0; at + kWindow <= size_ && misses < tuning::kMaxFlatMisses;) {
      if (!is_distinctive(at)) {
        ++at;
      } else if (const auto position = locate(at)) {
        extend_back(at, *position);
        at = done_ = extend_forward(at, *position);
        misses = 0;
      } else {  // The window may straddle two tensors.
        at += kWindow;
        ++misses;
      }
    }
    for (Spans& spans : found_) {
      sort_and_merge(spans);
    }
    return std::move(found_);
  }

 private:
  [[nodiscard]] bool is_distinctive(std::int64_t at) const {
    for (std::int64_t i = 1; i < kWindow; ++i) {
      if (flat_.at(at + i) == flat_.at(at + i - 1)) {
        return false;
      }
    }
    return true;
  }

  // The number of equal elements in `direction` from `at` and `position`, up to `max_count`.
  [[nodiscard]] std::int64_t count_equal(std::int64_t at, Position position, int direction,
                                         std::int64_t max_count) const {
    std::int64_t count = 0;
    while (count < max_count &&
           flat_.at(at + (direction * count)) == tensors_[position.tensor].at(position.offset + (direction * count))) {
      ++count;
    }
    return count;
  }

  // Searches from the end of the previous match, since the next match is seldom far from it.
  std::optional<Position> locate(std::int64_t at) {
    const double first = flat_.at(at);
    for (size_t nth = 0; nth <= tensors_.size(); ++nth) {
      const size_t index = (last_.tensor + nth) % tensors_.size();
      const tensor::TensorView& tensor = tensors_[index];
      const std::int64_t end = tensor.numel() - kWindow;
      for (std::int64_t offset = nth == 0 ? last_.offset : 0; offset <= end; ++offset) {
        if (tensor.at(offset) == first && count_equal(at, {index, offset}, 1, kWindow) == kWindow) {
          return Position{index, offset};
        }
      }
    }
    return std::nullopt;
  }

  void extend_back(std::int64_t at, Position position) {
    for (bool inside = true;; inside = false) {
      const std::int64_t max_count = std::min(at - done_, position.offset);
      const std::int64_t count = count_equal(at - 1, {position.tensor, position.offset - 1}, -1, max_count);
      if (count < max_count && !inside) {
        return;
      }
      at -= count;
      found_[position.tensor].push_back({.actual = at, .expected = position.offset - count, .count = count});
      if (count < position.offset || position.tensor == 0) {
        return;
      }
      position = {position.tensor - 1, tensors_[position.tensor - 1].numel()};
    }
  }

  std::int64_t extend_forward(std::int64_t at, Position position) {
    for (bool inside = true; position.tensor < tensors_.size(); inside = false) {
      const std::int64_t left = tensors_[position.tensor].numel() - position.offset;
      const std::int64_t max_count = std::min(size_ - at, left);
      const std::int64_t count = count_equal(at, position, 1, max_count);
      if (count < max_count && !inside) {
        break;
      }
      found_[position.tensor].push_back({.actual = at, .expected = position.offset, .count = count});
      at += count;
      last_ = {position.tensor, position.offset + count};
      if (count < left) {
        break;
      }
      position = {position.tensor + 1, 0};
    }
    return at;
  }

  const tensor::TensorView& flat_;
  std::int64_t size_;
  const std::vector<tensor::TensorView>& tensors_;
  std::vector<Spans> found_;
  std::int64_t done_ = 0;
  Position last_;
};

// The spans of every `count`-th block from `start`, or none if `part` has other values. The rest of it is padding.
Spans equal_blocks(const tensor::TensorView& part, const tensor::TensorView& whole, std::int64_t start,
                   std::int64_t block, std::int64_t count) {
  Spans spans;
  for (std::int64_t at = 0; at < part.numel() && start < whole.numel(); at += block, start += block * count) {
    spans.push_back({.actual = at, .expected = start, .count = std::min(block, whole.numel() - start)});
    for (std::int64_t i = 0; i < spans.back().count; ++i) {
      if (part.at(at + i) != whole.at(start + i)) {
        return {};
      }
    }
  }
  return spans;
}

}  // namespace

Spans find_blocks(const tensor::TensorView& part, const tensor::TensorView& whole, std::int64_t count) {
  Spans found;
  for (std::int64_t block = 1; 2 * block <= part.numel(); ++block) {
    for (std::int64_t nth = 0; part.numel() % block == 0 && nth < count; ++nth) {
      if (Spans spans = equal_blocks(part, whole, nth * block, block, count); !spans.empty()) {
        if (!found.empty()) {
          return {};
        }
        found = std::move(spans);
      }
    }
  }
  return found;
}

std::vector<Spans> find_runs(const tensor::TensorView& flat, const std::vector<tensor::TensorView>& tensors) {
  return tensors.empty() ? std::vector<Spans>{} : RunSearch(flat, tensors).run();
}

}  // namespace rankwise::check
