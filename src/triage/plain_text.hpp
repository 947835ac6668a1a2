#pragma once

#include <string>
#include <string_view>

namespace rankwise {

/// Replaces `plain` by the text of one line as valid UTF-8: without escape sequences, control characters and invalid
/// bytes, and with ASCII in the place of the spaces and quotation marks that editors and browsers put in.
void make_plain(std::string_view line, std::string& plain);

}  // namespace rankwise
