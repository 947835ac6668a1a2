#include "cli/arguments.hpp"

#include <wordexp.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <memory>

#include "base/error.hpp"
#include "cli/help.hpp"
#include "cli/run_flags.hpp"

namespace rankwise::cli {
namespace {

constexpr int kMostRanks = 1024;
constexpr int kMostSteps = 10000;

using Words = std::vector<std::string>;

// Splits as a shell does, but runs no command.
Words split_command(const std::string& text) {
  wordexp_t expansion{};
  if (::wordexp(text.c_str(), &expansion, WRDE_NOCMD) != 0) {
    throw base::Error(
        "--reference must be a program and its arguments, with balanced quotes and no | ; < > ( ) { } or `");
  }
  Words words(expansion.we_wordv, expansion.we_wordv + expansion.we_wordc);
  ::wordfree(&expansion);
  return words;
}

// The program begins at the first word that is neither one of the subcommand's options nor an option's value.
Words::const_iterator find_program(const CLI::App& command, const Words& words) {
  auto word = words.begin() + 1;
  while (word != words.end() && word->starts_with('-') && *word != "-m" && *word != "--module" && *word != "--") {
    const CLI::Option* option = command.get_option_no_throw(*word);
    const bool takes_value = option != nullptr && option->get_items_expected_max() > 0;
    word += takes_value && word + 1 != words.end() ? 2 : 1;
  }
  return word;
}

void add_recording_options(CLI::App& command, check::RecordSettings& settings) {
  command
      .add_option("--steps", settings.steps, "Optimizer steps to compare; backward passes or model calls without one")
      ->check(CLI::Range(1, kMostSteps).description(""))
      ->capture_default_str()
      ->type_name("K");
  command.add_flag("--keep-dropout", settings.keep_dropout, "Leave dropout on");
  command
      .add_option("--include", settings.include,
                  "Record only these modules and parameters, such as 'blocks.0*'; repeatable")
      ->allow_extra_args(false)
      ->type_name("PATTERN");
  command.add_option("--exclude", settings.exclude, "Do not record these; repeatable")
      ->allow_extra_args(false)
      ->type_name("PATTERN");
}

struct CheckFlags {
  check::CheckOptions options;
  std::string reference;
  std::string out;
};

CLI::App* add_check(CLI::App& app, CheckFlags& flags) {
  CLI::App* command = app.add_subcommand("check", "Run PROGRAM on one rank and on N, compare, and explain");
  check::CheckOptions& options = flags.options;
  const auto ranks = CLI::Range(1, kMostRanks).description("");
  command
      ->add_option("-n,--nproc-per-node", options.actual.ranks, "Ranks to start. Leave it out if PROGRAM is a launcher")
      ->check(ranks)
      ->type_name("N");
  command->add_option("--reference-ranks", options.reference.ranks, "Ranks of the reference (default: 1)")
      ->check(ranks)
      ->type_name("M");
  command->add_option("--reference", flags.reference, "Another program as the reference")->type_name("'PROGRAM ARGS'");
  command->add_flag("--exact", options.exact, "Demand equal bits");
  command->add_flag("--sync-init", options.sync_init, "Start the reference from the ranks' initial weights");
  add_recording_options(*command, options.recording);
  command
      ->add_option("--hang-timeout", options.hang_seconds,
                   "End a run that makes no progress for this long (default: 120 if idle, 600 if busy); 0 never")
      ->check(CLI::NonNegativeNumber.description(""))
      ->type_name("SECONDS");
  command->add_option("--out", flags.out, "Keep the logs and traces in this folder")->type_name("DIR");
  return with_program_help(command, "Example: rankwise check -n 4 train.py --lr 3e-4");
}

CLI::App* add_record(CLI::App& app, RecordOptions& options) {
  check::RecordSettings& settings = options.settings;
  CLI::App* command = app.add_subcommand("record", "Record one rank under another launcher, such as torchrun");
  command->add_option("--out", settings.out, "The folder that all ranks record into")->required()->type_name("DIR");
  command->add_option("--noise", settings.noise_seed, "Make it a noise run, with this seed")
      ->check(CLI::Range(0, INT32_MAX).description(""))
      ->type_name("SEED");
  add_recording_options(*command, settings);
  command
      ->add_flag("--watch", options.watch,
                 "Instead of tensors, record every collective and how the rank ends, for triage")
      ->excludes("--noise", "--steps", "--keep-dropout", "--include", "--exclude");
  return with_program_help(command,
                           "Example: torchrun --nproc-per-node 4 --no-python \\\n"
                           "rankwise record --out trace train.py");
}

CLI::App* add_diff(CLI::App& app, check::DiffOptions& options) {
  CLI::App* command = app.add_subcommand("diff", "Compare two tensor files, checkpoints or recorded runs");
  command->add_option("EXPECTED", options.expected, "The reference: a file or a folder")->required()->type_name("");
  command->add_option("ACTUAL", options.actual, "What is held against it")->required()->type_name("");
  command->add_option("--noise", options.noise, "A noise run of EXPECTED; give about three")
      ->allow_extra_args(false)
      ->type_name("DIR");
  command->add_option("--rtol", options.strictness.rtol, "Relative tolerance for files (default: the dtype's)")
      ->type_name("X");
  command->add_option("--atol", options.strictness.atol, "Absolute tolerance for files (default: the dtype's)")
      ->type_name("X");
  command->add_flag("--exact", options.strictness.exact, "Demand equal bits, with no tolerance")
      ->excludes("--rtol", "--atol");
  return command->footer(
      "Files may be .safetensors (or an index of shards), .npy, .npz, torch.save state\n"
      "dicts, or torch.distributed.checkpoint folders, in any pairing. None of them can\n"
      "run code.");
}

CLI::App* add_triage(CLI::App& app, failure::TriageOptions& options) {
  CLI::App* command = app.add_subcommand("triage", "Name the first point of failure in what a job has left");
  command
      ->add_option("PATH", options.paths,
                   "Logs, JUnit XML, gzip of either, folders of them, or - for standard input (the default). Or "
                   "folders of record --watch or run --out: one for each host, or one for all")
      ->type_name("");
  command
      ->add_option("--hang-timeout", options.hang_seconds, "Ranks that wait, with no call for this long, hang; 0 never")
      ->check(CLI::NonNegativeNumber.description(""))
      ->capture_default_str()
      ->type_name("SECONDS");
  command->add_option("--launch", options.launch, "Which restart or job in the folder, from 1 (default: the last)")
      ->check(CLI::Range(1, INT32_MAX).description(""))
      ->type_name("K");
  return command;
}

CLI::App* add_links(CLI::App& app, failure::LinksOptions& options) {
  CLI::App* command = app.add_subcommand("links", "Test every collective and every pair of ranks; print the matrix");
  command
      ->add_option("-n,--nproc-per-node", options.ranks, "Ranks to start. Without it, be one rank of torchrun or srun")
      ->check(CLI::Range(1, kMostRanks).description(""))
      ->type_name("N");
  command->add_option("--backend", options.backend, "The backend to test (default: the device's)")->type_name("NAME");
  command
      ->add_option("--device", options.device, "cpu, cuda, xpu... (default: the accelerator, if the backend serves it)")
      ->type_name("TYPE");
  command->add_option("--import", options.imports, "Import this module first, for a backend that it registers")
      ->allow_extra_args(false)
      ->type_name("MODULE");
  command->add_option("--hang-timeout", options.hang_seconds, "Give up on a call after this long; 0 waits for ever")
      ->check(CLI::Range(0.0, 1e6).description(""))
      ->capture_default_str()
      ->type_name("SECONDS");
  return command;
}

check::CheckOptions finish_check(const CLI::App& command, CheckFlags flags, const Words& program) {
  check::CheckOptions& options = flags.options;
  options.out = flags.out;
  options.actual.command = program;
  options.reference.command = command.count("--reference") > 0 ? split_command(flags.reference) : program;
  options.has_own_steps = command.count("--steps") > 0;
  options.has_own_reference = command.count("--reference") > 0;
  if (options.reference.ranks == 0 && options.actual.ranks > 0) {
    options.reference.ranks = 1;
  }
  return options;
}

}  // namespace

Invocation parse_arguments(const Words& words) {
  CLI::App app("Proves that N ranks compute what one process computes, or names the first rank, tensor and cause.",
               "rankwise");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", "rankwise " RANKWISE_VERSION);
  app.require_subcommand(1);
  app.footer("Exit status: 0 nothing wrong, 1 something wrong, 2 bad usage or unreadable\ninput, 3 inconclusive.");
  Invocation invocation;
  CheckFlags check_flags;
  RecordOptions record_options;
  check::DiffOptions diff_options;
  CLI::App* check = add_check(app, check_flags);
  RunFlags run_flags;
  CLI::App* run = add_run(app, run_flags, kMostRanks);
  CLI::App* record = add_record(app, record_options);
  CLI::App* diff = add_diff(app, diff_options);
  failure::TriageOptions triage_options;
  CLI::App* triage = add_triage(app, triage_options);
  failure::LinksOptions links_options;
  CLI::App* links = add_links(app, links_options);
  for (CLI::App* command : {check, run, record, diff, triage, links}) {
    command->add_option("--json", invocation.outputs.json, "Write the report as JSON; - is standard output")
        ->type_name("FILE");
  }
  for (CLI::App* command : {check, run}) {
    command->add_flag("--strict", invocation.strict, "Exit with 1 on a warning too");
  }
  for (CLI::App* command : {check, diff}) {
    command->add_option("--html", invocation.outputs.html, "Write the report as one page")->type_name("FILE");
  }

  auto end = words.end();
  for (const CLI::App* command : {check, run, record}) {
    if (!words.empty() && words[0] == command->get_name()) {
      end = find_program(*command, words);
    }
  }
  Words program(end != words.end() && *end == "--" ? end + 1 : end, words.end());
  if (!program.empty() && program[0] == "--module") {
    program[0] = "-m";
  }
  try {
    app.parse(Words(std::make_reverse_iterator(end), words.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return {};
  } catch (const CLI::ParseError& failure) {
    throw base::Error(std::string(failure.what()) + "; see rankwise " +
                      (app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ") + "--help");
  }

  invocation.inputs = {diff_options.expected, diff_options.actual};
  invocation.inputs.insert(invocation.inputs.end(), triage_options.paths.begin(), triage_options.paths.end());
  for (const Words& command : {program, split_command(check_flags.reference)}) {
    for (const std::string& word : command) {
      invocation.inputs.insert(invocation.inputs.end(), {word, word.substr(word.find('=') + 1)});
    }
  }
  if (check->parsed()) {
    invocation.command = finish_check(*check, check_flags, program);
  } else if (run->parsed()) {
    invocation.command = finish_run(run_flags, program);
  } else if (triage->parsed()) {
    invocation.command = triage_options;
  } else if (links->parsed()) {
    invocation.command = links_options;
  } else if (record->parsed()) {
    record_options.program = std::move(program);
    // Seed 0 is as good as any to the user, and means "no noise" to the recorder.
    record_options.settings.noise_seed += record->count("--noise") > 0 ? 1 : 0;
    invocation.command = record_options;
  } else {
    invocation.command = diff_options;
  }
  return invocation;
}

}  // namespace rankwise::cli
