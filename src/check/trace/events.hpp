#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensor/distance.hpp"
#include "tensor/view.hpp"

// The events of a rank's log, which docs/reference/formats.md describes. An iteration, stored as "round", is one or
// more forward passes and the update that follows them.
namespace rankwise::check {

/// `count` consecutive indices from `start`.
struct Range {
  std::int64_t start = 0;
  std::int64_t count = 0;

  bool operator==(const Range&) const = default;
};

std::vector<Range> ranges_of(const std::vector<std::pair<std::int64_t, std::int64_t>>& starts_and_counts);

/// Where the program itself says that a tensor belongs, as a DTensor or a flat FSDP parameter does.
struct Placement {
  tensor::Shape whole;
  /// For each dimension, the indices held, in local order. One list for all of `whole` when `flat`.
  std::vector<std::vector<Range>> held;
  bool flat = false;
  std::vector<int> summed_over;  ///< The ranks whose values add up to the whole. Empty unless the tensor is partial.
  double weight = 1;             ///< The factor on that sum.
};

/// The kind of an observation. The set is open: a trace may hold kinds that have no constant here.
class Role {
 public:
  static const Role kInitial, kInput, kOutput, kOutputGradient, kGradient, kUpdated, kBatch;
  static const Role kDraw, kGeneratorState, kOwnGradient, kReplicated, kSamples, kEpoch, kRecomputed;
  static const Role kBuffer, kStatistics, kKept, kOptimizerState, kLossScale, kSaved, kRestarted;

  consteval explicit Role(const char* name) : name_(name) {}
  /// Keeps one copy of each distinct name for the life of the process. Thread-safe.
  static Role named(const std::string& name);

  [[nodiscard]] constexpr std::string_view name() const { return name_; }
  auto operator<=>(const Role&) const = default;

