#pragma once

#include "runtime/rpc/streams.hpp"

// The messages between workers, and their encoding.
namespace rankwise::runtime {

enum class MessageKind : std::uint32_t {
  kCall,     ///< Run function number `subject`.
  kKeep,     ///< Like kCall, but answer with a reference to the result.
  kFetch,    ///< Answer with the value of the payload's reference.
  kResult,   ///< The answer to `call`.
  kFailure,  ///< The answer to a `call` that threw. The bytes are the error's text.
  kRelease,  ///< Lease number `subject` has ended.
  kVote,     ///< See ShutdownVotes. `subject` is whether the sender has been busy.
  kLast      ///< The sender's last message. The bytes say why, unless it has shut down normally.
};

/// A reference as it is sent: the owner's rank, the value's number there, and the lease's number at the sender.
using Lease = std::tuple<std::int32_t, std::uint64_t, std::uint64_t>;

struct Message {
  MessageKind kind = MessageKind::kLast;
  std::uint64_t call = 0;
  std::uint64_t subject = 0;
  Payload payload{};
  Devices devices{};            ///< For each tensor, its device at the callee, even in an answer.
  std::vector<Lease> leases{};  ///< Sent in place of the payload's references.
  ReadyEvents ready{};          ///< Not sent.
};

// A message is sent as frames. The first has kFirstFrameBytes bytes: the header and the start of the body. Any rest of
// the body is the second. Each tensor that is not in the body then has a frame of its own.
struct MessageHeader {
  static constexpr std::uint32_t kMagic = 0x52575201;  // The last byte is the version.

  std::uint32_t magic = kMagic;
  MessageKind kind = MessageKind::kLast;
  std::uint64_t call = 0;
  std::uint64_t subject = 0;
  std::uint64_t body = 0;
};

inline constexpr size_t kFirstFrameBytes = 512;
inline constexpr size_t kLargestBody = size_t{256} << 20U;

struct Frame {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

/// Throws c10::ValueError for a payload that cannot be sent.
void require_sendable(const Payload& payload, const std::function<std::string()>& where);

/// The tensors must be on the CPU. Those that fill their memory without gaps are not copied, unless they are tiny.
std::vector<Frame> encode(const Message& message);

/// `receive` fills its argument with the next frame. Throws c10::Error if the message is malformed.
Message decode(const std::function<void(std::span<std::byte>)>& receive);

}  // namespace rankwise::runtime
