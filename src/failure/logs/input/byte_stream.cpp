#include "failure/logs/input/byte_stream.hpp"

#include <iconv.h>
#include <poll.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "base/error.hpp"

namespace rankwise::failure {
namespace {

// Small enough to stay in the cache between the kernel's copy and our reading of it.
constexpr size_t kPieceBytes = size_t{128} << 10U;

class DescriptorStream final : public ByteStream {
 public:
  DescriptorStream(int fd, std::string name) : fd_(fd), name_(std::move(name)) {}

 private:
  std::string_view produce() override {
    while (true) {
      const ssize_t count = ::read(fd_, buffer_.data(), buffer_.size());
      if (count >= 0) {
        return {buffer_.data(), static_cast<size_t>(count)};
      }
      if (errno == EAGAIN) {  // Some CI runners hand down pipes that do not block.
        pollfd readable{.fd = fd_, .events = POLLIN};
        ::poll(&readable, 1, -1);
      } else if (errno != EINTR) {
        base::throw_errno("cannot read " + name_);
      }
    }
  }

  int fd_;
  std::string name_;
  std::string buffer_ = std::string(kPieceBytes, '\0');
};

class MemoryStream final : public ByteStream {
 public:
  explicit MemoryStream(std::string_view bytes) : rest_(bytes) {}

 private:
  std::string_view produce() override {
    const std::string_view piece = rest_.substr(0, kPieceBytes);
    rest_.remove_prefix(piece.size());
    return piece;
  }

  std::string_view rest_;
};

class GzipStream final : public ByteStream {
 public:
  explicit GzipStream(std::unique_ptr<ByteStream> compressed) : compressed_(std::move(compressed)) {
    constexpr int kGzipHeader = 16;
    if (inflateInit2(&zlib_, MAX_WBITS + kGzipHeader) != Z_OK) {
      throw std::bad_alloc();
    }
  }
  ~GzipStream() override { inflateEnd(&zlib_); }
  GzipStream(const GzipStream&) = delete;
  GzipStream& operator=(const GzipStream&) = delete;

  [[nodiscard]] std::string damage() const override { return damage_.empty() ? compressed_->damage() : damage_; }

 private:
  enum class State : std::uint8_t { kInMember, kBetweenMembers, kPastMembers };

  std::string_view produce() override {
    while (damage_.empty()) {
      if (state_ == State::kBetweenMembers) {
        state_ = compressed_->peek(kGzipMagic.size()).starts_with(kGzipMagic) ? State::kInMember : State::kPastMembers;
        inflateReset(&zlib_);
      }
      if (state_ == State::kPastMembers) {
        return compressed_->next();
      }
      if (const size_t count = inflate_some(); count > 0) {
        return {buffer_.data(), count};
      }
    }
    return {};
  }

  size_t inflate_some() {
    const std::string_view input = compressed_->peek(1);
    zlib_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
    zlib_.avail_in = static_cast<uInt>(input.size());
    zlib_.next_out = reinterpret_cast<Bytef*>(buffer_.data());
    zlib_.avail_out = static_cast<uInt>(buffer_.size());
    const int status = inflate(&zlib_, Z_NO_FLUSH);
    compressed_->skip(input.size() - zlib_.avail_in);
    if (status == Z_STREAM_END) {
      state_ = State::kBetweenMembers;
    } else if (status == Z_BUF_ERROR) {
      damage_ = "its gzip data is cut off";
    } else if (status != Z_OK) {
      damage_ = std::string("its gzip data is damaged (") + (zlib_.msg != nullptr ? zlib_.msg : zError(status)) + ")";
    }
    return buffer_.size() - zlib_.avail_out;
  }

  std::unique_ptr<ByteStream> compressed_;
  z_stream zlib_{};
  State state_ = State::kInMember;
  std::string damage_;
  std::string buffer_ = std::string(kPieceBytes, '\0');
};

struct WideEncoding {
  const char* name;
  std::string_view mark;  // The byte order mark, which is one code unit.
};

// UTF-32 comes first, because its little-endian mark begins with UTF-16's.
constexpr std::array<WideEncoding, 4> kWideEncodings{{{"UTF-32LE", {"\xff\xfe\0\0", 4}},
                                                      {"UTF-32BE", {"\0\0\xfe\xff", 4}},
                                                      {"UTF-16LE", "\xff\xfe"},
                                                      {"UTF-16BE", "\xfe\xff"}}};

/// Converts to UTF-8 with iconv, and drops invalid code units.
class IconvStream final : public ByteStream {
 public:
  IconvStream(std::unique_ptr<ByteStream> wide, const WideEncoding& encoding)
      : wide_(std::move(wide)), unit_bytes_(encoding.mark.size()) {
    iconv_t opened = iconv_open("UTF-8", encoding.name);
    if (reinterpret_cast<std::intptr_t>(opened) == -1) {
      base::throw_errno(std::string("cannot convert from ") + encoding.name);
    }
    converter_.reset(opened);
  }

