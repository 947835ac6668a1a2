#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>

#include "check/align/spans.hpp"
#include "check/trace/reader.hpp"
#include "report/report.hpp"

// The unit that is measured and judged: one tensor of the reference, with the ranks' shards of it.
namespace rankwise::check {

using report::Cause;
using report::Phase;
using report::Verdict;

/// `value` over `limit`, where 0 / 0 is 0.
double ratio_to(double value, double limit);

/// The middle value, or the larger of the two. Zero if there are no values.
double upper_median(std::vector<double> values);

/// One tensor in a trace. The run must outlive it.
struct RecordedTensor {
  const Run* run = nullptr;
  const RankLog* log = nullptr;
  const TensorEvent* event = nullptr;

  [[nodiscard]] tensor::Tensor open() const { return run->open(*event); }
  [[nodiscard]] StoredValues values() const { return run->values(*event); }
  [[nodiscard]] bool has_whole() const { return run->has_whole(*event); }
  [[nodiscard]] bool want_whole() const { return run->want_whole(*event); }
  /// The tensor with the same key and shape on `rank` of `other`, if it has values.
  [[nodiscard]] std::optional<RecordedTensor> find_in(const Run& other, int rank) const;
};

/// A recorded tensor, or a weighted sum of partial ones. With no terms it is zero, as for a gradient that is None.
struct TensorSum {
  std::vector<RecordedTensor> terms;
  tensor::Shape shape;
  double weight = 1;

  static TensorSum of(const RecordedTensor& source) { return {.terms = {source}, .shape = source.event->shape}; }
  /// `source`, plus the other ranks' terms if it is a partial DTensor. Nothing if one of those terms is missing.
  static std::optional<TensorSum> reduced(const RecordedTensor& source);

  /// These four are as Run's.
  [[nodiscard]] tensor::Tensor open() const;
  [[nodiscard]] StoredValues values() const;
  [[nodiscard]] bool has_whole() const { return std::ranges::all_of(terms, &RecordedTensor::has_whole); }
  [[nodiscard]] bool want_whole() const;
  /// A key that is equal for equal values.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] tensor::DType dtype() const { return terms.empty() ? tensor::DType::kF32 : terms.front().event->dtype; }
};

/// The part of a tensor that some ranks hold, with the same bits on each. It may be the whole tensor.
struct Shard {
  TensorSum value;
  std::vector<int> ranks;
  Spans spans;
  tensor::Distance distance;
  bool unchanged = false;  ///< An updated weight with the bits that it had before the step.
};
using Shards = std::vector<const Shard*>;

/// How it is known which of the reference's elements a rank has, from the most certain down.
enum class Alignment : std::uint8_t {
  kDeclared,  ///< Equal shapes, or a placement that the program gives.
  kProved,    ///< Values that match in one way only: of this tensor, or of the samples or weights that it comes from.
  kGuessed    ///< A difference under a guess is neither a fault nor a pass.
};

struct TensorPair {
  TensorSum reference;
  std::optional<TensorSum> previous;  ///< The reference's value of the same tensor one step earlier.
  Phase phase = Phase::kInit;
  int iteration = 0;
  int step = 0;
  double order = 0;  ///< The position in execution, within the iteration and the phase.
  std::string name;
  std::string slot;
  int model = -1;
  const RankLog* log = nullptr;     ///< The reference's log.
  const CallEvent* call = nullptr;  ///< The call in that log, for an input or an output.
  Alignment alignment = Alignment::kDeclared;
  bool is_top_level = true;   ///< False for the output of an inner module.
  bool is_ambiguous = false;  ///< The values fit another split than that of the neighbouring tensors.
  bool per_batch = false;     ///< The tensor has no sample dimension, though the ranks' batches differ.
  bool unclipped = false;     ///< A gradient as it was before clipping.
  bool is_copy = false;       ///< An updated weight that no optimizer holds, such as an average or a master's copy.
  bool is_unused_in_reference = false;  ///< An updated weight that has a gradient only on the ranks.
  bool is_restarted = false;            ///< An updated weight whose step began from the ranks' value in both runs.
  std::vector<RecordedTensor> per_batch_values;  ///< If `per_batch`: one rank's value for each distinct set of samples.

