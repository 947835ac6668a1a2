#include "tensor/io/npy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <string_view>

#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
// NumPy itself refuses a header of more than 10,000 bytes, and one of 64 dimensions needs under 2,000.
constexpr std::int64_t kLongestStart = 16384;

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

/// Takes the pieces of a Python literal from the front of a text.
class Literal {
 public:
  explicit Literal(std::string_view text) : rest_(text) {}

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
      refuse(word);
    }
  }

  std::string_view string() {
    const size_t end = take("'") ? rest_.find('\'') : take("\"") ? rest_.find('"') : std::string_view::npos;
    if (end == std::string_view::npos) {
      refuse("a string");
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
      const auto [end, failure] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), numbers.emplace_back());
      if (failure != std::errc()) {
        refuse("a dimension below 2^63");
      }
      rest_.remove_prefix(end - rest_.data());
      take("L");  // Python 2 wrote this.
      if (!take(",")) {
        expect(")");
        break;
      }
    }
    return numbers;
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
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

void parse_type(Literal& literal, Header& header) {
  if (literal.take("[")) {
    throw base::Error("it holds a structured array; save each field as an array of its own");
  }
  const std::string_view description = literal.string();
  const std::string_view code = description.substr(description.find_first_of("<>|=") == 0 ? 1 : 0);
  if (code.starts_with('O')) {
    throw base::Error("it holds pickled Python objects, which could run code and are never loaded");
  }
  const auto type = std::find_if(kTypes.begin(), kTypes.end(), [&](const auto& entry) { return entry.first == code; });
  if (type == kTypes.end()) {
    throw base::Error(
        fmt::format("its dtype is {}; expected bool, an integer, float16 to float64, complex64 or complex128",
                    in_quotes(description)));
  }
  header.dtype = type->second;
  header.big_endian = description.starts_with('>');
}

void parse_fields(std::string_view text, Header& header) {
  Literal literal(text);
  std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
  literal.expect("{");
  while (!missing.empty()) {
    const std::string_view key = literal.string();
    if (std::erase(missing, key) == 0) {
      throw base::Error(fmt::format("its header has the key {}, where {} belongs", in_quotes(key), missing.front()));
    }
    literal.expect(":");
    if (key == "descr") {
      parse_type(literal, header);
    } else if (key == "shape") {
      header.shape = literal.tuple();
    } else {
      header.fortran_order = literal.boolean();
    }
    literal.take(",");
  }
  literal.expect("}");
  if (!literal.at_end()) {
    literal.refuse("its end");
  }
}

/// `start` holds the first bytes of an array of `size` bytes.
Header parse_header(std::string_view start, std::int64_t size) {
  constexpr size_t kLongestPrefix = 12;
  if (start.size() < kLongestPrefix) {
    throw base::Error(fmt::format("it is truncated to {} bytes", size));
  }
  if (!start.starts_with(kMagic)) {
    throw base::Error("it does not begin as a NumPy array does");
  }
  const int version = static_cast<unsigned char>(start[6]);
  if (version < 1 || version > 3) {
    throw base::Error(fmt::format("it has version {}; expected 1, 2 or 3", version));
  }
  const size_t prefix = version == 1 ? 10 : kLongestPrefix;
  std::uint32_t length = 0;
  std::memcpy(&length, start.data() + 8, prefix - 8);
  Header header;
  header.size = static_cast<std::int64_t>(prefix + length);
  if (header.size > size) {
    throw base::Error(fmt::format("its header claims {} bytes, but it is truncated to {}", header.size, size));
  }
  if (header.size > kLongestStart) {
    throw base::Error(fmt::format("its header claims {} bytes, and at most {} are read", header.size, kLongestStart));
  }
  parse_fields(start.substr(prefix, length), header);
  const std::int64_t needed = checked_bytes(header.dtype, header.shape);
  // More data may be further arrays, which must not pass unseen.
  if (const std::int64_t held = size - header.size; held != needed) {
    throw base::Error(fmt::format("{} elements of {} need {} bytes, but it {} {}", numel_of(header.shape),
                                  name_of(header.dtype), needed, held < needed ? "is truncated to" : "has", held));
  }
  return header;
}

StoredTensor tensor_at(const Header& header, const SharedContainer& container, std::int64_t offset) {
  StoredTensor tensor = whole_tensor(header.dtype, header.shape, container, offset + header.size);
  tensor.big_endian = header.big_endian;
  if (header.fortran_order) {
    const Shape backwards = row_major_strides(Shape(header.shape.rbegin(), header.shape.rend()));
    tensor.chunks[0].strides.assign(backwards.rbegin(), backwards.rend());
  }
  require_valid(tensor);
  return tensor;
}

}  // namespace

StoredTensor index_npy(const SharedContainer& file) {
  return tensor_at(parse_header(file->text(0, kLongestStart), file->size), file, 0);
}

StoredTensors index_npz(const ZipArchive& archive) {
  StoredTensors tensors;
  for (const ZipArchive::Member& member : archive.members()) {
    if (member.name.ends_with('/') && member.size == 0) {
      continue;
    }
    try {
      const Header header = parse_header(archive.start_of(member, kLongestStart), member.size);
      const auto [container, offset] = archive.locate(member);
      const std::string name = member.name.substr(0, member.name.size() - (member.name.ends_with(".npy") ? 4 : 0));
      if (!tensors.emplace(name, tensor_at(header, container, offset)).second) {
        throw base::Error("its name is used twice");
      }
    } catch (const base::Error& error) {
      throw base::Error(fmt::format("member {}: {}", in_quotes(member.name), error.what()));
    }
  }
  return tensors;
}

}  // namespace rankwise::tensor
