#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "tensor/distance.hpp"
#include "tensor/view.hpp"

namespace rankwise::check {

inline constexpr int kTraceVersion = 1;

/// `count` consecutive indices from `start`.
struct Range {
  std::int64_t start = 0;
  std::int64_t count = 0;

  bool operator==(const Range&) const = default;
};

/// Where the program itself says that a tensor belongs, as a DTensor or a flat FSDP parameter does.
struct Placement {
  tensor::Shape whole;
  /// For each dimension, the indices held, in local order. One list for all of `whole` when `flat`.
  std::vector<std::vector<Range>> held;
  bool flat = false;
  std::vector<int> summed_over;  ///< The ranks whose values add up to the real one. Empty when it is not partial.
  double weight = 1;             ///< The factor on that sum.
};

enum class Role : std::uint8_t { kInitial, kInput, kOutput, kGradient, kUpdated, kBatch, kOutputGradient };

/// One tensor as one rank saw it. A round is a forward pass or several, with the update that follows them.
struct TensorEvent {
  std::string key;  ///< Names the same tensor in every run of one program. A later event replaces an earlier one.
  Role role = Role::kInitial;
  int round = 0;
  int model = -1;  ///< -1 for a parameter that only an optimizer knows.
  std::string name;
  std::vector<std::string> aliases;  ///< The other names of a tied parameter.
  int call = -1;
  std::string slot;       ///< The position among a call's arguments or results.
  bool computed = false;  ///< An input that has a history in autograd.
  bool held = false;      ///< The optimizer that steps holds this parameter.
  bool zero = false;      ///< A gradient with no other value.
  bool still = false;     ///< An updated weight that is too near its initial value for a wrong update to show.
  tensor::DType dtype = tensor::DType::kF32;
  tensor::Shape shape;
  std::string hash;  ///< Empty for a gradient that is None.
  double time = 0;   ///< Unix seconds.
  std::optional<Placement> placement;
  std::optional<tensor::Distance> distance;  ///< From the reference, in a noise run that keeps no tensors.
};

/// One call of a module, logged when it returns. A pass is an outermost call with all the calls inside it.
struct CallEvent {
  int id = 0;
  int parent = -1;
  int pass = 0;
  int round = 0;
  int model = -1;
  std::string name;
  std::string type;
  std::vector<int> sources;  ///< The nearest calls whose results this one's depend on, by autograd's graph.
  bool grad = false;
  bool random = false;            ///< Its own code drew random numbers.
  bool batch_statistics = false;  ///< It normalises by the statistics of this rank's batch.
  bool follows_draw = false;      ///< Random numbers were drawn between the previous pass and this one.
  bool returns_input = false;     ///< As nn.Identity does.
  bool criterion = false;         ///< One of torch.nn's losses.
  bool mark = false;
  bool staged = false;  ///< This rank ran some stages of the model, and gives the inputs and outputs of the whole.
};

struct StepEvent {
  int round = 0;
  int step = 0;
  std::string kind;  ///< "optimizer", "backward" or "call".
  std::vector<double> learning_rates;
};

/// Something that the recorder could not read.
struct UncheckedEvent {
  std::string name;
  std::string why;
  bool trained = false;  ///< It is a parameter that needs a gradient.
};

/// One result of a DataLoader's iterator. Its tensors are events whose name is `id`.
struct BatchEvent {
  std::string id;  ///< The same in every run: where the iterator was made, which one of those, and which batch.
  int round = 0;
  std::int64_t rows = 0;                                  ///< 0 at the end of an epoch.
  bool random = false;                                    ///< Making it drew random numbers, or may have.
  std::map<std::string, std::vector<std::string>> lists;  ///< Leaves that are no tensors, as JSON texts.
  bool opaque = false;                                    ///< It holds something that was not recorded.

  struct Sampler {
    int replicas = 1;
    int rank = 0;
    std::int64_t seed = 0;  ///< With the epoch added; 0 when it does not shuffle.
  };
  std::optional<Sampler> sampler;
};

// These throw Error or nlohmann::json::exception for a malformed event.
void from_json(const nlohmann::json& json, TensorEvent& event);
void from_json(const nlohmann::json& json, CallEvent& event);
void from_json(const nlohmann::json& json, StepEvent& event);
void from_json(const nlohmann::json& json, BatchEvent& event);
void to_json(nlohmann::json& json, const tensor::Distance& distance);

}  // namespace rankwise::check
