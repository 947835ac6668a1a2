#include "failure/logs/repeat_command.hpp"

#include <re2/re2.h>

#include <sstream>

namespace rankwise::failure {

std::vector<std::string> repeat_command(const LogScope& scope) {
  static const RE2 kOfTest(R"((?:PYTORCH_\w+=[\w.,-]* )*python [\w./][\w./-]*\.py (?:-k )?\w[\w.]*)");
  static const RE2 kOfJob(R"(torchrun(?: [\w./=:,@+-]+)+)");
  static const RE2 kTestId(R"([\w./][\w./-]*\.py(?:::\w+)+(?:\[[\w .,:=+()/-]*\])?)");
  static const RE2 kName(R"(\w+(?:\.\w+)*)");
  if (RE2::FullMatch(scope.command, kOfTest) || RE2::FullMatch(scope.command, kOfJob)) {
    std::vector<std::string> words(scope.command.starts_with("PYTORCH_") ? 1 : 0, "env");
    std::istringstream stream(scope.command);
    for (std::string word; stream >> word;) {
      words.push_back(word);
    }
    return words;
  }
  if (RE2::FullMatch(test_id(scope), kTestId)) {
    return {"pytest", test_id(scope)};
  }
  if (!RE2::FullMatch(scope.name, kName) || scope.name.find("test") == std::string::npos) {
    return {};
  }
  if (scope.module != "__main__" && RE2::FullMatch(scope.module, kName)) {
    return {"python", "-m", "unittest", scope.module + "." + scope.name};
  }
  std::string words = scope.name;
  RE2::GlobalReplace(&words, R"(\.)", " and ");
  return {"pytest", "-k", words};
}

}  // namespace rankwise::failure
