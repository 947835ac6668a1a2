#include "cli/arguments.hpp"

#include <wordexp.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <memory>

#include "base/error.hpp"
#include "base/host.hpp"
#include "process/rank_environment.hpp"

// CLI11 is slow to compile, so only this file includes it.
namespace rankwise::cli {
namespace {

constexpr int kMaxRanks = 1024;

using Words = std::vector<std::string>;

// Splits `text` into words as a shell does, without command substitution.
Words split_command(const std::string& text, const std::string& option = "--reference") {
  wordexp_t expansion{};
  if (::wordexp(text.c_str(), &expansion, WRDE_NOCMD) != 0) {
    throw base::Error(option + " must be " +
                      (option == "--reference" ? "a program and its arguments" : "a list of arguments") +
                      ", with balanced quotes and no | ; < > ( ) { } or `");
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

class HelpFormatter : public CLI::Formatter {
 public:
  /// `unparsed` ends the usage line, and names the arguments that are not passed to CLI11.
  explicit HelpFormatter(std::string unparsed = "") : unparsed_(std::move(unparsed)) {}

  std::string make_usage(const CLI::App* app, std::string name) const override {
    std::string usage = "\nUsage: " + name + (app->get_parent() == nullptr ? " SUBCOMMAND" : "") + " [OPTIONS]";
    for (const CLI::Option* option : app->get_options()) {
      if (option->get_positional()) {
        usage += " " + make_option_usage(option);
      } else if (option->get_required()) {
        usage += " " + option->get_name() + " " + option->get_type_name();
      }
    }
    return usage + unparsed_ + "\n";
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_type_name().empty() ? "" : " " + option->get_type_name();
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    const std::string value = option->get_default_str();
    return option->get_description() + (value.empty() ? "" : " (default: " + value + ")");
  }

 private:
  std::string unparsed_;
};

/// Sets the help of a command that ends in a program and its arguments. Only some releases of CLI11 wrap a footer at 80
/// columns, so every footer is written in lines that are no longer.
CLI::App* with_program_help(CLI::App* command, const std::string& footer) {
  command->formatter(std::make_shared<HelpFormatter>(" PROGRAM [ARGS...]"));
  return command->footer(
      "Options come before PROGRAM; all that follows it is the program's. A PROGRAM\n"
      "that ends in .py, or -m MODULE, runs under the Python that Rankwise is installed\n"
      "in. Anything else is executed.\n\n" +
      footer);
}

/// An integer option. Its range is checked, but not shown in the help.
CLI::Option* add_integer(CLI::App& command, const char* names, const char* type, auto& value, const char* help, int min,
                         int max) {
  return command.add_option(names, value, help)->type_name(type)->check(CLI::Range(min, max).description(""));
}

/// The number of ranks, or as for torchrun a kind of device, for one rank on each.
CLI::Option* add_ranks(CLI::App& command, int& ranks, const char* help, const DeviceCounter& count_devices) {
  const CLI::Validator counted(
      [&count_devices](std::string& text) {
        const bool is_kind = text == "gpu" || text == "xpu" || text == "cpu" || text == "auto";
        const std::string kind = std::exchange(text, is_kind ? std::to_string(count_devices(text)) : text);
        return is_kind && text == "0" ? "PyTorch finds no " + kind + " on this machine" : "";
      },
      "");
  return add_integer(command, "-n,--nproc-per-node,--nproc_per_node", "N", ranks, help, 1, kMaxRanks)
      ->transform(counted);
}

CLI::Option* add_hang_timeout(CLI::App& command, auto& seconds, const char* help,
                              const CLI::Validator& range = CLI::NonNegativeNumber) {
  return command.add_option("--hang-timeout", seconds, help)->check(range.description(""))->type_name("SECONDS");
}

/// An option that takes one value and may be repeated.
void add_repeatable(CLI::App& command, const char* name, auto& values, const char* help, const char* type) {
  command.add_option(name, values, help)->allow_extra_args(false)->type_name(type);
}

void add_recording_options(CLI::App& command, check::RecordSettings& settings) {
  settings.sketches_all = base::variable("RANKWISE_SKETCH_ALL") == "1";
  const auto set_steps = [&settings](const std::string& text) {
    settings.to_end = text == "all";
    settings.steps = check::kMostSteps;
    if (!settings.to_end && (!CLI::detail::lexical_cast(text, settings.steps) || settings.steps < 1 ||
                             settings.steps > check::kMostSteps)) {
      throw CLI::ValidationError("--steps", "expected 'all' or a number from 1 to 10000, and got '" + text + "'");
    }
  };
  command
      .add_option_function<std::string>(
          "--steps", set_steps,
          "Optimizer steps to compare, or all: to the program's end, with the files that it saves")
      ->type_name("K")
      ->default_str("3");
  command.add_flag("--keep-dropout", settings.keep_dropout, "Leave dropout on");
  command.add_flag("--keep-kernels", settings.keep_kernels,
                   "Leave TF32, cuDNN's benchmarking and nondeterministic kernels as the program has them");
  add_repeatable(command, "--include", settings.include,
                 "Record only these modules and parameters, such as 'blocks.0*'; repeatable", "PATTERN");
  add_repeatable(command, "--exclude", settings.exclude, "Do not record these; repeatable", "PATTERN");
}

struct TorchrunFlags {
  process::Environment environment;
  std::string nodes = "1";
  int node_rank = 0;
  int restarts = 0;
  bool no_python = false;
  std::vector<std::string> ignored;
};

constexpr const char* kTorchrunFooter =
    "Also accepted, as by torchrun: --standalone, --nnodes 1, --master-addr,\n"
    "--master-port, --no-python, --role, --rdzv-*, --node-rank 0, --max-restarts 0,\n"
    "--local-addr, --monitor-interval, --virtual-local-rank, and -n gpu, xpu, cpu or\n"
    "auto. Its options for logs and NUMA binding have no effect.";

/// The options of torchrun that make sense on one host. Only the footer of the help lists them.
void add_torchrun_flags(CLI::App& command, TorchrunFlags& flags) {
  constexpr int kMaxPort = 65535;
  const auto spellings = [](const std::string& name) {
    std::string underscored = name;
    std::ranges::replace(underscored, '-', '_');
    return "--" + name + (underscored == name ? "" : ",--" + underscored);
  };
  const auto add_variable = [&](const char* name, const char* variable) {
    const auto set = [&flags, variable](const std::string& value) { flags.environment[variable] = value; };
    return command.add_option_function<std::string>(spellings(name), set)->group("");
  };
  add_variable("master-addr", "MASTER_ADDR");
  add_variable("master-port", "MASTER_PORT")->check(CLI::Range(1, kMaxPort));
  add_variable("rdzv-id", "TORCHELASTIC_RUN_ID");
  add_variable("role", "ROLE_NAME");
  command.add_option(spellings("nnodes"), flags.nodes)->group("");
  command.add_option(spellings("node-rank"), flags.node_rank)->group("");
  command.add_option(spellings("max-restarts"), flags.restarts)->group("");
  command.add_flag(spellings("no-python"), flags.no_python)->group("");
  command.add_flag(spellings("standalone"))->group("");
  // These configure torchrun's agents. Rankwise has none, so it accepts and ignores them.
  for (const char* name : {"rdzv-backend", "rdzv-endpoint", "rdzv-conf", "local-addr", "monitor-interval",
                           "start-method", "event-log-handler", "signals-to-handle", "shutdown-timeout"}) {
    command.add_option(spellings(name))->expected(1)->group("");
  }
  command.add_flag(spellings("run-path"))->group("");
  command
      .add_flag_callback(spellings("virtual-local-rank"),
                         [&flags] { flags.environment[process::kVirtualLocalRank] = "1"; })
      ->group("");
  // A user might miss the effect of these, and is told.
  for (const std::string name :
       {"log-dir", "redirects", "tee", "local-ranks-filter", "log-line-prefix-template", "duplicate-stdout-filters",
        "duplicate-stderr-filters", "logs-specs", "numa-binding"}) {
    const std::string letter = name == "redirects" || name == "tee" ? ",-" + name.substr(0, 1) : "";
    const auto note = [&flags, name](const std::string& /*value*/) { flags.ignored.push_back("--" + name); };
    command.add_option_function<std::string>(spellings(name) + letter, note)->group("");
  }
}

/// `on_several_hosts` says what to do there in place of `verb`.
void require_one_host(const TorchrunFlags& flags, const Words& program, const std::string& verb,
                      const std::string& on_several_hosts) {
  if ((flags.nodes != "1" && flags.nodes != "1:1") || flags.node_rank != 0) {
    throw base::Error("rankwise " + verb + " starts ranks on one host. On several, keep torchrun and " +
                      on_several_hosts);
  }
  if (flags.restarts != 0) {
    throw base::Error("--max-restarts must be 0: rankwise " + verb + " stops at the first failure, to name it");
  }
  if (flags.no_python && !program.empty() && program[0] == "-m") {
    throw base::Error("--no-python cannot be combined with -m");
  }
}

void add_device(CLI::App& command, const char* name, std::string& type, const char* help) {
  const CLI::Validator is_type(
      [](const std::string& text) {
        const bool is_word =
            !text.empty() && text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
        return is_word ? "" : "expected a device type, such as cpu or cuda, and got '" + text + "'";
      },
      "");
  command.add_option(name, type, help)->type_name("TYPE")->check(is_type);
}

struct CheckFlags {
  check::CheckOptions options;
  TorchrunFlags torchrun;
  std::string reference;
  std::string resume_arguments;
  Words layouts;
  std::string out;
};

CLI::App* add_check(CLI::App& app, CheckFlags& flags, const DeviceCounter& count_devices) {
  CLI::App* command = app.add_subcommand("check", "Run PROGRAM on one rank and on N, compare, and explain");
  check::CheckOptions& options = flags.options;
  add_ranks(*command, options.actual.ranks, "Ranks to start. Leave it out if PROGRAM is a launcher", count_devices);
  add_integer(*command, "--reference-ranks", "M", options.reference.ranks, "Ranks of the reference (default: 1)", 1,
              kMaxRanks);
  command->add_option("--reference", flags.reference, "Another program as the reference")->type_name("'PROGRAM ARGS'");
  CLI::Option* kept = command
                          ->add_option("--reference-trace", options.reference_trace,
                                       "A kept reference and its noise runs, in place of running them")
                          ->type_name("DIR");
  add_repeatable(*command, "--each", flags.layouts,
                 "Check the ranks with these added arguments; repeatable, for a table of layouts", "'ARGS'");
  command->add_flag("--exact", options.exact, "Demand equal bits");
  command->add_flag("--sync-init", options.sync_init, "Start the reference from the ranks' weights, even loaded ones");
  CLI::Option* resume = command->add_flag("--resume", options.resumes,
                                          "Start again from the first checkpoint, and compare with the unbroken run");
  command->add_option("--resume-args", flags.resume_arguments, "Add these to the second start")
      ->type_name("'ARGS'")
      ->needs(resume);
  add_integer(*command, "--resume-ranks", "M", options.resume_ranks, "Ranks of the second start", 1, kMaxRanks)
      ->needs(resume);
  add_device(*command, "--device", options.recording.device, "Run on this device, whichever accelerator PROGRAM names");
  add_device(*command, "--reference-device", options.reference_device, "The same for the reference alone");
  resume->excludes("--reference", "--reference-ranks", "--reference-device", "--sync-init", "--each",
                   "--reference-trace");
  kept->excludes("--reference", "--reference-ranks", "--reference-device", "--sync-init");
  add_recording_options(*command, options.recording);
  add_hang_timeout(*command, options.hang_seconds,
                   "End a run that makes no progress for this long (default: 120 if idle, 600 if busy); 0 never");
  command->add_option("--out", flags.out, "Keep the logs and traces in this folder")->type_name("DIR");
  add_torchrun_flags(*command, flags.torchrun);
  return with_program_help(command,
                           kTorchrunFooter + std::string("\n\nExample: rankwise check -n 4 train.py --lr 3e-4"));
}

struct RunFlags {
  RunRequest request;
  std::string out;
  TorchrunFlags torchrun;
};

CLI::App* add_run(CLI::App& app, RunFlags& flags, const DeviceCounter& count_devices) {
  CLI::App* command = app.add_subcommand("run", "Launch ranks as torchrun does, and name the first point of failure");
  failure::RunOptions& options = flags.request.options;
  add_ranks(*command, options.ranks, "Ranks to start", count_devices)->capture_default_str();
  command->add_flag("--watch", options.watch, "Check every collective, and hold every training step against the rules");
  add_hang_timeout(*command, options.hang_seconds, "End a job that makes no progress for this long; 0 never")
      ->capture_default_str();
  command->add_option("--out", flags.out, "Keep each rank's logs and the evidence in this folder")->type_name("DIR");
  add_torchrun_flags(*command, flags.torchrun);
  return with_program_help(command, kTorchrunFooter);
}

CLI::App* add_ops(CLI::App& app, RunFlags& flags, const DeviceCounter& count_devices) {
  CLI::App* command =
      app.add_subcommand("ops", "Run PROGRAM, and hold each operator against float64 and against itself");
  failure::RunOptions& options = flags.request.options;
  operators::Settings& settings = flags.request.operators.emplace();
  options.ranks = 0;
  add_ranks(*command, options.ranks, "Ranks to start. Leave it out for one process, or if PROGRAM starts its own",
            count_devices);
  add_integer(*command, "--steps", "K", settings.steps, "End the program after this many optimizer steps", 1,
              INT32_MAX);
  add_device(*command, "--device", settings.device, "Run on this device, whichever accelerator PROGRAM names");
  command->add_flag("--every-call", settings.judges_every_call,
                    "Judge every call, not a sample of those with equal shapes");
  command->add_flag("--watch", options.watch, "Also check every collective");
  add_hang_timeout(*command, options.hang_seconds, "End a job that makes no progress for this long; 0 never")
      ->capture_default_str();
  command->add_option("--out", flags.out, "Keep the logs, and a reproducer of each fault, in this folder")
      ->type_name("DIR");
  add_torchrun_flags(*command, flags.torchrun);
  return with_program_help(command, "Example: rankwise ops --out fault -m pytest test_model.py -k test_no_grad");
}

CLI::App* add_record(CLI::App& app, RecordOptions& options) {
  check::RecordSettings& settings = options.settings;
  CLI::App* command = app.add_subcommand("record", "Record one rank under another launcher, such as torchrun");
  command->add_option("--out", settings.out, "The folder that all ranks record into")->required()->type_name("DIR");
  add_integer(*command, "--noise", "SEED", settings.noise_seed, "Make it a noise run, with this seed", 0, INT32_MAX);
  add_recording_options(*command, settings);
  add_repeatable(*command, "--whole", settings.whole,
                 "Store these tensors whole, not only as sketches: keys that diff names, or '*'; repeatable", "KEY");
  command
      ->add_flag("--watch", options.watch,
                 "Instead of tensors, record every collective and step and how the rank ends, for triage and diff")
      ->excludes("--noise", "--steps", "--keep-dropout", "--keep-kernels", "--include", "--exclude", "--whole");
  return with_program_help(command,
                           "Example: torchrun --nproc-per-node 4 --no-python \\\n"
                           "rankwise record --out trace train.py");
}

CLI::App* add_diff(CLI::App& app, check::DiffOptions& options) {
  CLI::App* command = app.add_subcommand("diff", "Compare two tensor files, checkpoints or recorded runs");
  command->add_option("EXPECTED", options.expected, "The reference: a file or a folder")->required()->type_name("");
  command->add_option("ACTUAL", options.actual, "What is held against it")->required()->type_name("");
  add_repeatable(*command, "--noise", options.noise, "A noise run of EXPECTED; give about three", "DIR");
  command->add_option("--rtol", options.tolerances.rtol, "Relative tolerance for files (default: the dtype's)")
      ->type_name("X");
  command->add_option("--atol", options.tolerances.atol, "Absolute tolerance for files (default: the dtype's)")
      ->type_name("X");
  command->add_flag("--exact", options.tolerances.exact, "Demand equal bits, with no tolerance")
      ->excludes("--rtol", "--atol");
  return command->footer(
      "Files may be .safetensors (or an index of shards), .npy, .npz, torch.save state\n"
      "dicts, or torch.distributed.checkpoint folders, in any pairing. None of them can\n"
      "run code.");
}

CLI::App* add_triage(CLI::App& app, failure::TriageOptions& options) {
  CLI::App* command = app.add_subcommand("triage", "Name the first point of failure in what a job has left");
  command
      ->add_option(
          "PATH", options.paths,
          "Logs, JUnit XML, gzip of either, folders of them, or - for standard input (the default). Or "
          "folders of record --watch or run --out: one for each host, or one for all. Or Flight Recorder dumps")
      ->type_name("");
  add_hang_timeout(*command, options.hang_seconds, "Ranks that wait, with no call for this long, hang; 0 never")
      ->capture_default_str();
  add_integer(*command, "--launch", "K", options.launch,
              "Which restart or job in the folder, from 1 (default: the last)", 1, INT32_MAX);
  return command;
}

CLI::App* add_links(CLI::App& app, failure::LinksOptions& options) {
  CLI::App* command = app.add_subcommand("links", "Test every collective and every pair of ranks; print the matrix");
  add_integer(*command, "-n,--nproc-per-node", "N", options.ranks,
              "Ranks to start. Without it, be one rank of torchrun or srun", 1, kMaxRanks);
  command->add_option("--backend", options.backend, "The backend to test (default: the device's)")->type_name("NAME");
  command
      ->add_option("--device", options.device, "cpu, cuda, xpu... (default: the accelerator, if the backend serves it)")
      ->type_name("TYPE");
  add_repeatable(*command, "--import", options.imports, "Import this module first, for a backend that it registers",
                 "MODULE");
  add_hang_timeout(*command, options.hang_seconds, "Give up on a call after this long; 0 waits for ever",
                   CLI::Range(0.0, 1e6))
      ->capture_default_str();
  return command;
}

check::CheckOptions finish_check(const CLI::App& command, CheckFlags flags, const Words& program) {
  check::CheckOptions& options = flags.options;
  require_one_host(flags.torchrun, program, "check",
                   "start on each: rankwise check --out SHARED_DIR torchrun --nnodes ... PROGRAM");
  options.environment = flags.torchrun.environment;
  options.out = flags.out;
  options.actual.command = program;
  options.reference.command = command.count("--reference") > 0 ? split_command(flags.reference) : program;
  options.resume_arguments = split_command(flags.resume_arguments, "--resume-args");
  std::ranges::transform(flags.layouts, std::back_inserter(options.layouts),
                         [](const std::string& text) { return split_command(text, "--each"); });
  options.has_own_steps = command.count("--steps") > 0;
  options.has_own_reference = command.count("--reference") > 0;
  if (options.reference.ranks == 0 && options.actual.ranks > 0) {
    options.reference.ranks = 1;
  }
  return options;
}

RunRequest finish_run(RunFlags flags, Words program) {
  const std::string verb = flags.request.operators ? "ops" : "run";
  require_one_host(flags.torchrun, program, verb,
                   flags.request.operators
                       ? "start on each: rankwise ops torchrun --nnodes ... PROGRAM"
                       : "give it this program: --no-python rankwise record --watch --out DIR PROGRAM; then read the "
                         "evidence with rankwise triage DIR");
  if (program.empty()) {
    throw base::Error("no program was given; name one, as in: rankwise " + verb + " -n 4 train.py");
  }
  flags.request.options.environment = flags.torchrun.environment;
  flags.request.options.program = std::move(program);
  flags.request.options.out = flags.out;
  flags.request.uses_python = !flags.torchrun.no_python;
  return flags.request;
}

}  // namespace

Invocation parse_arguments(const Words& words, const DeviceCounter& count_devices) {
  CLI::App app("Checks that N ranks compute what one process computes, or names the first rank, tensor and cause.",
               "rankwise");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", "rankwise " RANKWISE_VERSION);
  app.require_subcommand(1);
  app.footer("Exit status: 0 nothing wrong, 1 something wrong, 2 bad usage or unreadable\ninput, 3 inconclusive.");
  Invocation invocation;
  CheckFlags check_flags;
  RecordOptions record_options;
  check::DiffOptions diff_options;
  RunFlags run_flags;
  RunFlags ops_flags;
  failure::TriageOptions triage_options;
  failure::LinksOptions links_options;
  CLI::App* check = add_check(app, check_flags, count_devices);
  CLI::App* run = add_run(app, run_flags, count_devices);
  CLI::App* ops = add_ops(app, ops_flags, count_devices);
  CLI::App* record = add_record(app, record_options);
  CLI::App* diff = add_diff(app, diff_options);
  CLI::App* triage = add_triage(app, triage_options);
  CLI::App* links = add_links(app, links_options);
  for (CLI::App* command : {check, run, ops, record, diff, triage, links}) {
    command->add_option("--json", invocation.outputs.json, "Write the report as JSON; - is standard output")
        ->type_name("FILE");
  }
  for (CLI::App* command : {check, run, ops}) {
    command->add_flag("--strict", invocation.outputs.strict,
                      command == check ? "Exit with 1 on a warning too, or on the verdict consistent"
                                       : "Exit with 1 on a warning too");
  }
  for (CLI::App* command : {check, ops, diff}) {
    command->add_option("--html", invocation.outputs.html, "Write the report as one page")->type_name("FILE");
  }

  check->add_option("--junit", invocation.outputs.junit, "Write the report as JUnit XML, with a case for each layout")
      ->type_name("FILE");

  auto end = words.end();
  for (const CLI::App* command : {check, run, ops, record}) {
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
  } catch (const CLI::ParseError& error) {
    throw base::Error(std::string(error.what()) + "; see rankwise " +
                      (app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ") + "--help");
  }

  invocation.inputs = {diff_options.expected, diff_options.actual};
  invocation.inputs.insert(invocation.inputs.end(), triage_options.paths.begin(), triage_options.paths.end());
  std::vector<Words> commands{program, split_command(check_flags.reference),
                              split_command(check_flags.resume_arguments, "--resume-args")};
  std::ranges::for_each(check_flags.layouts,
                        [&](const std::string& text) { commands.push_back(split_command(text, "--each")); });
  for (const Words& command : commands) {
    for (const std::string& word : command) {
      invocation.inputs.insert(invocation.inputs.end(), {word, word.substr(word.find('=') + 1)});
    }
  }
  const RunFlags& job_flags = ops->parsed() ? ops_flags : run_flags;
  invocation.ignored = check->parsed() ? check_flags.torchrun.ignored : job_flags.torchrun.ignored;
  if (check->parsed()) {
    invocation.command = finish_check(*check, check_flags, program);
  } else if (run->parsed() || ops->parsed()) {
    invocation.command = finish_run(job_flags, program);
  } else if (triage->parsed()) {
    invocation.command = triage_options;
  } else if (links->parsed()) {
    invocation.command = links_options;
  } else if (record->parsed()) {
    record_options.program = std::move(program);
    // The user may give seed 0, but to the recorder 0 means no noise, so seeds are shifted by one.
    record_options.settings.noise_seed += record->count("--noise") > 0 ? 1 : 0;
    invocation.command = record_options;
  } else {
    invocation.command = diff_options;
  }
  return invocation;
}

}  // namespace rankwise::cli
