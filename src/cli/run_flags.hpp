#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "cli/arguments.hpp"
#include "cli/help.hpp"

// The options of `rankwise run`, with those of torchrun that make sense on one host. This is a header because each
// file that includes CLI11 is slow to compile.
namespace rankwise::cli {

struct RunFlags {
  RunRequest request;
  std::string out;
  std::string nodes = "1";
  int node_rank = 0;
  int restarts = 0;
  bool no_python = false;
};

inline void add_torchrun_flags(CLI::App& command, RunFlags& flags) {
  constexpr int kLastPort = 65535;
  const auto spellings = [](const std::string& name) {
    std::string underscored = name;
    std::ranges::replace(underscored, '-', '_');
    return "--" + name + (underscored == name ? "" : ",--" + underscored);
  };
  const auto add_variable = [&](const char* name, const char* variable) {
    const auto set = [&flags, variable](const std::string& value) {
      flags.request.options.environment[variable] = value;
    };
    return command.add_option_function<std::string>(spellings(name), set)->group("");
  };
  add_variable("master-addr", "MASTER_ADDR");
  add_variable("master-port", "MASTER_PORT")->check(CLI::Range(1, kLastPort));
  add_variable("rdzv-id", "TORCHELASTIC_RUN_ID");
  add_variable("role", "ROLE_NAME");
  command.add_option(spellings("nnodes"), flags.nodes)->group("");
  command.add_option(spellings("node-rank"), flags.node_rank)->group("");
  command.add_option(spellings("max-restarts"), flags.restarts)->group("");
  command.add_flag(spellings("no-python"), flags.no_python)->group("");
  command.add_flag(spellings("standalone"))->group("");
  // These concern torchrun's agents, of which there is none here.
  for (const char* name : {"rdzv-backend", "rdzv-endpoint", "rdzv-conf", "local-addr", "monitor-interval"}) {
    command.add_option(spellings(name))->expected(1)->group("");
  }
}

inline CLI::App* add_run(CLI::App& app, RunFlags& flags, int most_ranks) {
  CLI::App* command = app.add_subcommand("run", "Launch ranks as torchrun does, and name the first point of failure");
  failure::RunOptions& options = flags.request.options;
  command->add_option("-n,--nproc-per-node,--nproc_per_node", options.ranks, "Ranks to start")
      ->check(CLI::Range(1, most_ranks).description(""))
      ->capture_default_str()
      ->type_name("N");
  command->add_flag("--watch", options.watch, "Check every collective: its arguments, its data, and races");
  command->add_option("--hang-timeout", options.hang_seconds, "End a job that makes no progress for this long; 0 never")
      ->check(CLI::NonNegativeNumber.description(""))
      ->capture_default_str()
      ->type_name("SECONDS");
  command->add_option("--out", flags.out, "Keep each rank's logs and the evidence in this folder")->type_name("DIR");
  add_torchrun_flags(*command, flags);
  return with_program_help(command,
                           "Also accepted, as by torchrun: --standalone, --nnodes 1, --master-addr,\n"
                           "--master-port, --no-python, --role, --rdzv-*, --node-rank 0, --max-restarts 0,\n"
                           "--local-addr and --monitor-interval.");
}

inline RunRequest finish_run(RunFlags flags, std::vector<std::string> program) {
  if ((flags.nodes != "1" && flags.nodes != "1:1") || flags.node_rank != 0) {
    throw base::Error(
        "rankwise run starts ranks on one host. On several, keep torchrun and give it this program: --no-python "
        "rankwise record --watch --out DIR PROGRAM; then read the evidence with rankwise triage DIR");
  }
  if (flags.restarts != 0) {
    throw base::Error("--max-restarts must be 0: rankwise run stops at the first failure, to name it");
  }
  if (program.empty()) {
    throw base::Error("no program was given; name one, as in: rankwise run -n 4 train.py");
  }
  if (flags.no_python && program[0] == "-m") {
    throw base::Error("--no-python cannot be combined with -m");
  }
  flags.request.options.program = std::move(program);
  flags.request.options.out = flags.out;
  flags.request.uses_python = !flags.no_python;
  return flags.request;
}

}  // namespace rankwise::cli
