#include "check/judge/flat_search.hpp"

#include <algorithm>
#include <optional>

#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

constexpr std::int64_t kWindow = tuning::kFlatWindow;

struct Place {
  size_t tensor = 0;
  std::int64_t offset = 0;
};

class Search {
 public:
  Search(const tensor::TensorView& flat, const std::vector<tensor::TensorView>& tensors)
      : flat_(flat), size_(flat.numel()), tensors_(tensors), found_(tensors.size()) {}

  std::vector<Spans> run() {
    int misses = 0;
    for (std::int64_t at = 0; at + kWindow <= size_ && misses < tuning::kMostFlatMisses;) {
      if (!is_telling(at)) {
        ++at;
      } else if (const auto place = locate(at)) {
        extend_back(at, *place);
        at = done_ = extend(at, *place);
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
  [[nodiscard]] bool is_telling(std::int64_t at) const {
    for (std::int64_t i = 1; i < kWindow; ++i) {
      if (flat_.at(at + i) == flat_.at(at + i - 1)) {
        return false;
      }
    }
    return true;
  }

  // How many elements agree, going in `direction` from the two starts, up to `most`.
  [[nodiscard]] std::int64_t agreeing(std::int64_t at, Place place, int direction, std::int64_t most) const {
    std::int64_t count = 0;
    while (count < most &&
           flat_.at(at + (direction * count)) == tensors_[place.tensor].at(place.offset + (direction * count))) {
      ++count;
    }
    return count;
  }

  // Starts where the last run ended, since the next is seldom far.
  std::optional<Place> locate(std::int64_t at) {
    const double first = flat_.at(at);
    for (size_t turn = 0; turn <= tensors_.size(); ++turn) {
      const size_t index = (last_.tensor + turn) % tensors_.size();
      const tensor::TensorView& tensor = tensors_[index];
      const std::int64_t end = tensor.numel() - kWindow;
      for (std::int64_t offset = turn == 0 ? last_.offset : 0; offset <= end; ++offset) {
        if (tensor.at(offset) == first && agreeing(at, {index, offset}, 1, kWindow) == kWindow) {
          return Place{index, offset};
        }
      }
    }
    return std::nullopt;
  }

  void extend_back(std::int64_t at, Place place) {
    for (bool inside = true;; inside = false) {
      const std::int64_t most = std::min(at - done_, place.offset);
      const std::int64_t count = agreeing(at - 1, {place.tensor, place.offset - 1}, -1, most);
      if (count < most && !inside) {
        return;
      }
      at -= count;
      found_[place.tensor].push_back({.actual = at, .expected = place.offset - count, .count = count});
      if (count < place.offset || place.tensor == 0) {
        return;
      }
      place = {place.tensor - 1, tensors_[place.tensor - 1].numel()};
    }
  }

  std::int64_t extend(std::int64_t at, Place place) {
    for (bool inside = true; place.tensor < tensors_.size(); inside = false) {
      const std::int64_t left = tensors_[place.tensor].numel() - place.offset;
      const std::int64_t most = std::min(size_ - at, left);
      const std::int64_t count = agreeing(at, place, 1, most);
      if (count < most && !inside) {
        break;
      }
      found_[place.tensor].push_back({.actual = at, .expected = place.offset, .count = count});
      at += count;
      last_ = {place.tensor, place.offset + count};
      if (count < left) {
        break;
      }
      place = {place.tensor + 1, 0};
    }
    return at;
  }

  const tensor::TensorView& flat_;
  std::int64_t size_;
  const std::vector<tensor::TensorView>& tensors_;
  std::vector<Spans> found_;
  std::int64_t done_ = 0;
  Place last_;
};

// Empty unless `part` has the values of every `count`-th block from the one at `start`. What is left over is padding.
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
    for (std::int64_t turn = 0; part.numel() % block == 0 && turn < count; ++turn) {
      if (Spans spans = equal_blocks(part, whole, turn * block, block, count); !spans.empty()) {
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
  return tensors.empty() ? std::vector<Spans>{} : Search(flat, tensors).run();
}

}  // namespace rankwise::check
