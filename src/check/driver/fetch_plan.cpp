#include "check/driver/fetch_plan.hpp"

#include <algorithm>
#include <set>

#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

// The keys reach the ranks in one variable, which may not be longer than 128 KiB.
constexpr size_t kMaxKeyBytes = 48 << 10;

class Chooser {
 public:
  /// Adds those of `tensors` that are still to be fetched, in order, as long as `bytes` last.
  void choose(const std::vector<RecordedTensor>& tensors, std::uintmax_t bytes, std::vector<RecordedTensor>& chosen) {
    for (const RecordedTensor& tensor : tensors) {
      const std::uintmax_t size = hashes_.contains(tensor.event->hash) ? 0 : whole_bytes(*tensor.event);
      const size_t key_bytes = keys_.contains(tensor.event->key) ? 0 : tensor.event->key.size();
      if (!tensor.has_whole() && size <= bytes && key_bytes_ + key_bytes <= kMaxKeyBytes &&
          events_.insert(tensor.event).second) {
        hashes_.insert(tensor.event->hash);
        keys_.insert(tensor.event->key);
        bytes -= size;
        key_bytes_ += key_bytes;
        chosen.push_back(tensor);
      }
    }
  }

 private:
  std::set<const TensorEvent*> events_;
  std::set<std::string> hashes_;
  std::set<std::string> keys_;
  size_t key_bytes_ = 0;
};

std::vector<RecordedTensor> wanted_of(const Run& run) {
  std::vector<RecordedTensor> tensors;
  for (const TensorEvent* event : run.wanted) {
    const auto has_event = [&](const RankLog& log) { return log.find(event->key) == event; };
    if (const auto log = std::ranges::find_if(run.ranks, has_event); log != run.ranks.end()) {
      tensors.push_back({&run, &*log, event});
    }
  }
  return tensors;
}

}  // namespace

std::uintmax_t whole_bytes(const TensorEvent& event) {
  return tensor::numel_of(event.shape) * tensor::size_of(event.dtype);
}

FetchPlan plan_fetch(const Comparison& comparison, const Judgement& judgement, std::uintmax_t free_bytes) {
  const std::uintmax_t to_decide = std::min(free_bytes / 4, tuning::kBytesFetchedToDecide);
  const TensorPair* first = judgement.first();
  FetchPlan plan;
  Chooser chooser;
  if (first != nullptr) {
    std::vector<RecordedTensor> suspect = first->terms();
    std::ranges::copy(first->previous.value_or(TensorSum{}).terms, std::back_inserter(suspect));
    chooser.choose(suspect, free_bytes / 4, plan.decisive);
  }
  // A fault may have begun in an output that could not be compared. A pass only lists those.
  std::vector<RecordedTensor> outputs = comparison.unaligned_outputs;
  std::erase_if(outputs, [&](const RecordedTensor& output) {
    return is_pass(judgement.report) ||
           (first != nullptr && (output.event->iteration > first->iteration || first->phase == Phase::kInit));
  });
  std::ranges::stable_sort(outputs, {}, [&](const RecordedTensor& output) {
    return first != nullptr && output.event->iteration < first->iteration;
  });
  chooser.choose(outputs, to_decide, plan.decisive);
  for (const Run* run : {comparison.reference, comparison.actual}) {
    if (is_mismatch(judgement.report)) {
      chooser.choose(wanted_of(*run), std::min(free_bytes / 8, tuning::kBytesFetchedToExplain / 2), plan.helpful);
    } else {
      chooser.choose(wanted_of(*run), to_decide / 2, plan.decisive);
    }
  }
  return plan;
}

std::vector<std::string> keys_of(const std::vector<RecordedTensor>& tensors, const Run* run, bool in_every_step) {
  std::vector<std::string> keys;
  for (const RecordedTensor& tensor : tensors) {
    const std::string& key = tensor.event->key;
    const size_t digits =
        in_every_step && key.find_first_of("*?[\\") == key.npos ? key.find_first_not_of("0123456789") : 0;
    if ((run == nullptr || tensor.run == run) && !tensor.has_whole()) {
      keys.push_back(digits > 0 ? "*" + key.substr(digits) : key);
    }
  }
  return shortened(keys);
}

std::vector<std::string> shortened(const std::vector<std::string>& keys) {
  const std::set<std::string> distinct(keys.begin(), keys.end());
  std::set<std::string> roles;
  size_t bytes = 0;
  for (const std::string& key : distinct) {
    bytes += key.size();
    roles.insert(key.substr(0, key.find('/', key.find_first_not_of("*/0123456789"))) + "/*");
  }
  const std::set<std::string>& chosen = bytes > kMaxKeyBytes ? roles : distinct;
  return {chosen.begin(), chosen.end()};
}

}  // namespace rankwise::check
