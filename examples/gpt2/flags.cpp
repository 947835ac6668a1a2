#include "flags.hpp"

#include <CLI/CLI.hpp>

namespace gpt2 {

Flags parse_flags(int count, char** arguments) {
  Flags flags;
  CLI::App app("Fine-tunes GPT-2, with the same bits at every layout.");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("--pp", flags.pp, "Ranks over which the layers are dealt out");
  app.add_option("--schedule", flags.schedule, "Of that pipeline")
      ->check(CLI::IsMember({"gpipe", "1f1b", "interleaved", "zero-bubble"}));
  app.add_flag("--timeline", flags.timeline, "Print the schedule");
  app.add_option("--dp", flags.dp, "Replicas; -1 takes the ranks that are left");
  app.add_option("--fsdp", flags.fsdp, "Ranks over which each replica is sharded");
  app.add_option("--tp", flags.tp, "Ranks over which each layer is split");
  app.add_flag("--sp", flags.sequence_parallel, "Split the sequence over those ranks too");
  app.add_option("--steps", flags.steps, "Train until this step")->check(CLI::NonNegativeNumber);
  app.add_option("--microbatches", flags.microbatches, "In a step; a multiple of dp x fsdp");
  app.add_option("--microbatch-size", flags.microbatch_size, "Sequences in each")->check(CLI::PositiveNumber);
  app.add_option("--context", flags.context, "Tokens in a sequence")->check(CLI::PositiveNumber);
  app.add_option("--blocks", flags.blocks, "Into which layers are cut; a multiple of tp");
  app.add_option("--threads", flags.threads, "On each rank");
  app.add_option("--lr", flags.rate, "0 means 5e-5, or 1e-3 with --tiny")->check(CLI::NonNegativeNumber);
  app.add_option("--dropout", flags.dropout)->check(CLI::Range(0.0, 1.0));
  app.add_option("--dtype", flags.dtype, "Of the passes")->check(CLI::IsMember({"float32", "bfloat16", "float16"}));
  app.add_option("--device", flags.device);
  app.add_flag("--tiny", flags.tiny, "A new four-layer model on bytes, which needs no download");
  app.add_option("--model", flags.model, "A folder, or a name on the Hugging Face hub");
  app.add_option("--text", flags.text, "A UTF-8 file to train on");
  app.add_option("--export", flags.export_file, "Write the whole weights to this safetensors file");
  app.add_option("--save", flags.save, "Write a checkpoint to this file after each step");
  app.add_option("--resume", flags.resume, "Start from this checkpoint");
  app.add_option("--logits", flags.logits, "Write the logits for the start of the text to this file, as raw float32");
  try {
    app.parse(count, arguments);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? 0 : 2);
  }
  flags.rate = flags.rate > 0 ? flags.rate : flags.tiny ? 1e-3 : 5e-5;
  return flags;
}

}  // namespace gpt2
