#include "check/driver/launcher_command.hpp"

#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <iterator>
#include <sstream>

#include "base/error.hpp"

namespace rankwise::check {
namespace {

std::optional<LauncherCommand> read_line(const std::string& line) {
  std::istringstream words(line);
  return LauncherCommand::read({std::istream_iterator<std::string>(words), {}});
}

std::string joined(const LauncherCommand::Words& words) { return fmt::format("{}", fmt::join(words, " ")); }

TEST(LauncherCommand, OnlyTheLaunchersOwnCountIsChanged) {
  for (const auto& [command, ranks, on_one_rank] : std::vector<std::tuple<const char*, int, const char*>>{
           {"torchrun --nproc_per_node=4 t.py --nproc_per_node 4", 4,
            "torchrun --nproc_per_node 1 t.py --nproc_per_node 4"},
           {"/env/bin/torchrun --standalone --nproc-per-node gpu -m pkg.train -n 8", 0,
            "/env/bin/torchrun --nproc_per_node 1 --standalone -m pkg.train -n 8"},
           {"env A=1 python3 -u -m torch.distributed.run --nnodes=1:4 --nproc_per_node 2 t.py", 2,
            "env A=1 python3 -u -m torch.distributed.run --nproc_per_node 1 --nnodes 1 t.py"},
           {"-m torch.distributed.launch --use_env --nproc_per_node 2 t.py", 2,
            "-m torch.distributed.launch --nproc_per_node 1 --use_env t.py"},
           {"torchrun --future-flag t.py", 1, "torchrun --nproc_per_node 1 --future-flag t.py"},
           {"accelerate launch --multi_gpu --num_processes 2 --config_file a.yaml t.py", 2,
            "accelerate launch --num_processes 1 --config_file a.yaml t.py"},
           {"uv run accelerate launch t.py", 0, "uv run accelerate launch --num_processes 1 t.py"},
           {"deepspeed --num_gpus=8 t.py --deepspeed c.json", 8, "deepspeed --num_gpus 1 t.py --deepspeed c.json"},
           {"deepspeed --include localhost:2,3 t.py", 2, "deepspeed --include=localhost:2 t.py"},
           {"mpirun --oversubscribe -n 4 --mca btl self -x A ./solver -n 4", 4,
            "mpirun -np 1 --oversubscribe --mca btl self -x A ./solver -n 4"},
           {"mpiexec.hydra -np 4 -ppn 2 python t.py -c 3", 4, "mpiexec.hydra -np 1 python t.py -c 3"},
           {"srun -N2 -n8 --ntasks-per-node=4 -c 6 -l --task-prolog a.sh python t.py", 8,
            "srun --ntasks 1 --nodes 1 -c 6 -l --task-prolog a.sh python t.py"},
           {"srun -n 2 torchrun --nnodes 2 --nproc_per_node 8 t.py", 16,
            "srun --ntasks 1 --nodes 1 torchrun --nproc_per_node 1 --standalone --nnodes 1 t.py"},
           {"torchrun --nnodes 2 --node-rank 0 --master-addr a --nproc_per_node 8 t.py", 8,
            "torchrun --nproc_per_node 1 --standalone --nnodes 1 t.py"}}) {
    const std::optional<LauncherCommand> launcher = read_line(command);
    ASSERT_TRUE(launcher) << command;
    EXPECT_EQ(launcher->ranks(), ranks) << command;
    EXPECT_EQ(joined(launcher->with_ranks(1)), on_one_rank);
  }
}

TEST(LauncherCommand, AReferenceOfSeveralRanksKeepsWhatOneRankCannotHave) {
  EXPECT_EQ(joined(read_line("accelerate launch --multi_gpu --num_processes=4 t.py")->with_ranks(2)),
            "accelerate launch --num_processes 2 --multi_gpu t.py");
}

TEST(LauncherCommand, AProgramThatOnlyMentionsALauncherIsNone) {
  for (const char* command : {"train.py --strategy deepspeed", "python train.py torchrun", "-m train srun",
                              "accelerate config", "./launch.sh mpirun", "python -c torchrun"}) {
    EXPECT_FALSE(read_line(command)) << command;
  }
}

TEST(LauncherCommand, AWrapperGoesInFrontOfWhatTheFirstLauncherStarts) {
  EXPECT_EQ(joined(read_line("srun -n2 torchrun --standalone t.py")->with_wrapper({"w", "x"})),
            "srun -n2 w x torchrun --standalone t.py");
  EXPECT_EQ(joined(read_line("mpirun -np 2 -- ./solver")->with_wrapper({"w"})), "mpirun -np 2 w ./solver");
}

TEST(LauncherCommand, OneThatIsStartedOnEachHostKnowsTheirNumber) {
  EXPECT_EQ(read_line("torchrun --nnodes 3 t.py")->hosts(), 3);
  EXPECT_EQ(read_line("torchrun --nnodes 3 t.py")->host_number(), std::nullopt);
  EXPECT_EQ(read_line("accelerate launch --num_machines=2 --machine_rank 1 t.py")->host_number(), 1);
  EXPECT_EQ(read_line("srun -N 2 torchrun --nnodes 2 t.py")->hosts(), 1);
}

TEST(LauncherCommand, OneThatCannotBeFollowedIsRefused) {
  for (const char* command :
       {"deepspeed --hostfile hosts t.py", "mpirun -n 1 ./a : -n 1 ./b", "torchrun --standalone"}) {
    EXPECT_THROW(read_line(command), base::Error) << command;
  }
}

}  // namespace
}  // namespace rankwise::check
