#include "failure/links/trials/trial_buffers.hpp"

#include <fmt/format.h>

#include <cstring>

namespace rankwise::failure {
namespace {

using Block = TrialBuffer::Block;
using Element = std::array<std::byte, 16>;

constexpr std::int64_t kMargin = 16;
constexpr std::int64_t kGap = 5;
// Indexed by TrialSize. A large float32 tensor has just over 4 MiB, more than backends send in one piece.
constexpr std::array<std::int64_t, 4> kRows{17, 0, 1, 1031};
constexpr std::array<std::int64_t, 4> kColumns{59, 3, 1, 1021};

bool is_in_place(TrialOperation operation) {
  return operation == TrialOperation::kReduce || operation == TrialOperation::kAllReduce;
}

// In a large case with one block for each rank, the blocks together are large, rather than each of them.
std::int64_t block_rows(const TrialCase& which, int world) {
  const std::int64_t rows = kRows.at(static_cast<size_t>(which.size));
  const bool is_whole = is_in_place(which.operation) || which.operation == TrialOperation::kBroadcast;
  return which.size == TrialSize::kLarge && !is_whole ? rows / world + 1 : rows;
}

// Calls visit(block, index within the block, position in memory in elements).
template <typename Visit>
void for_each_element(const TrialBuffer& buffer, Visit visit) {
  std::int64_t start = buffer.offset;
  for (const Block& block : buffer.blocks) {
    for (std::int64_t row = 0; row < block.rows; ++row, start += buffer.row_stride) {
      for (std::int64_t column = 0; column < buffer.columns; ++column) {
        visit(block, row * buffer.columns + column, start + column * buffer.column_stride);
      }
    }
  }
}

std::string hexadecimal(const std::byte* element, size_t size) {
  std::string text = "0x";
  for (size_t i = size; i-- > 0;) {
    text += fmt::format("{:02x}", std::to_integer<unsigned>(element[i]));
  }
  return text;
}

void count(Damage& damage, std::int64_t index, const std::byte* expected, const std::byte* actual, size_t size) {
  if (damage.wrong++ == 0) {
    damage.first = index;
    damage.expected = hexadecimal(expected, size);
    damage.actual = hexadecimal(actual, size);
  }
}

}  // namespace

TrialBuffers::TrialBuffers(const Trial& trial, int rank, int world, std::uint64_t seed)
    : case_(trial),
      rank_(rank),
      element_size_(tensor::size_of(trial.dtype)),
      columns_(kColumns.at(static_cast<size_t>(trial.size))),
      values_(trial, world, seed) {
  using enum TrialOperation;
  const TrialOperation operation = trial.operation;
  const std::int64_t rows = block_rows(trial, world);
  const bool is_root = rank == trial.root;
  // Uneven splits differ by direction, and some are empty.
  const auto rows_between = [&](int sender, int receiver) {
    return operation == kAllToAllUneven ? rows * ((2 * sender + receiver + 1) % 3) : rows;
  };
  const bool differs_by_receiver = operation == kScatter || operation >= kReduceScatter;
  std::vector<Block> to_all;
  std::vector<Block> from_all;
  for (int peer = 0; peer < world; ++peer) {
    to_all.push_back({rank, peer, rows_between(rank, peer)});
    from_all.push_back({peer, differs_by_receiver ? rank : 0, rows_between(peer, rank)});
  }
  const Block own{rank, 0, rows};

  std::vector<Block> sent;
  std::vector<Block> received;
  if (operation == kSendRecv) {
    for (const auto& [sender, receiver] : trial.links) {
      if (sender == rank || receiver == rank) {
        (sender == rank ? sent : received).push_back({sender, 0, rows});
      }
    }
  } else if (operation == kBroadcast) {
    (is_root ? sent : received).push_back({trial.root, 0, rows});
  } else if (operation == kScatter) {
    sent = is_root ? to_all : sent;
    received.push_back(from_all[trial.root]);
  } else if (operation == kGather || operation == kAllGather || operation == kAllGatherSingle) {
    sent.push_back(own);
    received = operation != kGather || is_root ? from_all : received;
  } else if (is_in_place(operation)) {
    received.push_back({operation == kReduce && !is_root ? TrialBuffer::kUnspecified : TrialBuffer::kReduced, 0, rows});
  } else if (operation == kReduceScatter || operation == kReduceScatterSingle) {
    sent = to_all;
    received.push_back({TrialBuffer::kReduced, rank, rows});
  } else {
    sent = to_all;
    received = from_all;
  }

  const bool is_single = operation == kAllGatherSingle || operation == kReduceScatterSingle ||
                         operation == kAllToAllSingle || operation == kAllToAllUneven;
  if (is_single) {
    inputs.push_back(make_buffer(sent, true));
    outputs.push_back(make_buffer(received, false));
    return;
  }
  for (const Block& block : sent) {
    inputs.push_back(make_buffer({block}, true));
  }
  for (const Block& block : received) {
    outputs.push_back(make_buffer({block}, false));
  }
}

TrialBuffer TrialBuffers::make_buffer(std::vector<Block> blocks, bool is_input) const {
  TrialBuffer buffer{.blocks = std::move(blocks), .is_input = is_input, .columns = columns_, .offset = kMargin};
  for (const Block& block : buffer.blocks) {
    buffer.rows += block.rows;
  }
  const bool leads = is_in_place(case_.operation) ? rank_ % 2 == 0 : is_input;
  const bool is_transposed = case_.layout == TrialLayout::kTransposed || (case_.layout == TrialLayout::kMixed && leads);
  const std::int64_t width = columns_ + (case_.layout == TrialLayout::kColumns ? kGap : 0);
  buffer.row_stride = is_transposed ? 1 : width;
  buffer.column_stride = is_transposed ? buffer.rows : 1;
  // The filler differs by rank and role, so that a gap copied onto a gap shows.
  buffer.filler = static_cast<std::byte>((is_input ? 0x21 : 0x41) + rank_ % 31);
  buffer.memory.assign((buffer.rows * width + 2 * kMargin) * element_size_, buffer.filler);
  if (is_input || is_in_place(case_.operation)) {
    for_each_element(buffer, [&](const Block& block, std::int64_t index, std::int64_t position) {
      values_.write_sent(rank_, block.number, index, &buffer.memory[position * element_size_]);
    });
  }
  return buffer;
}

std::vector<Damage> TrialBuffers::inspect() const {
  std::vector<Damage> damage;
  const auto inspect_one = [&](const TrialBuffer& buffer) { inspect(buffer, damage); };
  std::ranges::for_each(outputs, inspect_one);
  std::ranges::for_each(inputs, inspect_one);
  std::erase_if(damage, [](const Damage& part) { return part.wrong == 0; });
  return damage;
}

void TrialBuffers::inspect(const TrialBuffer& buffer, std::vector<Damage>& damage) const {
  const size_t first_block = damage.size();
  for (const Block& block : buffer.blocks) {
    damage.push_back({.kind = buffer.is_input ? Damage::Kind::kInput : Damage::Kind::kData,
                      .sender = buffer.is_input ? -1 : std::max(block.sender, -1),
                      .elements = block.rows * columns_});
  }
  const auto positions = static_cast<std::int64_t>(buffer.memory.size() / element_size_);
  std::vector<bool> is_inside(positions);
  Element expected{};
  for_each_element(buffer, [&](const Block& block, std::int64_t index, std::int64_t position) {
    is_inside[position] = true;
    if (block.sender == TrialBuffer::kUnspecified) {
      return;
    }
    if (block.sender == TrialBuffer::kReduced) {
      values_.write_reduced(block.number, index, expected.data());
    } else {
      values_.write_sent(block.sender, block.number, index, expected.data());
    }
    const std::byte* actual = &buffer.memory[position * element_size_];
    if (!values_.is_right(expected.data(), actual)) {
      count(damage[first_block + (&block - buffer.blocks.data())], index, expected.data(), actual, element_size_);
    }
  });

  Damage outside{.kind = Damage::Kind::kOutside, .elements = positions - buffer.rows * columns_};
  expected.fill(buffer.filler);
  for (std::int64_t position = 0; position < positions; ++position) {
    const std::byte* actual = &buffer.memory[position * element_size_];
    if (!is_inside[position] && std::memcmp(expected.data(), actual, element_size_) != 0) {
      count(outside, position - buffer.offset, expected.data(), actual, element_size_);
    }
  }
  damage.push_back(outside);
}

}  // namespace rankwise::failure
