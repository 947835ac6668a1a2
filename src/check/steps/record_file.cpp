#include "check/steps/record_file.hpp"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.hpp"

namespace rankwise::check {

std::string framed(const std::string& record) {
  const auto length = static_cast<std::uint32_t>(record.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + record;
}

std::uintmax_t read_records(const std::filesystem::path& file, std::uintmax_t offset, std::uintmax_t most_bytes,
                            const std::function<void(std::string_view)>& visit) {
  std::ifstream stream(file, std::ios::binary | std::ios::ate);
  const std::uintmax_t size = std::max<std::streamoff>(0, stream.tellg());
  stream.seekg(static_cast<std::streamoff>(offset));
  std::string record;
  std::uint32_t length = 0;
  for (const std::uintmax_t start = offset; offset - start < most_bytes; offset += sizeof(length) + length) {
    if (!stream.read(reinterpret_cast<char*>(&length), sizeof(length)) || length == 0 ||
        offset + sizeof(length) + length > size) {
      break;
    }
    record.resize(length);
    stream.read(record.data(), length);
    try {
      visit(record);
    } catch (const nlohmann::json::exception& error) {
      throw base::Error(fmt::format("{} is damaged at byte {}: {}", file.string(), offset, error.what()));
    }
  }
  return offset;
}

}  // namespace rankwise::check
