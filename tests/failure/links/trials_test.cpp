#include "failure/links/trials/exchange.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace rankwise::failure::trials {
namespace {

TEST(TrialPlan, SendsEveryCaseOnceOverEveryLinkAndNeverGivesARankTwoPeers) {
  for (const int world : {2, 3, 4, 7}) {
    std::map<Case, std::multiset<Link>> used;
    for (const Trial& trial : plan_trials(world)) {
      std::set<int> ranks;
      for (const Link& link : trial.links) {
        used[trial].insert(link);
        ranks.insert(link.begin(), link.end());
      }
      EXPECT_EQ(ranks.size(), 2 * trial.links.size());
    }
    ASSERT_TRUE(used.contains({Operation::kSendRecv}));
    for (const auto& [which, links] : used) {
      EXPECT_EQ(links.size(), world * (world - 1));
      EXPECT_EQ(std::set(links.begin(), links.end()).size(), links.size());
    }
  }
}

TEST(TrialValues, SumsAndProductsAreExactInEveryDtypeAtAnyWorldSize) {
  for (const tensor::DType dtype :
       {tensor::DType::kF64, tensor::DType::kF32, tensor::DType::kF16, tensor::DType::kBF16, tensor::DType::kF8E4M3,
        tensor::DType::kI8, tensor::DType::kU8, tensor::DType::kI64}) {
    for (const Reduction reduction : {Reduction::kSum, Reduction::kProduct}) {
      for (const int world : {1, 3, 300}) {
        const Values values({Operation::kAllReduce, reduction, dtype}, world, 5);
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

  Trial trial{{.operation = Operation::kSendRecv, .layout = Layout::kColumns}, 0, {{1, 0}}};
  Exchange sender{trial, 1, 2, 9};
  Exchange receiver{trial, 0, 2, 9};
  Buffer& from = sender.inputs.at(0);
  Buffer& to = receiver.outputs.at(0);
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
}  // namespace rankwise::failure::trials
