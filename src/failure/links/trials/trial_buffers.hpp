#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "failure/links/trials/trial_results.hpp"
#include "failure/links/trials/trial_values.hpp"

// The memory of one trial on one rank: filled with known data before the call, and checked after it.
namespace rankwise::failure {

/// A matrix in memory that also holds margins, and gaps between its rows if it is a column slice. A backend that
/// mistakes the matrix for contiguous still stays within that memory.
struct TrialBuffer {
  static constexpr int kReduced = -1;
  static constexpr int kUnspecified = -2;  ///< What a reduce leaves on the ranks that are not its root.

  /// Some rows that come from one rank, or from a reduction.
  struct Block {
    int sender = 0;
    int number = 0;  ///< Tells apart the blocks that one rank sends to different ranks.
    std::int64_t rows = 0;
  };

  std::vector<Block> blocks{};
  bool is_input = false;
  /// The sizes, the offset and the strides are in elements.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t offset = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::byte filler{};
  std::vector<std::byte> memory{};
};

/// One rank's tensors for one trial. An operation in place has one output, which starts with the rank's own data.
class TrialBuffers {
 public:
  /// All ranks must pass the same `seed`.
  TrialBuffers(const Trial& trial, int rank, int world, std::uint64_t seed);

  std::vector<TrialBuffer> inputs;
  std::vector<TrialBuffer> outputs;

  /// Compares the buffers, as the operation left them, with the known answers.
  [[nodiscard]] std::vector<Damage> inspect() const;

 private:
  [[nodiscard]] TrialBuffer make_buffer(std::vector<TrialBuffer::Block> blocks, bool is_input) const;
  void inspect(const TrialBuffer& buffer, std::vector<Damage>& damage) const;

  TrialCase case_;
  int rank_;
  size_t element_size_;
  std::int64_t columns_;
  TrialValues values_;
};

}  // namespace rankwise::failure
