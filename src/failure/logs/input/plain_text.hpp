#pragma once

#include <string>
#include <string_view>

namespace rankwise::failure {

/// Makes one line valid UTF-8: without escape sequences, control characters and invalid bytes, and with ASCII in the
/// place of the spaces and quotation marks that editors and browsers put in.
class PlainText {
 public:
  /// The result lasts until the next call.
  std::string_view of(std::string_view line);

 private:
  std::string padded_;
  std::string plain_;
};

}  // namespace rankwise::failure
