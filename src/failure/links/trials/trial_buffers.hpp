#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "failure/links/trials/trial_list.hpp"
#include "failure/links/trials/trial_results.hpp"
#include "failure/links/trials/values.hpp"

namespace rankwise::failure::trials {

/// A matrix within memory that also holds margins, and gaps between its rows if it is a column slice. A backend that
/// takes it for contiguous stays within that memory.
struct Buffer {
  static constexpr int kReduced = -1;
  static constexpr int kUnspecified = -2;  ///< What a reduce leaves on the ranks that are not its root.

  /// Some rows that come from one rank, or from a reduction.
  struct Block {
    int sender = 0;
    int number = 0;  ///< Tells apart what one rank sends to different ones.
    std::int64_t rows = 0;
  };

  std::vector<Block> blocks{};
  bool is_input = false;
  /// In elements.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t offset = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::byte filler{};
  std::vector<std::byte> memory{};
};

/// One rank's tensors for one trial. An operation in place has one output, which starts with the rank's own data.
class Exchange {
 public:
  /// All ranks must pass the same `seed`.
  Exchange(const Trial& trial, int rank, int world, std::uint64_t seed);

  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;

  /// Holds the buffers' memory, as the operation left it, against the known answers.
  [[nodiscard]] std::vector<Damage> inspect() const;

 private:
  [[nodiscard]] Buffer make_buffer(std::vector<Buffer::Block> blocks, bool is_input) const;
  void fill(Buffer& buffer) const;
  void inspect(const Buffer& buffer, std::vector<Damage>& damage) const;

  Case case_;
  int rank_;
  size_t element_size_;
  std::int64_t columns_;
  Values values_;
};

}  // namespace rankwise::failure::trials
