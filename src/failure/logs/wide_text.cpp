#include <array>
#include <utility>

#include "failure/logs/byte_stream.hpp"
#include "report/utf8.hpp"

namespace rankwise::failure {
namespace {

using namespace std::string_view_literals;

struct Encoding {
  std::string_view mark;
  size_t unit_bytes;
  bool big_endian;
};

// UTF-32's little-endian mark begins with UTF-16's.
constexpr std::array<Encoding, 4> kEncodings{{
    {"\xff\xfe\0\0"sv, 4, false},
    {"\0\0\xfe\xff"sv, 4, true},
    {"\xff\xfe", 2, false},
    {"\xfe\xff", 2, true},
}};

std::uint32_t unit_at(std::string_view bytes, size_t at, const Encoding& encoding) {
  std::uint32_t unit = 0;
  for (size_t i = 0; i < encoding.unit_bytes; ++i) {
    unit =
        (unit << 8U) | static_cast<unsigned char>(bytes[at + (encoding.big_endian ? i : encoding.unit_bytes - 1 - i)]);
  }
  return unit;
}

// A mark alone proves nothing, since 0xFF 0xFE is also how stray bytes look. But much of any log is ASCII.
bool reads_as(std::string_view head, const Encoding& encoding) {
  size_t units = 0;
  size_t ascii = 0;
  const bool marked = head.starts_with(encoding.mark);
  for (size_t at = marked ? encoding.mark.size() : 0; at + encoding.unit_bytes <= head.size();
       at += encoding.unit_bytes) {
    const std::uint32_t unit = unit_at(head, at, encoding);
    units += unit != 0 ? 1 : 0;
    ascii += unit == '\n' || unit == '\r' || (unit >= ' ' && unit <= '~') ? 1 : 0;
  }
  return marked ? ascii * 20 >= units : ascii * 3 > units;
}

// The C library's iconv stops at the first bad unit, and small containers lack its modules for these encodings.
class WideStream final : public ByteStream {
 public:
  WideStream(std::unique_ptr<ByteStream> wide, const Encoding& encoding)
      : wide_(std::move(wide)), encoding_(encoding) {}

  [[nodiscard]] std::string damage() const override { return wide_->damage(); }

 private:
  std::string_view produce() override {
    text_.clear();
    while (text_.empty()) {
      const std::string_view bytes = wide_->peek(encoding_.unit_bytes);
      if (bytes.size() < encoding_.unit_bytes) {
        break;
      }
      size_t at = 0;
      for (; at + encoding_.unit_bytes <= bytes.size(); at += encoding_.unit_bytes) {
        take(unit_at(bytes, at, encoding_));
      }
      wide_->skip(at);
    }
    return text_;
  }

  void take(std::uint32_t unit) {
    const std::uint32_t high = std::exchange(high_surrogate_, 0);
    if (unit < 0xD800 || (unit > 0xDFFF && unit <= 0x10FFFF && unit != 0xFEFF)) {
      report::append_utf8(text_, unit);
    } else if (unit < 0xDC00) {
      high_surrogate_ = unit;
    } else if (unit <= 0xDFFF && high != 0) {
      report::append_utf8(text_, 0x10000 + ((high - 0xD800) << 10U) + (unit - 0xDC00));
    }
  }

  std::unique_ptr<ByteStream> wide_;
  Encoding encoding_;
  std::uint32_t high_surrogate_ = 0;
  std::string text_;
};

}  // namespace

std::unique_ptr<ByteStream> as_utf8(std::unique_ptr<ByteStream> text) {
  constexpr size_t kSampleBytes = 8192;
  const std::string_view head = text->peek(kSampleBytes).substr(0, kSampleBytes);
  for (const Encoding& encoding : kEncodings) {
    if (reads_as(head, encoding)) {
      return std::make_unique<WideStream>(std::move(text), encoding);
    }
  }
  if (constexpr std::string_view kMark = "\xef\xbb\xbf"; head.starts_with(kMark)) {
    text->skip(kMark.size());
  }
  return text;
}

}  // namespace rankwise::failure
