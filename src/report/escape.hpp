#pragma once

#include <string>
#include <vector>

// Escaping of users' text for each place where a report shows it.
namespace rankwise::report {

/// Like `printable`, with newlines escaped too, so that a name cannot pose as another line of the report.
std::string one_line(const std::string& text);

/// Printable text for an HTML element or a quoted attribute.
std::string escape_html(const std::string& text);

/// One printable line that a shell splits back into `arguments`.
std::string shell_command(const std::vector<std::string>& arguments);

}  // namespace rankwise::report
