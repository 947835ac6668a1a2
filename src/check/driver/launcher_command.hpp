#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankwise::check {

/// A command that starts its ranks through torchrun, `accelerate launch`, deepspeed, mpirun or srun. mpirun and srun
/// may start one of the other three in turn.
class LauncherCommand {
 public:
  using Words = std::vector<std::string>;

  /// Returns nullopt if `command` has no launcher. Throws Error for one whose ranks a check cannot reach.
  static std::optional<LauncherCommand> read(const Words& command);

  [[nodiscard]] const std::string& name() const { return steps_.front().name; }

  /// The number of ranks that the command asks for, or 0 if it leaves that to the launcher.
  [[nodiscard]] int ranks() const;

  /// The hosts on each of which this command must be started, and this one's number among them if the command gives it.
  [[nodiscard]] int hosts() const { return hosts_of(steps_.front()); }
  [[nodiscard]] std::optional<int> host_number() const;
  /// The same command for `count` ranks on one host.
  [[nodiscard]] Words with_ranks(int count) const;

  /// Whether a daemon may start the ranks, outside the launcher's process tree and without its variables.
  [[nodiscard]] bool uses_daemons() const;

  /// The command with `wrapper` in front of what the first launcher starts.
  [[nodiscard]] Words with_wrapper(const Words& wrapper) const;

 private:
  struct Option {
    std::string name;  ///< Without its dashes, and with underscores as hyphens.
    std::string value;
    Words words;
  };

  /// One launcher: the words that start it, and its own options.
  struct Step {
    std::string name;
    Words start;
    std::vector<Option> options;
  };

  static std::optional<Step> read_step(const Words& command, size_t& next);
  static int hosts_of(const Step& step);
  static Words resized(const Step& step, int count);

  std::vector<Step> steps_;
  Words program_;
};

}  // namespace rankwise::check
