#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

// Searches 16 bytes at a time. The compiler's vectors need no dispatch, which would cost more than a line's search.
namespace rankwise {

using ByteVector [[gnu::vector_size(16)]] = signed char;

/// The first position at which `test(byte, following byte)` holds, or the size. A space follows the last byte.
template <typename Test>
[[gnu::always_inline]] inline size_t find_first(std::string_view text, Test test) {
  static_assert(std::endian::native == std::endian::little);
  constexpr size_t kWidth = sizeof(ByteVector);
  const auto first_in = [&](const char* bytes) -> size_t {
    ByteVector here;
    ByteVector following;
    std::memcpy(&here, bytes, kWidth);
    std::memcpy(&following, bytes + 1, kWidth);
    const auto [low, high] = std::bit_cast<std::array<std::uint64_t, 2>>(test(here, following));
    if ((low | high) == 0) {
      return kWidth;
    }
    return static_cast<size_t>(low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high)) / 8;
  };
  size_t at = 0;
  for (; at + kWidth < text.size(); at += kWidth) {
    if (const size_t found = first_in(text.data() + at); found < kWidth) {
      return at + found;
    }
  }
  std::array<char, kWidth + 1> last{};
  last.fill(' ');
  text.copy(last.data(), kWidth, at);
  return std::min(at + first_in(last.data()), text.size());
}

inline size_t find_line_end(std::string_view text) {
  return find_first(text, [](ByteVector byte, ByteVector) { return (byte == '\n') | (byte == '\r'); });
}

/// The first byte that may need more than copying: one that is not printable ASCII, the last letter of an escape
/// character that was spelled out, the end of a colour reset, or the beginning of a progress bar.
inline size_t find_suspect(std::string_view text) {
  return find_first(text, [](ByteVector byte, ByteVector following) {
    const ByteVector spelled = ((byte | 0x20) == 'b') | (byte == '3') | (byte == 'e') | (byte == '^');
    return (byte < ' ') | (byte == 0x7F) | (spelled & (following == '[')) | ((byte == '0') & (following == 'm')) |
           ((byte == '%') & (following == '|'));
  });
}

}  // namespace rankwise
