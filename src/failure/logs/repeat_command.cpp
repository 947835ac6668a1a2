#include "failure/logs/repeat_command.hpp"

#include <re2/re2.h>

#include <sstream>

namespace rankwise::failure {

std::vector<std::string> repeat_command(const Episode& episode) {
  static const RE2 kOfTest(R"((?:PYTORCH_\w+=[\w.,-]* )*python [\w./][\w./-]*\.py (?:-k )?\w[\w.]*)");
  static const RE2 kOfJob(R"(torchrun(?: [\w./=:,@+-]+)+)");
  static const RE2 kTestId(R"([\w./][\w./-]*\.py(?:::\w+)+(?:\[[\w .,:=+()/-]*\])?)");
  static const RE2 kName(R"(\w+(?:\.\w+)*)");
  if (RE2::FullMatch(episode.command, kOfTest) || RE2::FullMatch(episode.command, kOfJob)) {
    std::vector<std::string> words(episode.command.starts_with("PYTORCH_") ? 1 : 0, "env");
    std::istringstream stream(episode.command);
    for (std::string word; stream >> word;) {
      words.push_back(word);
    }
    return words;
  }
  if (RE2::FullMatch(test_id(episode), kTestId)) {
    return {"pytest", test_id(episode)};
  }
  if (!RE2::FullMatch(episode.name, kName) || episode.name.find("test") == std::string::npos) {
    return {};
  }
  if (episode.module != "__main__" && RE2::FullMatch(episode.module, kName)) {
    return {"python", "-m", "unittest", episode.module + "." + episode.name};
  }
  std::string words = episode.name;
  RE2::GlobalReplace(&words, R"(\.)", " and ");
  return {"pytest", "-k", words};
}

}  // namespace rankwise::failure
