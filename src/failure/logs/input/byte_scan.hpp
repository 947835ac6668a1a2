#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

// Searches 16 bytes at a time. The compiler's vectors need no dispatch, which would cost more than a line's search.
namespace rankwise::failure {

inline constexpr size_t kNone = std::string_view::npos;

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

using ByteVector [[gnu::vector_size(16)]] = signed char;

inline constexpr size_t kVectorBytes = sizeof(ByteVector);

inline ByteVector load_bytes(const char* bytes) {
  ByteVector vector;
  std::memcpy(&vector, bytes, sizeof(vector));
  return vector;
}

/// The first lane in which a comparison held, or the number of lanes.
inline size_t first_lane(ByteVector holds) {
  static_assert(std::endian::native == std::endian::little);
  const auto [low, high] = std::bit_cast<std::array<std::uint64_t, 2>>(holds);
  if ((low | high) == 0) {
    return kVectorBytes;
  }
  return static_cast<size_t>(low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high)) / 8;
}

/// The first position at which `test(byte, following byte)` holds, or the size. A zero follows the last byte.
template <typename Test>
[[gnu::always_inline]] inline size_t find_first(std::string_view text, Test test) {
  for (size_t at = 0; at + kVectorBytes < text.size(); at += kVectorBytes) {
    const size_t found = first_lane(test(load_bytes(&text[at]), load_bytes(&text[at + 1])));
    if (found < kVectorBytes) {
      return at + found;
    }
  }
  // The last vector overlaps what has been searched, which is faster than copying a few bytes.
  const size_t at = text.size() - std::min(text.size(), kVectorBytes);
  ByteVector last{};
  if (text.size() >= kVectorBytes) {
    last = load_bytes(&text[at]);
  } else {
    text.copy(reinterpret_cast<char*>(&last), text.size());
  }
  const ByteVector following =
      __builtin_shufflevector(last, ByteVector{}, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16);
  return std::min(at + first_lane(test(last, following)), text.size());
}

/// Flags the bytes that PlainText cannot simply copy: one that is not printable ASCII, the last letter of a spelled-out
/// escape character, the end of a colour reset, or the beginning of a progress bar.
inline constexpr auto kIsSpecial = [](ByteVector byte, ByteVector following) {
  const ByteVector spelled = ((byte | 0x20) == 'b') | (byte == '3') | (byte == 'e') | (byte == '^');
  return (byte < ' ') | (byte == 0x7F) | (spelled & (following == '[')) | ((byte == '0') & (following == 'm')) |
         ((byte == '%') & (following == '|'));
};

}  // namespace rankwise::failure
