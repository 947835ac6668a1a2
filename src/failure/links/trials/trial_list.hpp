#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "tensor/dtype.hpp"

// The trials of `rankwise links`. Every rank, and the analysis, derives the same list from the world size alone.
namespace rankwise::failure::trials {

enum class Operation : std::uint8_t {
  kSendRecv,
  kScatter,
  kGather,
  kBroadcast,
  kReduce,
  kAllReduce,
  kAllGather,
  kAllGatherSingle,
  kReduceScatter,
  kReduceScatterSingle,
  kAllToAll,
  kAllToAllSingle,
  kAllToAllUneven,
  kBarrier,
  kTiming
};

enum class Reduction : std::uint8_t { kNone, kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor };

enum class Size : std::uint8_t { kOdd, kEmpty, kTiny, kLarge };

enum class Layout : std::uint8_t {
  kContiguous,
  kColumns,     ///< Every tensor is some columns of a wider matrix.
  kTransposed,  ///< Every tensor is transposed, so that copying its memory as it lies happens to be right.
  kMixed        ///< Senders' tensors are transposed and receivers' are not. In a reduction in place, even ranks' are.
};

/// What a backend may refuse or get wrong as a whole, whichever ranks take which part.
struct Case {
  Operation operation = Operation::kBarrier;
  Reduction reduction = Reduction::kNone;
  tensor::DType dtype = tensor::DType::kF32;
  Size size = Size::kOdd;
  Layout layout = Layout::kContiguous;

  auto operator<=>(const Case&) const = default;
};

/// A sender and a receiver.
using Link = std::array<int, 2>;

struct Trial : Case {
  int root = 0;  ///< Of a barrier, the rank that comes late.
  /// For send/recv and timing: links that share no rank, and so can be used at once.
  std::vector<Link> links{};
};

/// An operation's plainest case comes first, and kTransposed before kMixed.
std::vector<Trial> plan_trials(int world);

/// The dtype in which a reduction, or an operation without one, is tried at every size and layout.
tensor::DType usual_dtype(Reduction reduction);

bool is_plain(const Case& which);
bool has_root(Operation operation);

/// The name in torch.distributed.
const char* to_string(Operation operation);
const char* to_string(Reduction reduction);
const char* to_string(Size size);
const char* to_string(Layout layout);

/// "all_reduce (max) of int8, odd size, contiguous". Of its links, only the one that `rank` is on is named.
std::string describe(const Trial& trial, int rank);

}  // namespace rankwise::failure::trials
