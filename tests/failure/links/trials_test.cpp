#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "failure/links/trials/trial_buffers.hpp"

namespace rankwise::failure {
namespace {

TEST(TrialList, SendsEveryCaseOnceOverEveryLinkAndNeverGivesARankTwoPeers) {
  for (const int world : {2, 3, 4, 7}) {
    std::map<TrialCase, std::multiset<Link>> used;
    for (const Trial& trial : list_trials(world)) {
      std::set<int> ranks;
      for (const Link& link : trial.links) {
        used[trial].insert(link);
        ranks.insert(link.begin(), link.end());
      }
      EXPECT_EQ(ranks.size(), 2 * trial.links.size());
    }
    ASSERT_TRUE(used.contains({TrialOperation::kSendRecv}));
    for (const auto& [which, links] : used) {
      EXPECT_EQ(links.size(), world * (world - 1));
      EXPECT_EQ(std::set(links.begin(), links.end()).size(), links.size());
    }
  }
}

TEST(TrialValues, SumsAndProductsAreExactInEveryDtypeAtAnyWorldSize) {
  using enum tensor::DType;
  for (const tensor::DType dtype : {kF64, kF32, kF16, kBF16, kF8E4M3, kI8, kU8, kI64}) {
    for (const Reduction reduction : {Reduction::kSum, Reduction::kProduct}) {
      for (const int world : {1, 3, 300}) {
        const TrialValues values({TrialOperation::kAllReduce, reduction, dtype}, world, 5);
        std::array<std::byte, 8> element{};
        for (int index = 0; index < 20; ++index) {
          double result = reduction == Reduction::kSum ? 0 : 1;
          double magnitude = 0;
          for (int sender = 0; sender < world; ++sender) {
            values.write_sent(sender, 0, index, element.data());
            const double operand = tensor::load(dtype, element.data(), 0);
            result = reduction == Reduction::kSum ? result + operand : result * operand;
            magnitude = reduction == Reduction::kSum ? magnitude + std::abs(operand) : std::abs(result);
          }
          values.write_reduced(0, index, element.data());
          ASSERT_EQ(tensor::load(dtype, element.data(), 0), result) << tensor::name_of(dtype);
          // Every integer up to the bound is representable, and so is every partial result.
          ASSERT_TRUE(!tensor::is_floating(dtype) || magnitude <= 1 / tensor::unit_roundoff(dtype))
              << tensor::name_of(dtype);
        }
      }
    }
  }
}

class ColumnSliceSent : public testing::Test {
 protected:
  void copy_row_by_row() {
    for (std::int64_t row = 0; row < from.rows; ++row) {
      const std::int64_t start = 4 * (from.offset + row * from.row_stride);
      std::copy_n(from.memory.begin() + start, 4 * from.columns, to.memory.begin() + start);
    }
  }

  Trial trial{{.operation = TrialOperation::kSendRecv, .layout = TrialLayout::kColumns}, 0, {{1, 0}}};
  TrialBuffers sender{trial, 1, 2, 9};
  TrialBuffers receiver{trial, 0, 2, 9};
  TrialBuffer& from = sender.inputs.at(0);
  TrialBuffer& to = receiver.outputs.at(0);
};

TEST_F(ColumnSliceSent, IsWrongUntilItArrives) {
  ASSERT_EQ(receiver.inspect().size(), 1);
  EXPECT_EQ(receiver.inspect()[0].wrong, to.rows * to.columns);
  copy_row_by_row();
  EXPECT_TRUE(receiver.inspect().empty());
  EXPECT_TRUE(sender.inspect().empty());
}

TEST_F(ColumnSliceSent, ShowsOneFlippedBitWithItsSenderAndPlace) {
  copy_row_by_row();
  to.memory[4 * (to.offset + to.row_stride + 2)] ^= std::byte{1};
  const std::vector<Damage> damage = receiver.inspect();
  ASSERT_EQ(damage.size(), 1);
  EXPECT_EQ(damage[0].sender, 1);
  EXPECT_EQ(damage[0].wrong, 1);
  EXPECT_EQ(damage[0].first, to.columns + 2);
}

TEST_F(ColumnSliceSent, ShowsThatTheGapsWereCopiedToo) {
  to.memory = from.memory;
  ASSERT_EQ(receiver.inspect().size(), 1);
  EXPECT_EQ(receiver.inspect()[0].kind, Damage::Kind::kOutside);
}

TEST_F(ColumnSliceSent, ShowsAChangeToTheInput) {
  from.memory[4 * from.offset] ^= std::byte{1};
  ASSERT_EQ(sender.inspect().size(), 1);
  EXPECT_EQ(sender.inspect()[0].kind, Damage::Kind::kInput);
}

}  // namespace
}  // namespace rankwise::failure
