#include "check/driver/launcher_command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <sstream>

#include "base/error.hpp"
#include "base/integers.hpp"

namespace rankwise::check {
namespace {

using Words = LauncherCommand::Words;

/// A launcher's options by their meaning. Each list has a space before and after every name.
struct Syntax {
  std::string_view counts;   ///< Options that give the number of ranks. A rewritten command uses the first.
  std::string_view layouts;  ///< Options that would contradict a changed number of ranks.
  std::string_view hosts;    ///< Options that give the number of hosts, each of which must run the command.
  std::string_view flags;    ///< Options that take no value.
};

const std::map<std::string, Syntax> kSyntax{
    {"torchrun",
     {" nproc-per-node nproc ", "", " nnodes ", " standalone m module no-python run-path virtual-local-rank use-env "}},
    {"accelerate",
     {" num-processes ", " multi-gpu ", " num-machines ",
      " q quiet cpu multi-gpu tpu enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic use-deepspeed use-fsdp"
      " dynamo-use-regional-compilation use-parallelism-config use-megatron-lm same-network m module no-python debug"
      " downcast-bf16 fp8-use-autocast-during-eval "}},
    {"deepspeed",
     {" num-gpus num-accelerators ", " e exclude ", " num-nodes ",
      " module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training bind-cores-to-rank q"
      " quiet "}},
    {"mpirun",
     {" np n c ", " N npernode npersocket ppn perhost pernode ", "",
      " allow-run-as-root oversubscribe nooversubscribe use-hwthread-cpus report-bindings display-map tag-output q"
      " quiet v verbose l prepend-rank pernode nolocal timestamp-output merge-stderr-to-stdout genvall envall "}},
    {"srun",
     {" ntasks n ", " N nodes ntasks-per-node tasks-per-node ntasks-per-gpu ntasks-per-socket ", "",
      " l label u unbuffered v verbose Q quiet exclusive exact overlap O overcommit s oversubscribe K kill-on-bad-exit"
      " k no-kill E preserve-env pty contiguous no-container-mount-home container-writable "}},
};

constexpr std::string_view kHostNumbers = " node-rank machine-rank ";
/// Options by which the launchers of several hosts meet.
constexpr std::string_view kRendezvous =
    " master-addr master-port rdzv-backend rdzv-endpoint rdzv-conf local-addr main-process-ip main-process-port ";

bool is_in(std::string_view list, const std::string& name) { return list.find(" " + name + " ") != list.npos; }

std::string base_name(const std::string& word) { return std::filesystem::path(word).filename(); }

// The launcher that begins at `at`, and how many words name it.
std::pair<std::string, size_t> launcher_at(const Words& command, size_t at) {
  const std::string name = base_name(command[at]);
  const std::string next = at + 1 < command.size() ? command[at + 1] : "";
  if (name == "-m" && (next == "torch.distributed.run" || next == "torch.distributed.launch")) {
    return {"torchrun", 2};
  }
  if ((name == "accelerate" && next == "launch") || (name == "-m" && next == "accelerate.commands.launch")) {
    return {"accelerate", 2};
  }
  if (name.starts_with("mpirun") || name.starts_with("mpiexec") || name == "orterun" || name == "prterun") {
    return {"mpirun", 1};
  }
  if (name == "accelerate-launch") {
    return {"accelerate", 1};
  }
  return {name == "torchrun" || name == "deepspeed" || name == "srun" ? name : "", 1};
}

// Words that may stand before a launcher, as in `env A=1 uv run python -u -m torch.distributed.run`.
bool is_prefix(const std::string& word) {
  const std::string name = base_name(word);
  const bool is_option = word.starts_with('-') && word != "-m" && word != "-c";
  return is_option || word.find('=') != std::string::npos || (name.starts_with("python") && !name.ends_with(".py")) ||
         is_in(" env uv poetry pixi run nice nohup time stdbuf ", name);
}

bool is_program(const std::string& word) {
  return word.ends_with(".py") || word.ends_with(".sh") || base_name(word).starts_with("python") ||
         !launcher_at({word}, 0).first.empty();
}

// The device numbers in DeepSpeed's --include, as in "localhost:2,3".
Words slots_in(const std::string& include) {
  Words slots;
  std::istringstream list(include.find(':') == std::string::npos ? "" : include.substr(include.find(':') + 1));
  for (std::string slot; std::getline(list, slot, ',');) {
    slots.push_back(slot);
  }
  return slots;
}

void append(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

}  // namespace

std::optional<LauncherCommand::Step> LauncherCommand::read_step(const Words& command, size_t& next) {
  size_t at = next;
  while (at < command.size() && launcher_at(command, at).first.empty() && is_prefix(command[at])) {
    ++at;
  }
  const auto [name, length] = at < command.size() ? launcher_at(command, at) : std::pair<std::string, size_t>();
  if (name.empty()) {
    return std::nullopt;
  }
  at += length;
  Step step{.name = name, .start = {command.begin() + next, command.begin() + at}, .options = {}};
  while (at < command.size() && command[at].starts_with('-') && command[at] != "--") {
    const std::string& word = command[at++];
    const size_t dashes = word.starts_with("--") ? 2 : 1;
    // Only srun joins a short option to its value, as in -n4.
    const size_t end = name == "srun" && dashes == 1 ? 2 : std::min(word.find('='), word.size());
    Option option{.name = word.substr(dashes, end - dashes), .value = "", .words = {word}};
    std::ranges::replace(option.name, '_', '-');
    const bool takes_two = name == "mpirun" && (option.name.ends_with("mca") || is_in(" env genv ", option.name));
    if (end < word.size()) {
      option.value = word.substr(word[end] == '=' ? end + 1 : end);
    } else if (!is_in(kSyntax.at(name).flags, option.name)) {
      // An option that is not known here is taken for a flag if the program follows it.
      const bool takes_script = option.name.ends_with("prolog") || option.name.ends_with("epilog");
      for (int values = takes_two ? 2 : 1; values > 0 && at < command.size(); --values) {
        if (takes_two || takes_script || !(command[at].starts_with("--") || is_program(command[at]))) {
          option.words.push_back(option.value = command[at++]);
        }
      }
    }
    step.options.push_back(std::move(option));
  }
  next = at;
  return step;
}

std::optional<LauncherCommand> LauncherCommand::read(const Words& command) {
  LauncherCommand launcher;
  size_t next = 0;
  const std::optional<Step> first = read_step(command, next);
  if (!first) {
    return std::nullopt;
  }
  launcher.steps_ = {*first};
  if (const auto second = launcher.uses_daemons() ? read_step(command, next) : std::nullopt) {
    launcher.steps_.push_back(*second);
  }
  launcher.program_.assign(command.begin() + next, command.end());
  if (launcher.program_.empty()) {
    throw base::Error(fmt::format("{} was given no program to start", launcher.name()));
  }
  const bool needs_other_hosts = std::ranges::any_of(first->options, [&](const Option& option) {
    return first->name == "deepspeed" &&
           (launcher.hosts() > 1 || is_in(" H hostfile ", option.name) || option.value.find('@') != std::string::npos);
  });
  if (needs_other_hosts || (first->name == "mpirun" && std::ranges::count(launcher.program_, ":") > 0)) {
    throw base::Error(
        fmt::format("check cannot follow this {} command, which starts {}; put rankwise record in front of the "
                    "program, and compare the recordings with rankwise diff",
                    first->name, needs_other_hosts ? "ranks on other hosts" : "several programs"));
  }
  return launcher;
}

int LauncherCommand::hosts_of(const Step& step) {
  const auto option = std::ranges::find_if(
      step.options, [&](const Option& each) { return is_in(kSyntax.at(step.name).hosts, each.name); });
  return option == step.options.end() ? 1 : std::max(1, base::leading_integer(option->value));
}

std::optional<int> LauncherCommand::host_number() const {
  const std::vector<Option>& options = steps_.front().options;
  const auto option = std::ranges::find_if(options, [](const Option& each) { return is_in(kHostNumbers, each.name); });
  return option == options.end() ? std::nullopt : std::optional(base::leading_integer(option->value));
}

int LauncherCommand::ranks() const {
  int product = 1;
  for (const Step& step : steps_) {
    int count = step.name == "torchrun" ? 1 : 0;
    for (const Option& option : step.options) {
      if (is_in(kSyntax.at(step.name).counts, option.name)) {
        count = base::leading_integer(option.value);
      } else if (step.name == "deepspeed" && is_in(" i include ", option.name)) {
        count = static_cast<int>(slots_in(option.value).size());
      }
    }
    product *= std::clamp(count, 0, 1 << 15);
  }
  return product;
}

Words LauncherCommand::resized(const Step& step, int count) {
  const Syntax& syntax = kSyntax.at(step.name);
  Words kept;
  bool is_counted = false;
  for (const Option& option : step.options) {
    if (step.name == "deepspeed" && is_in(" i include ", option.name)) {
      // The user chose these devices, and others may be someone else's.
      Words slots = slots_in(option.value);
      slots.resize(std::min<size_t>(slots.size(), count));
      is_counted = !slots.empty();
      append(kept, is_counted ? Words{fmt::format("--include=localhost:{}", fmt::join(slots, ","))} : Words{});
    } else if (is_in(syntax.hosts, option.name)) {
      append(kept, {option.words.front().substr(0, option.words.front().find('=')), "1"});
    } else if (hosts_of(step) > 1 && (is_in(kHostNumbers, option.name) || is_in(kRendezvous, option.name))) {
      continue;
    } else if ((!is_in(syntax.counts, option.name) && !is_in(syntax.layouts, option.name)) ||
               (option.name == "multi-gpu" && count > 1)) {
      append(kept, option.words);
    }
  }
  Words words = step.start;
  if (!is_counted) {
    std::string name(syntax.counts.substr(1, syntax.counts.find(' ', 1) - 1));
    std::ranges::replace(name, '-', '_');
    append(words, {(step.name == "mpirun" ? "-" : "--") + name, std::to_string(count)});
  }
  append(words, step.name == "srun" ? Words{"--nodes", "1"} : Words{});
  append(words, step.name == "torchrun" && hosts_of(step) > 1 ? Words{"--standalone"} : Words{});
  append(words, kept);
  return words;
}

Words LauncherCommand::with_ranks(int count) const {
  Words words;
  for (const Step& step : steps_) {
    append(words, resized(step, &step == &steps_.back() ? count : 1));
  }
  append(words, program_);
  return words;
}

bool LauncherCommand::uses_daemons() const { return name() == "mpirun" || name() == "srun"; }

Words LauncherCommand::with_wrapper(const Words& wrapper) const {
  Words words;
  for (const Step& step : steps_) {
    append(words, step.start);
    std::ranges::for_each(step.options, [&](const Option& option) { append(words, option.words); });
    append(words, &step == &steps_.front() ? wrapper : Words{});
  }
  words.insert(words.end(), program_.begin() + (program_.front() == "--" ? 1 : 0), program_.end());
  return words;
}

}  // namespace rankwise::check
