#include "check/replay/batch_size.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/integers.hpp"
#include "base/lowercase.hpp"
#include "check/replay/plan.hpp"

namespace rankwise::check {
namespace {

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

JoinedBatchSize joined_batch_size(const std::vector<std::string>& command, const std::string& defaults,
                                  const std::set<std::int64_t>& sizes, int factor) {
  JoinedBatchSize joined;
  const auto add = [&](size_t place, const std::string& before, const std::string& word) {
    const size_t start = word.find('=') + 1;  // Zero for a word that is only a value.
    const auto size = base::leading_integer<std::int64_t>(word.substr(start));
    if ((start > 0 || before.starts_with('-')) && size > 0 && std::to_string(size) == word.substr(start) &&
        sizes.contains(size) && names_batch_size(start > 0 ? word.substr(0, start - 1) : before)) {
      joined.size = size * factor;
      joined.words[place] = word.substr(0, start) + std::to_string(joined.size);
    }
  };
  for (size_t i = 1; i < command.size(); ++i) {
    add(i, command[i - 1], command[i]);
  }
  std::istringstream others(joined.words.empty() ? defaults : "");
  for (std::string word; others >> word;) {
    add(command.size() + joined.words.size(), "", word);
  }
  return joined;
}

std::vector<std::string> with_batch_size(std::vector<std::string> command, const nlohmann::json& replay) {
  if (!replay.contains(kReplayedBatchSize)) {
    return command;
  }
  for (const auto& [place, word] : replay.at(kReplayedBatchSize).get<std::map<size_t, std::string>>()) {
    command.resize(std::max(command.size(), place + 1));
    command[place] = word;
  }
  return command;
}

}  // namespace rankwise::check
