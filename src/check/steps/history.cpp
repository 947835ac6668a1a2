#include "check/steps/history.hpp"

#include <fcntl.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/atomic_file.hpp"
#include "base/error.hpp"
#include "check/steps/record_file.hpp"

namespace rankwise::check {

using nlohmann::json;
using report::Phase;

History read_history(const std::filesystem::path& file) {
  History history;
  std::map<std::string, std::vector<std::uint32_t>> last_names;
  read_records(file, 0, UINTMAX_MAX, [&](std::string_view bytes) {
    const json fields = json::from_msgpack(bytes);
    HistoryStep step{.optimizer = fields.at(0), .step = fields.at(1)};
    std::ranges::copy(fields.at(2).get<std::vector<HistoryName>>(), std::back_inserter(history.names));
    step.names = last_names[step.optimizer] =
        fields.at(3).is_null() ? last_names[step.optimizer] : fields[3].get<std::vector<std::uint32_t>>();
    step.digests.resize(step.names.size());
    const auto is_known = [&](std::uint32_t name) {
      return name < history.names.size() && history.names[name].first <= Phase::kState;
    };
    if (fields.at(4).get_binary().size() != step.digests.size() * sizeof(std::uint16_t) ||
        !std::ranges::all_of(step.names, is_known)) {
      throw base::Error(file.string() + " is damaged: a step does not fit the names");
    }
    std::ranges::copy(fields[4].get_binary(), reinterpret_cast<std::uint8_t*>(step.digests.data()));
    history.steps.push_back(std::move(step));
  });
  return history;
}

HistoryWriter::HistoryWriter(std::filesystem::path file, size_t most_bytes)
    : path_(std::move(file)), most_bytes_(most_bytes) {
  open();
}

void HistoryWriter::open() {
  file_ = base::Descriptor(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) {
    base::throw_errno("cannot write " + path_.string());
  }
}

// Most steps have the names of the one before.
std::string HistoryWriter::encode(const HistoryStep& step) {
  const bool has_same_names = std::exchange(last_names_[step.optimizer], step.names) == step.names;
  const auto* digests = reinterpret_cast<const std::uint8_t*>(step.digests.data());
  std::string bytes;
  json::to_msgpack(json::array({step.optimizer, step.step, std::exchange(unwritten_names_, {}),
                                has_same_names ? json() : json(step.names),
                                json::binary({digests, digests + (step.digests.size() * sizeof(std::uint16_t))})}),
                   bytes);
  return framed(bytes);
}

void HistoryWriter::append(const StepRecord& record) {
  if (record.step % stride_ != 0) {
    return;
  }
  HistoryStep step{.optimizer = record.optimizer, .step = record.step};
  const auto add = [&](Phase phase, const std::string& name, const tensor::Checksum& checksum) {
    const auto [place, is_new] = numbers_.try_emplace({phase, name}, static_cast<std::uint32_t>(numbers_.size()));
    if (is_new) {
      unwritten_names_.push_back(place->first);
    }
    step.names.push_back(place->second);
    step.digests.push_back(static_cast<std::uint16_t>((checksum.digest * 0x9E3779B97F4A7C15U) >> 48U));
  };
  for (const WatchedTensor& tensor : record.tensors) {
    if (tensor.is_trained) {
      add(Phase::kInit, tensor.name, tensor.value);
    }
  }
  std::ranges::for_each(record.inputs,
                        [&](const NamedChecksum& each) { add(Phase::kInput, each.name, each.checksum); });
  std::ranges::for_each(record.outputs,
                        [&](const NamedChecksum& each) { add(Phase::kForward, each.name, each.checksum); });
  for (const WatchedTensor& tensor : record.tensors | std::views::reverse) {
    if (tensor.is_trained) {
      add(Phase::kBackward, tensor.name, tensor.gradient.value_or(tensor::Checksum{}));
    }
  }
  const std::vector<double>& rates = record.learning_rates;
  add(Phase::kState, "the learning rate",
      tensor::checksum_of(
          {tensor::DType::kF64, {std::ssize(rates)}, reinterpret_cast<const std::byte*>(rates.data())}));
  const std::string bytes = encode(step);
  base::write_all(file_.get(), bytes, "cannot write " + path_.string());
  bytes_ += bytes.size();
  if (bytes_ > most_bytes_) {
    thin_out();
  }
}

// A program that keeps making optimizers has only first steps, of which the last are then dropped.
void HistoryWriter::thin_out() {
  History history = read_history(path_);
  const size_t before = history.steps.size();
  stride_ *= stride_ < INT32_MAX ? 2 : 1;
  std::erase_if(history.steps, [&](const HistoryStep& step) { return step.step % stride_ != 0; });
  history.steps.resize(std::min(history.steps.size(), (3 * before / 4) + 1));
  unwritten_names_ = std::move(history.names);
  last_names_.clear();
  base::AtomicFile thinner(path_);
  std::string bytes;
  std::ranges::for_each(history.steps, [&](const HistoryStep& step) { bytes += encode(step); });
  thinner.append(bytes);
  thinner.publish();
  bytes_ = bytes.size();
  open();
}

}  // namespace rankwise::check
