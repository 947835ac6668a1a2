#include "tensor/io/npy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "tensor/io/untrusted_input.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
// NumPy itself refuses a header of more than 10,000 bytes, and a header for 64 dimensions needs under 2,000.
constexpr std::int64_t kMaxHeaderBytes = 16384;

constexpr std::array<std::pair<std::string_view, DType>, 14> kTypes{{
    {"b1", DType::kBool},
    {"i1", DType::kI8},
    {"i2", DType::kI16},
    {"i4", DType::kI32},
    {"i8", DType::kI64},
    {"u1", DType::kU8},
    {"u2", DType::kU16},
    {"u4", DType::kU32},
    {"u8", DType::kU64},
    {"f2", DType::kF16},
    {"f4", DType::kF32},
    {"f8", DType::kF64},
    {"c8", DType::kC64},
    {"c16", DType::kC128},
}};

/// A tokenizer for the Python dict literal in a header. Each call consumes from the front of the text.
class LiteralParser {
 public:
  explicit LiteralParser(std::string_view text) : rest_(text) {}

  bool at_end() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_.empty();
  }

  bool take(std::string_view word) {
    const bool found = !at_end() && rest_.starts_with(word);
    rest_.remove_prefix(found ? word.size() : 0);
    return found;
  }

  void expect(std::string_view word) {
    if (!take(word)) {
      fail(word);
    }
  }

  std::string_view string() {
    const size_t end = take("'") ? rest_.find('\'') : take("\"") ? rest_.find('"') : std::string_view::npos;
    if (end == std::string_view::npos) {
      fail("a string");
    }
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool boolean() {
    if (take("True")) {
      return true;
    }
    expect("False");
    return false;
  }

  Shape tuple() {
    expect("(");
    Shape numbers;
    while (!take(")")) {
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), numbers.emplace_back());
      if (error != std::errc()) {
        fail("a dimension below 2^63");
      }
      rest_.remove_prefix(end - rest_.data());
      take("L");  // Python 2's suffix for a long integer.
      if (!take(",")) {
        expect(")");
        break;
      }
    }
    return numbers;
  }

  [[noreturn]] void fail(std::string_view wanted) const {
    throw base::Error(fmt::format("its header has {} where {} belongs", in_quotes(rest_.substr(0, 24)), wanted));
  }

 private:
  std::string_view rest_;
};

struct Header {
  DType dtype = DType::kF32;
  bool big_endian = false;
  bool fortran_order = false;
  Shape shape;
  std::int64_t size = 0;  ///< In bytes, the magic string included.
};

void parse_type(LiteralParser& parser, Header& header) {
  reject_if(parser.take("["), "it holds a structured array; save each field as an array of its own");
  const std::string_view description = parser.string();
  const std::string_view code = description.substr(description.find_first_of("<>|=") == 0 ? 1 : 0);
  reject_if(code.starts_with('O'), "it holds pickled Python objects, which could run code and are never loaded");
  const auto type = std::ranges::find_if(kTypes, [&](const auto& entry) { return entry.first == code; });
  reject_if(type == kTypes.end(),
            "its dtype is {}; expected bool, an integer, float16 to float64, complex64 or complex128",
            in_quotes(description));
  header.dtype = type->second;
  header.big_endian = description.starts_with('>');
}

void parse_fields(std::string_view text, Header& header) {
  LiteralParser parser(text);
  std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
  parser.expect("{");
  while (!missing.empty()) {
    const std::string_view key = parser.string();
    if (std::erase(missing, key) == 0) {
      throw base::Error(fmt::format("its header has the key {}, where {} belongs", in_quotes(key), missing.front()));
    }
    parser.expect(":");
    if (key == "descr") {
      parse_type(parser, header);
    } else if (key == "shape") {
      header.shape = parser.tuple();
    } else {
      header.fortran_order = parser.boolean();
    }
    parser.take(",");
  }
  parser.expect("}");
  if (!parser.at_end()) {
    parser.fail("its end");
  }
}

/// `start` holds the first bytes of a .npy file whose whole length is `size`.
Header parse_header(std::string_view start, std::int64_t size) {
  constexpr size_t kMaxPrefixBytes = 12;
  reject_if(start.size() < kMaxPrefixBytes, "it is truncated to {} bytes", size);
  reject_if(!start.starts_with(kMagic), "it does not begin as a NumPy array does");
  const int version = static_cast<unsigned char>(start[6]);
  reject_if(version < 1 || version > 3, "it has version {}; expected 1, 2 or 3", version);
  const size_t prefix = version == 1 ? 10 : kMaxPrefixBytes;
  std::uint32_t length = 0;
  std::memcpy(&length, start.data() + 8, prefix - 8);
  Header header;
  header.size = static_cast<std::int64_t>(prefix + length);
  reject_if(header.size > size, "its header claims {} bytes, but it is truncated to {}", header.size, size);
  reject_if(header.size > kMaxHeaderBytes, "its header claims {} bytes, and at most {} are read", header.size,
            kMaxHeaderBytes);
  parse_fields(start.substr(prefix, length), header);
  const std::int64_t needed = checked_bytes(header.dtype, header.shape);
  // Trailing bytes may be further arrays, which would otherwise go uncompared.
  const std::int64_t available = size - header.size;
  reject_if(available != needed, "{} elements of {} need {} bytes, but it {} {}", numel_of(header.shape),
            name_of(header.dtype), needed, available < needed ? "is truncated to" : "has", available);
  return header;
}

StoredTensor tensor_at(const Header& header, const SharedFile& file, std::int64_t offset) {
  StoredTensor tensor = whole_tensor(header.dtype, header.shape, file, offset + header.size);
  tensor.big_endian = header.big_endian;
  if (header.fortran_order) {
    const Shape backwards = row_major_strides(Shape(header.shape.rbegin(), header.shape.rend()));
    tensor.chunks[0].strides.assign(backwards.rbegin(), backwards.rend());
  }
  require_valid(tensor);
  return tensor;
}

}  // namespace

StoredTensor index_npy(const SharedFile& file) {
  return tensor_at(parse_header(file->read_string(0, kMaxHeaderBytes), file->size), file, 0);
}

StoredTensors index_npz(const ZipArchive& archive) {
  StoredTensors tensors;
  for (const ZipArchive::Member& member : archive.members()) {
    if (member.name.ends_with('/') && member.size == 0) {
      continue;
    }
    try {
      const Header header = parse_header(archive.read_prefix(member, kMaxHeaderBytes), member.size);
      const auto [file, offset] = archive.locate(member);
      const std::string name = member.name.substr(0, member.name.size() - (member.name.ends_with(".npy") ? 4 : 0));
      reject_if(!tensors.emplace(name, tensor_at(header, file, offset)).second, "its name is used twice");
    } catch (const base::Error& error) {
      throw base::Error(fmt::format("member {}: {}", in_quotes(member.name), error.what()));
    }
  }
  return tensors;
}

}  // namespace rankwise::tensor
