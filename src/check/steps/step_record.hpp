#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensor/sketch/checksum.hpp"

// What a watched rank logs of one step of one optimizer, as it is about to take it.
namespace rankwise::check {

/// Every watched_stride()-th element of a whole gradient. Those that a rank's shard lacks are NaN. Empty if not read.
using GradientSample = std::vector<float>;

inline std::int64_t watched_stride(std::int64_t elements) { return (elements / 48) | 1; }

struct NamedChecksum {
  std::string name;
  tensor::Checksum checksum;
};

/// What a backward pass has added to a gradient, before any reduction.
struct OwnPass {
  int age = 0;  ///< The backward passes since. The oldest entry may be the sum of several.
  GradientSample sample;
};

/// How a parameter's ranks are to treat its gradient, as far as a wrapper says.
enum class Reduction : std::uint8_t { kUnknown, kSum, kByHook, kLeftOut };

struct WatchedTensor {
  std::string name;
  tensor::Shape shape;  ///< Of the whole.
  std::string place;    ///< Equal on ranks that declare the same part of the whole.
  std::string group;    ///< Equal on the ranks that a wrapper or a mesh spans. Empty if none is declared.
  int group_size = 0;
  Reduction reduction = Reduction::kUnknown;
  bool is_trained = true;  ///< Otherwise it is a buffer, or a parameter that no optimizer holds.
  tensor::Checksum value;
  std::optional<tensor::Checksum> gradient;
  std::vector<NamedChecksum> state;
  GradientSample seen;     ///< As the optimizer has it.
  GradientSample reduced;  ///< As the last backward pass left it.
  GradientSample before;   ///< As that pass found it.
  std::vector<OwnPass> own;
  tensor::DType own_dtype = tensor::DType::kF32;
};

struct StepRecord {
  std::string optimizer;  ///< Equal on ranks whose optimizers hold the same parameters. Empty if no step followed.
  std::int64_t step = 0;
  std::vector<double> learning_rates;
  std::vector<NamedChecksum> inputs;   ///< Since the rank's last record, by model.
  std::vector<NamedChecksum> outputs;  ///< The same by module, in the order in which they first returned.
  std::string first_nan;               ///< The module whose output was the first to have one.
  std::int64_t first_nan_call = 0;     ///< The outputs that came before that.
  std::vector<WatchedTensor> tensors;
  std::string failure;  ///< If set, why the rank logs no more.
};

/// Leaves out the outputs, which only the history keeps.
std::string encode(const StepRecord& record);
/// Throws nlohmann::json::exception or Error.
StepRecord decode_step(std::string_view bytes);

}  // namespace rankwise::check
