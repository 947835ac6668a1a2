#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

// Streams of bytes, and the decompression and decoding that are stacked on them.
namespace rankwise::failure {

/// Bytes that are read once, from front to back, in pieces of any size.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  /// The next piece, which lasts until the next call. Empty at the end.
  std::string_view next();
  /// The unread bytes: at least `count` unless the stream ends sooner. The view lasts until the next call.
  std::string_view peek(size_t count);
  /// Drops bytes that `peek` has shown.
  void skip(size_t count) { unread_.remove_prefix(count); }

  /// Once the end is reached: why the stream ended early, or nothing.
  [[nodiscard]] virtual std::string damage() const { return {}; }

 private:
  virtual std::string_view produce() = 0;
  std::string_view produce_until_end();

  std::string held_;
  std::string_view unread_;
  bool ended_ = false;  ///< Without this, a terminal would be read again after its end.
};

/// Neither stream owns its source. `name` is for the Error that a failed read throws.
std::unique_ptr<ByteStream> stream_of_descriptor(int fd, std::string name);
std::unique_ptr<ByteStream> stream_of_bytes(std::string_view bytes);

inline constexpr std::string_view kGzipMagic = "\x1f\x8b";

/// Inflates every gzip member, up to any damage. Bytes that follow the last member pass unchanged.
std::unique_ptr<ByteStream> gunzipped(std::unique_ptr<ByteStream> compressed);

/// Converts UTF-16 and UTF-32 to UTF-8, and drops a byte order mark. Other bytes pass unchanged.
std::unique_ptr<ByteStream> as_utf8(std::unique_ptr<ByteStream> text);

}  // namespace rankwise::failure