  std::vector<Shard> shards;
  tensor::Distance total;  ///< The sum over the worst shard of each set of copies.
  /// The distance of the copies' sum or mean, if that is much nearer to the reference than the copies are.
  std::optional<tensor::Distance> summed;
  bool covered = false;  ///< The shards cover every element of the reference.

  /// Adds a rank's shard, merging it with an equal shard of another rank.
  void add(TensorSum value, int rank, Spans spans, bool unchanged = false);
  /// Sets the shards' distances, `total`, `summed` and `covered`. Returns false, and sets nothing, if only sketches
  /// are stored and they cannot be held against each other.
  [[nodiscard]] bool measure();
  /// The reference's terms and all shards'.
  [[nodiscard]] std::vector<RecordedTensor> terms() const;
  /// Whether all of those are stored whole. Asks for the others to be fetched.
  [[nodiscard]] bool want_whole() const;

  /// A weight from before any step. A model that is first called later may have been trained or copied.
  [[nodiscard]] bool is_initial_weight() const { return phase == Phase::kInit && iteration == 0; }
  /// For a pair in the phase `state` or `save`.
  [[nodiscard]] Role state_role() const { return reference.terms.front().event->role; }
  /// A key that one input or output has in every step.
  using Series = std::tuple<Phase, int, std::string, std::string, tensor::Shape>;
  [[nodiscard]] Series series() const { return {phase, model, name, slot, reference.shape}; }
  /// The name in reports. A model's own inputs and outputs go by its class.
  [[nodiscard]] std::string display_name() const { return name.empty() && call != nullptr ? call->type : name; }
  /// The shards, grouped by the elements that they hold.
  [[nodiscard]] std::vector<Shards> copies() const;
  /// `size` over the norm of the reference.
  [[nodiscard]] double relative(double size) const { return ratio_to(size, std::sqrt(total.expected2)); }
  /// The norm of `error` over that of the reference. Infinite if elements are not finite in one run only.
  [[nodiscard]] double relative_error(const tensor::Distance& error) const;
  /// The reference's distance from `previous`, over the elements of `shard`.
  [[nodiscard]] std::optional<tensor::Distance> reference_change(const Shard& shard) const;
  /// A copy of the reference with `parts` written over it. The first part wins, and parts of another dtype are skipped.
  /// The parts must be stored whole. Zeros stand for a reference that is not.
  [[nodiscard]] tensor::Tensor assemble(const Shards& parts) const;
  /// Whether all shards together then give the ranks' tensor, with no such zeros.
  [[nodiscard]] bool can_assemble() const;
};

/// "gradient", "output" and so on.
const char* noun_of(Phase phase);

/// The gradient that reached an output, or null. The recorder leaves out very large ones.
const TensorEvent* output_gradient(const RankLog& log, const TensorEvent& output);

/// The distance between the output gradients of `shard` on `rank` and of the reference, if both were kept.
std::optional<tensor::Distance> output_gradient_distance(const TensorPair& pair, const Shard& shard, int rank);

/// The sum or the mean of `copies`, whichever is nearer to `reference`. The result's weight tells which. Its error is
/// infinite if sketches cannot tell.
Shard reduce_copies(const Shards& copies, const StoredValues& reference);

/// The distance between two copies of one shard. Nothing if sketches cannot tell.
std::optional<tensor::Distance> distance_between_copies(const Shard& copy, const Shard& other);

/// The distance between two tensors, which is zero for equal hashes. Nothing if their sizes differ, or if their
/// sketches cannot tell, which the run of `actual` then notes.
std::optional<tensor::Distance> distance_between(const RecordedTensor& actual, const RecordedTensor& reference);

}  // namespace rankwise::check
