#include "failure/logs/input/file_kind.hpp"

#include <algorithm>
#include <array>

namespace rankwise::failure {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view bytes;
  FileKind kind;
};

constexpr std::string_view kUnpack = "unpack it, and name the folder";

constexpr auto kSignatures = std::to_array<Signature>({
    // torch.save stores its members uncompressed and without dates, which sets its files apart from an archive of logs.
    {0, "PK\x03\x04\0\0\x08\x08\0\0\0\0\0\0"sv, {"a PyTorch checkpoint"}},
    {0, "PK\x03\x04", {"a zip archive", kUnpack}},
    {0, "PK\x05\x06", {"a zip archive", kUnpack}},
    {0, "7z\xbc\xaf\x27\x1c", {"a 7z archive", kUnpack}},
    {257, "ustar\0"sv, {"a tar archive", kUnpack}},
    {257, "ustar  \0"sv, {"a tar archive", kUnpack}},
    {0, "\x28\xb5\x2f\xfd", {"compressed with zstd", "pipe it through zstd -dc"}},
    {0, "\xfd\x37zXZ", {"compressed with xz", "pipe it through xz -dc"}},
    {4, "1AY&SY", {"compressed with bzip2", "pipe it through bzip2 -dc"}},
    {0, "\x04\x22\x4d\x18", {"compressed with lz4", "pipe it through lz4 -dc"}},
    {0, "\177ELF", {"an executable, a library or a core dump"}},
    {0, "\xcf\xfa\xed\xfe", {"an executable or a library"}},
    {0, "MZ\x90\0"sv, {"an executable or a library"}},
    {0, "\x89PNG", {"an image"}},
    {0, "\xff\xd8\xff", {"an image"}},
    {0, "%PDF-", {"a PDF document"}},
    {0, "\x93NUMPY", {"a NumPy array"}},
    {4, "\0\0\0\0{\""sv, {"a safetensors file"}},
    {0, "\x80\x04\x95", {"a pickle"}},
    {0, "\x80\x05\x95", {"a pickle"}},
    {0, "SQLite format 3\0"sv, {"an SQLite database"}},
});

}  // namespace

std::optional<FileKind> known_format(std::string_view head) {
  for (const Signature& signature : kSignatures) {
    if (head.substr(std::min(signature.offset, head.size())).starts_with(signature.bytes)) {
      return signature.kind;
    }
  }
  return std::nullopt;
}

bool is_binary(std::string_view head) {
  constexpr size_t kShortestTextLine = 24;
  size_t total = 0;
  size_t controls = 0;
  size_t in_lines = 0;
  size_t run = 0;
  for (const char c : head) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte == 0) {  // Zeros may be a hole in a text file, so they do not count.
      run = 0;
      continue;
    }
    ++total;
    if (byte == '\n' || byte == '\r') {
      in_lines += run >= kShortestTextLine ? run : 0;
      run = 0;
    } else if (byte < ' ' && byte != '\x1b' && (byte < '\a' || byte > '\r')) {
      ++controls;
      run = 0;
    } else {
      run = byte < 0x80 ? run + 1 : 0;
    }
  }
  // About 9% of random bytes are control characters that text lacks.
  return controls * 25 > total && in_lines * 50 < total;
}

}  // namespace rankwise::failure
