#pragma once

#include <string>
#include <string_view>

namespace rankwise::failure {

/// Makes one line printable UTF-8. Drops escape sequences, control characters and invalid bytes, and puts ASCII in
/// place of the spaces and quotation marks that editors and browsers substitute.
class PlainText {
 public:
  /// The result lasts until the next call.
  std::string_view of(std::string_view line);

 private:
  std::string padded_;
  std::string plain_;
};

}  // namespace rankwise::failure
