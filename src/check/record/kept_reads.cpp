#include "check/record/kept_reads.hpp"

#include <atomic>
#include <thread>

#include "check/record/operator_watch.hpp"

namespace rankwise::check {
namespace {

struct ReadState {
  std::atomic<std::thread::id> thread;
  ByStorage<std::string> labels;
  std::set<std::string> read;
};

ReadState& read_state() {
  static ReadState& instance = *new ReadState;
  return instance;
}

// The operators of an average or a copy. Views, casts and norms also serve logging, which is no attempt at an update.
bool may_update(std::string_view name) {
  constexpr std::array kWords{"c10d::", "lerp", "mul", "add", "copy_"};
  return std::ranges::any_of(kWords, [&](const char* word) { return name.find(word) != name.npos; }) &&
         name.find("mm") == name.npos && name.find("matmul") == name.npos;
}

std::unique_ptr<at::ObserverContext> note_reads(const at::RecordFunction& function) {
  ReadState& state = read_state();
  if (state.thread == std::this_thread::get_id() && may_update(function.name())) {
    // A copy from the model, as for a checkpoint, leaves it as it is on purpose.
    const size_t count = std::string_view(function.name()) == "aten::copy_" ? 1 : function.inputs().size();
    for (const at::Tensor& tensor : tensors_among({function.inputs().data(), count})) {
      if (const std::string* label = state.labels.find(tensor)) {
        state.read.insert(*label);
      }
    }
  }
  return nullptr;
}

}  // namespace

void label_for_reads(const at::Tensor& data, const std::string& label) {
  if (has_own_storage(data)) {
    read_state().labels[data] = label;
  }
}

std::set<std::string> watch_reads(bool is_on) {
  static OperatorCallback callback(at::RecordFunctionCallback(note_reads).needsInputs(true));
  read_state().thread = is_on ? std::this_thread::get_id() : std::thread::id();
  callback.switch_to(is_on);
  return std::exchange(read_state().read, {});
}

}  // namespace rankwise::check