 private:
  std::string_view name_;
};

inline constexpr Role Role::kInitial{"initial"};
inline constexpr Role Role::kInput{"input"};
inline constexpr Role Role::kOutput{"output"};
inline constexpr Role Role::kOutputGradient{"output_gradient"};
inline constexpr Role Role::kGradient{"gradient"};
inline constexpr Role Role::kUpdated{"updated"};
inline constexpr Role Role::kBatch{"batch"};
/// The result of a random operator. `name` is its site, and `call` the pass that it lies in.
inline constexpr Role Role::kDraw{"draw"};
/// A digest of the generators of Python and NumPy after they have been drawn from. Their draws cannot be replayed.
inline constexpr Role Role::kGeneratorState{"generator_state"};
/// Every own_gradient_stride()-th element of what one backward pass, numbered by `call`, adds to a parameter's gradient
/// before any reduction. `slot` is the parameter's number of elements.
inline constexpr Role Role::kOwnGradient{"own_gradient"};
/// The first tensor of a pass that the program declares equal on the ranks that `slot` lists.
inline constexpr Role Role::kReplicated{"replicated"};
/// The pickled list that a loader gave its collate_fn for the batch `name`.
inline constexpr Role Role::kSamples{"samples"};
/// For the first samples of a training loader's epoch, a row of two digests: of the largest field, and of the others.
inline constexpr Role Role::kEpoch{"epoch"};
/// An output of the module `name` that activation checkpointing has computed again, or a draw there if `slot` is
/// "draw".
inline constexpr Role Role::kRecomputed{"recomputed"};

// The next five are state, as it is before the training of their iteration. It is logged at first and when it changes.
// A model that is not trained has the `model` -1. Its `slot` is then its class, " made at ", and that source line.

/// `held` says that it is part of the module's state_dict.
inline constexpr Role Role::kBuffer{"buffer"};
/// A buffer of a layer that normalises by each rank's own batch.
inline constexpr Role Role::kStatistics{"statistics"};
/// A parameter that no optimizer holds: a frozen one, or one of a model that is not trained. `held` says it is frozen.
inline constexpr Role Role::kKept{"kept"};
/// The entry `slot` of an optimizer's state for the parameter `name`.
inline constexpr Role Role::kOptimizerState{"optimizer_state"};
inline constexpr Role Role::kLossScale{"loss_scale"};

/// The entry `name` of the file `slot`, which the line `origin` saved when `call` iterations had been finished.
inline constexpr Role Role::kSaved{"saved"};
/// The ranks' weight, which the reference has taken in the place of its own updated one.
inline constexpr Role Role::kRestarted{"restarted"};

/// Leaves about a thousand elements. It is odd, so that they do not all lie in a few columns.
inline std::int64_t own_gradient_stride(std::int64_t elements) { return (elements / 1024) | 1; }

/// An observation: one tensor as one rank saw it, with its kind, name, iteration and layout.
struct TensorEvent {
  std::string key;  ///< Names the same tensor in every run of one program. A later event replaces an earlier one.
  Role role = Role::kInitial;
  int iteration = 0;
  int model = -1;  ///< -1 for a parameter that only an optimizer knows.
  std::string name;
  std::vector<std::string> aliases;  ///< The other names of a tied parameter.
  int call = -1;
  std::string slot;       ///< The position among a call's arguments or results.
  bool computed = false;  ///< An input that has a history in autograd.
  bool held = false;      ///< The optimizer that steps holds this parameter.
  bool zero = false;      ///< A gradient whose elements are all zero.
  bool still = false;     ///< An updated weight that is too near its initial value for a wrong update to show.
  std::string origin;     ///< For an initial weight: the fingerprint of the random draw that it comes from.
  tensor::DType dtype = tensor::DType::kF32;
  tensor::Shape shape;
  std::string hash;      ///< Empty for a gradient that is None.
  std::string sketch;    ///< The name of the sketch in the store. Empty if the tensor is only stored whole.
  bool is_whole = true;  ///< The store has all its elements.
  double time = 0;       ///< Unix seconds.
  std::optional<Placement> placement;
  std::optional<tensor::Distance> distance;  ///< From the reference, in a noise run that keeps no tensors.
};

/// One call of a module, logged when it returns. A pass is an outermost call with all the calls inside it.
struct CallEvent {
  int id = 0;
  int parent = -1;
  int pass = 0;
  int iteration = 0;
  int model = -1;
  std::string name;
  std::string type;
  std::vector<int> sources;  ///< The nearest calls whose results this one's depend on, by autograd's graph.
  bool grad = false;
  bool random = false;            ///< The module drew random numbers outside its children.
  bool batch_statistics = false;  ///< The module normalises by the statistics of this rank's batch.
  bool follows_draw = false;      ///< Random numbers were drawn between the previous pass and this one.
  bool returns_input = false;     ///< The result is one of the arguments, as with nn.Identity.
  bool criterion = false;         ///< The module is one of torch.nn's losses.
  bool evaluates = false;         ///< The module is in eval mode.
  bool mark = false;              ///< The event stands for a call of rankwise.mark.
  bool staged = false;  ///< This rank ran some stages of the model, and gives the inputs and outputs of the whole.
};

/// One update of the weights. With several optimizers, several events have the same `step`.
struct StepEvent {
  int iteration = 0;
  int step = 0;
  std::string kind;  ///< "optimizer", "backward" or "call".
  std::vector<double> learning_rates;
  /// For each group, the other numbers that a schedule may set, such as its momentum.
  std::vector<std::map<std::string, double>> hyperparameters;
};

/// The values of a small tensor that the program's own code has turned into numbers or text.
struct NumberEvent {
  int iteration = 0;
  std::string source;
  int column = 0;  ///< Tells apart several reads in one line.
  std::vector<double> values;
  bool reduced = false;  ///< The values follow from the result of one of the program's reductions.
};

/// Something that the recorder could not read.
struct UncheckedEvent {
  std::string name;
  std::string why;
  bool trained = false;  ///< The subject is a parameter that needs a gradient.
};

/// One result of a DataLoader's iterator. Its tensors are events whose name is `id`.
struct BatchEvent {
  std::string id;  ///< The same in every run: the iterator's source line, its number there, and the batch's number.
  int iteration = 0;
  std::int64_t rows = 0;                                  ///< 0 at the end of an epoch.
  bool random = false;                                    ///< Loading the batch may have drawn random numbers.
  std::map<std::string, std::vector<std::string>> lists;  ///< Leaves that are not tensors, as JSON texts.
  bool opaque = false;                                    ///< Some leaf of the batch was not recorded.

  struct Sampler {
    int replicas = 1;
    int rank = 0;
    std::int64_t seed = 0;  ///< Includes the epoch. 0 for a sampler that does not shuffle.
  };
  std::optional<Sampler> sampler;
  std::int64_t length = -1;  ///< The batches in an epoch. -1 for an IterableDataset, or if unknown.
  int workers = 0;
  bool shuffles = false;  ///< The sampler is one of PyTorch's that give a random order.

  /// The part of `id` that all batches of one iterator share.
  [[nodiscard]] std::string iterator() const { return id.substr(0, id.rfind('/')); }
};

// The readers throw Error or nlohmann::json::exception for a malformed event.
void from_json(const nlohmann::json& json, TensorEvent& event);
void from_json(const nlohmann::json& json, CallEvent& event);
void from_json(const nlohmann::json& json, StepEvent& event);
void from_json(const nlohmann::json& json, BatchEvent& event);
void from_json(const nlohmann::json& json, NumberEvent& event);
void to_json(nlohmann::json& json, const Placement& placement);

}  // namespace rankwise::check
