#include "check/replay/batch_size.hpp"

#include <gmock/gmock.h>

#include "check/replay/plan.hpp"

namespace rankwise::check {
namespace {

using Arguments = std::vector<std::string>;

Arguments for_three_ranks(const Arguments& command, const std::string& defaults = "") {
  return with_batch_size(command, {{kReplayedBatchSize, joined_batch_size(command, defaults, {4}, 3).words}});
}

TEST(BatchSize, IsMultipliedInEachUsualSpelling) {
  for (const std::string option : {"-b", "--bs", "--batch", "--batch-size", "--batchSize", "--batch_size_per_gpu",
                                   "--per_device_train_batch_size", "--train.micro_bsz", "--batch-gpu"}) {
    EXPECT_EQ(for_three_ranks({"train.py", option, "4"}), (Arguments{"train.py", option, "12"}));
    EXPECT_EQ(for_three_ranks({"train.py", option + "=4"}), (Arguments{"train.py", option + "=12"}));
  }
  EXPECT_EQ(for_three_ranks({"train.py", "data.batch_size=4"}), (Arguments{"train.py", "data.batch_size=12"}));
}

TEST(BatchSize, ADefaultIsAddedOnlyIfTheCommandHasNone) {
  const std::string defaults = "--batch-size=4 --epochs=4 --test-batch-size=4";
  EXPECT_EQ(for_three_ranks({"train.py"}, defaults), (Arguments{"train.py", "--batch-size=12"}));
  EXPECT_EQ(for_three_ranks({"train.py", "-b", "4"}, defaults), (Arguments{"train.py", "-b", "12"}));
}

TEST(BatchSize, OtherOptionsAndOtherValuesStay) {
  const Arguments command{"train.py",        "--epochs=4",      "--eval-batch-size=4",
                          "--num-batches=4", "--batch-size=16", "--batch-size=4k",
                          "--batch-size=",   "batch",           "4",
                          "--batch-size"};
  EXPECT_EQ(for_three_ranks(command), command);
  EXPECT_EQ(with_batch_size(command, nlohmann::json()), command);
}

}  // namespace
}  // namespace rankwise::check
