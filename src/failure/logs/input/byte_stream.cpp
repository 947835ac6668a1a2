#include "failure/logs/byte_stream.hpp"

#include <poll.h>
#include <unistd.h>
#include <zlib.h>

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
  enum class Place : std::uint8_t { kInMember, kBetweenMembers, kPastMembers };

  std::string_view produce() override {
    while (damage_.empty()) {
      if (place_ == Place::kBetweenMembers) {
        place_ = compressed_->peek(kGzipMagic.size()).starts_with(kGzipMagic) ? Place::kInMember : Place::kPastMembers;
        inflateReset(&zlib_);
      }
      if (place_ == Place::kPastMembers) {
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
      place_ = Place::kBetweenMembers;
    } else if (status == Z_BUF_ERROR) {
      damage_ = "its gzip data is cut off";
    } else if (status != Z_OK) {
      damage_ = std::string("its gzip data is damaged (") + (zlib_.msg != nullptr ? zlib_.msg : zError(status)) + ")";
    }
    return buffer_.size() - zlib_.avail_out;
  }

  std::unique_ptr<ByteStream> compressed_;
  z_stream zlib_{};
  Place place_ = Place::kInMember;
  std::string damage_;
  std::string buffer_ = std::string(kPieceBytes, '\0');
};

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

}  // namespace rankwise::failure
