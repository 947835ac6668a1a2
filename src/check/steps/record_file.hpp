#pragma once

#include <filesystem>
#include <functional>
#include <string>

// A file of records, each after its length, that one process appends to while others read.
namespace rankwise::check {

/// `record` with its length in front.
std::string framed(const std::string& record);

/// Visits the complete records from `offset` on, until it has read `most_bytes`, and returns the offset after the last.
/// A file that does not exist has none. Throws an Error that names the file if `visit` cannot decode one.
std::uintmax_t read_records(const std::filesystem::path& file, std::uintmax_t offset, std::uintmax_t most_bytes,
                            const std::function<void(std::string_view)>& visit);

}  // namespace rankwise::check