  [[nodiscard]] std::string damage() const override { return wide_->damage(); }

 private:
  std::string_view produce() override {
    constexpr size_t kLongestCharacter = 4;
    char* out = buffer_.data();
    while (out == buffer_.data() && wide_->peek(kLongestCharacter).size() >= unit_bytes_) {
      const std::string_view input = wide_->peek(kLongestCharacter);
      char* in = const_cast<char*>(input.data());
      size_t unread = input.size();
      size_t room = buffer_.size();
      iconv(converter_.get(), &in, &unread, &out, &room);
      wide_->skip(unread < input.size() ? input.size() - unread : unit_bytes_);
    }
    return {buffer_.data(), out};
  }

  std::unique_ptr<ByteStream> wide_;
  size_t unit_bytes_;
  std::unique_ptr<void, decltype(&iconv_close)> converter_{nullptr, iconv_close};
  std::string buffer_ = std::string(kPieceBytes, '\0');
};

// A mark alone is not enough, since stray bytes can look like one. Much of any log is ASCII, so that decides.
bool is_encoded_in(std::string_view head, const WideEncoding& encoding) {
  const bool is_marked = head.starts_with(encoding.mark);
  if (!is_marked && head.find('\0') == std::string_view::npos) {
    return false;
  }
  head.remove_prefix(is_marked ? encoding.mark.size() : 0);
  IconvStream decoded(stream_of_bytes(head), encoding);
  const std::string_view text = decoded.peek(2 * head.size());
  const size_t units = head.size() / encoding.mark.size() - std::ranges::count(text, '\0');
  const size_t ascii =
      std::ranges::count_if(text, [](char c) { return c == '\n' || c == '\r' || (c >= ' ' && c <= '~'); });
  return is_marked ? ascii * 20 >= units : ascii * 3 > units;
}

}  // namespace

std::string_view ByteStream::produce_until_end() {
  const std::string_view piece = ended_ ? std::string_view() : produce();
  ended_ = piece.empty();
  return piece;
}

std::string_view ByteStream::next() { return unread_.empty() ? produce_until_end() : std::exchange(unread_, {}); }

std::string_view ByteStream::peek(size_t count) {
  if (unread_.empty()) {
    unread_ = produce_until_end();
  }
  if (unread_.size() < count && !ended_) {
    std::string gathered(unread_);
    while (gathered.size() < count && !ended_) {
      gathered += produce_until_end();
    }
    held_ = std::move(gathered);
    unread_ = held_;
  }
  return unread_;
}

std::unique_ptr<ByteStream> stream_of_descriptor(int fd, std::string name) {
  return std::make_unique<DescriptorStream>(fd, std::move(name));
}

std::unique_ptr<ByteStream> stream_of_bytes(std::string_view bytes) { return std::make_unique<MemoryStream>(bytes); }

std::unique_ptr<ByteStream> gunzipped(std::unique_ptr<ByteStream> compressed) {
  return std::make_unique<GzipStream>(std::move(compressed));
}

std::unique_ptr<ByteStream> as_utf8(std::unique_ptr<ByteStream> text) {
  constexpr size_t kSampleBytes = 8192;
  const std::string_view head = text->peek(kSampleBytes).substr(0, kSampleBytes);
  const auto wide = std::ranges::find_if(kWideEncodings, [&](const auto& each) { return is_encoded_in(head, each); });
  if (wide != kWideEncodings.end()) {
    text = std::make_unique<IconvStream>(std::move(text), *wide);
  }
  if (constexpr std::string_view kMark = "\xef\xbb\xbf"; text->peek(kMark.size()).starts_with(kMark)) {
    text->skip(kMark.size());
  }
  return text;
}

}  // namespace rankwise::failure
