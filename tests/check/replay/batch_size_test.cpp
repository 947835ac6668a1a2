#include "check/replay/batch_size.hpp"

#include <gmock/gmock.h>

#include "check/replay/plan.hpp"

namespace rankwise::check {
namespace {

using Words = std::vector<std::string>;

Words joined(const Words& command) {
  return with_batch_sizes(command, {{kReplayedBatchSizes, joined_batch_sizes(command, {4}, 3)}});
}

TEST(BatchSize, IsMultipliedInEachUsualSpelling) {
  for (const std::string option : {"-b", "--bs", "--batch", "--batch-size", "--batchSize", "--batch_size_per_gpu",
                                   "--per_device_train_batch_size", "--train.micro_bsz", "--batch-gpu"}) {
    EXPECT_EQ(joined({"train.py", option, "4"}), (Words{"train.py", option, "12"}));
    EXPECT_EQ(joined({"train.py", option + "=4"}), (Words{"train.py", option + "=12"}));
  }
  EXPECT_EQ(joined({"train.py", "data.batch_size=4"}), (Words{"train.py", "data.batch_size=12"}));
}

TEST(BatchSize, OtherOptionsAndOtherValuesStay) {
  const Words command{"train.py",        "--epochs=4",      "--eval-batch-size=4",
                      "--num-batches=4", "--batch-size=16", "--batch-size=4k",
                      "--batch-size=",   "batch",           "4",
                      "--batch-size"};
  EXPECT_EQ(joined(command), command);
  EXPECT_EQ(with_batch_sizes(command, nlohmann::json()), command);
}

}  // namespace
}  // namespace rankwise::check
