#pragma once

#include <cstdint>
#include <string>

namespace gpt2 {

struct Flags {
  int pp = 1;
  std::string schedule = "1f1b";
  bool timeline = false;
  int dp = -1;
  int fsdp = 1;
  int tp = 1;
  bool sequence_parallel = false;
  int64_t steps = 20;
  int64_t microbatches = 12;
  int64_t microbatch_size = 1;
  int64_t context = 64;
  int64_t blocks = 4;
  int threads = 1;
  double rate = 0;
  double dropout = 0.1;
  std::string dtype = "float32";
  std::string device = "cpu";
  bool tiny = false;
  std::string model = "distilbert/distilgpt2";
  std::string text = RANKWISE_TEXT;
  std::string export_file;
  std::string save;
  std::string resume;
  std::string logits;
};

/// Exits with a message for --help or a mistake.
Flags parse_flags(int count, char** arguments);

}  // namespace gpt2
