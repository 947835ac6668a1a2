#include "check/replay/batch_size.hpp"

#include <algorithm>
#include <array>

#include "base/integers.hpp"
#include "base/lowercase.hpp"
#include "check/replay/plan.hpp"

namespace rankwise::check {
namespace {

// The value of `--name=4` or `name=4` follows the sign. Any other word is a value as a whole.
size_t start_of_value(const std::string& word) { return word.find('=') + 1; }

bool names_batch_size(const std::string& option) {
  std::string name = base::lowercase(option.substr(option.find_last_of('.') + 1));
  std::erase_if(name, [](char letter) { return letter == '-' || letter == '_' || letter == '+'; });
  const auto has = [&](const char* part) { return name.find(part) != name.npos; };
  constexpr std::array kSizes{"batchsize", "batchper", "batchgpu"};
  constexpr std::array kOthers{"val", "test"};
  const bool is_size = option == "-b" || name == "bs" || name.ends_with("bsz") || name.ends_with("batch") ||
                       std::ranges::any_of(kSizes, has);
  return is_size && std::ranges::none_of(kOthers, has);
}

}  // namespace

std::map<size_t, std::int64_t> joined_batch_sizes(const std::vector<std::string>& command,
                                                  const std::set<std::int64_t>& sizes, int factor) {
  std::map<size_t, std::int64_t> joined;
  for (size_t i = 1; i < command.size(); ++i) {
    const size_t start = start_of_value(command[i]);
    const std::string value = command[i].substr(start);
    const auto size = base::leading_integer<std::int64_t>(value);
    const bool has_option = start > 0 || command[i - 1].starts_with('-');
    if (has_option && size > 0 && std::to_string(size) == value && sizes.contains(size) &&
        names_batch_size(start > 0 ? command[i].substr(0, start - 1) : command[i - 1])) {
      joined[i] = size * factor;
    }
  }
  return joined;
}

std::vector<std::string> with_batch_sizes(std::vector<std::string> command, const nlohmann::json& replay) {
  if (!replay.contains(kReplayedBatchSizes)) {
    return command;
  }
  for (const auto& [place, size] : replay.at(kReplayedBatchSizes).get<std::map<size_t, std::int64_t>>()) {
    std::string& word = command.at(place);
    word = word.substr(0, start_of_value(word)) + std::to_string(size);
  }
  return command;
}

}  // namespace rankwise::check
