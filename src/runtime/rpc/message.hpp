#pragma once

#include "runtime/rpc/streams.hpp"

namespace rankwise::rpc {

enum class Kind : std::uint32_t {
  kCall,     ///< Run function number `subject`.
  kKeep,     ///< The same, and answer with a reference to the result.
  kFetch,    ///< Answer with the value of the parcel's reference.
  kResult,   ///< The answer to `call`.
  kFailure,  ///< So is this, with the error's text for bytes.
  kRelease,  ///< Loan number `subject` has ended.
  kVote,     ///< See Parting. `subject` is whether the sender has been busy.
  kLast      ///< Nothing follows. The bytes say why, unless the sender has shut down in order.
};

/// A reference on the wire: the owner's rank, the value's number there, and the loan's number at the sender.
using Loan = std::tuple<std::int32_t, std::uint64_t, std::uint64_t>;

struct Message {
  Kind kind = Kind::kLast;
  std::uint64_t call = 0;
  std::uint64_t subject = 0;
  Parcel parcel{};
  Devices devices{};          ///< For each tensor, its device at the callee, in an answer too.
  std::vector<Loan> loans{};  ///< On the wire they stand for the parcel's references.
  Ready ready{};              ///< Never on the wire.
};

// On the wire, a message is a run of pieces. The first has kFirstPiece bytes: the header and the start of the body. The
// rest of the body is the second, if there is a rest. Each tensor that is not in the body then has a piece of its own.
struct Header {
  static constexpr std::uint32_t kMagic = 0x52575201;  // The last byte is the version.

  std::uint32_t magic = kMagic;
  Kind kind = Kind::kLast;
  std::uint64_t call = 0;
  std::uint64_t subject = 0;
  std::uint64_t body = 0;
};

inline constexpr size_t kFirstPiece = 512;
inline constexpr size_t kLargestBody = size_t{256} << 20U;

struct Piece {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

/// Throws c10::ValueError for a parcel that cannot travel.
void require_sendable(const Parcel& parcel, const std::function<std::string()>& where);

/// The tensors must be on the CPU. Those that fill their memory without gaps are not copied, unless they are tiny.
std::vector<Piece> encode(const Message& message);

/// `receive` fills its argument with the next piece. Throws c10::Error if the message is malformed.
Message decode(const std::function<void(std::span<std::byte>)>& receive);

}  // namespace rankwise::rpc
