#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "check/judge/spans.hpp"
#include "check/trace/reader.hpp"
#include "report/report.hpp"

namespace rankwise::check {

/// One recorded tensor. The run must outlive it.
struct Source {
  const Run* run = nullptr;
  const RankLog* log = nullptr;
  const TensorEvent* event = nullptr;

  [[nodiscard]] tensor::Tensor open() const { return run->open(*event); }
};

/// A recorded tensor, or a weighted sum of several. With no terms it is zero, as for a gradient that is None.
struct Composite {
  std::vector<Source> terms;
  tensor::Shape shape;
  double weight = 1;

  /// A partial DTensor brings the other ranks' terms with it. Nothing when one of them is missing.
  static std::optional<Composite> whole(const Source& source);
  static Composite of(const Source& source) { return {.terms = {source}, .shape = source.event->shape}; }

  [[nodiscard]] tensor::Tensor open() const;
  /// Equal for equal values.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] tensor::DType dtype() const { return terms.empty() ? tensor::DType::kF32 : terms.front().event->dtype; }
};

/// What some ranks hold of a target, bit for bit the same on each.
struct Piece {
  Composite value;
  std::vector<int> ranks;
  Spans spans;
  tensor::Distance distance;
  bool unmoved = false;  ///< An updated weight with the bits that it had before the step.
};

/// What tells which elements of the reference's tensor a rank has, from the surest down.
enum class Alignment : std::uint8_t {
  kDeclared,  ///< Equal shapes, or a placement that the program gives.
  kProved,    ///< Values that match in one way only: of this tensor, or of the samples or weights that it comes from.
  kGuessed    ///< A difference under a guess is neither a fault nor a pass.
};

/// One tensor of the reference, with all that corresponds to it in the actual run.
struct Target {
  Composite expected;
  std::optional<Composite> before;  ///< The reference's value of the same thing one step earlier.
  report::Phase phase = report::Phase::kInit;
  int round = 0;
  int step = 0;
  double order = 0;  ///< Of execution, within its round and phase.
  std::string name;
  std::string slot;
  int model = -1;
  const RankLog* log = nullptr;     ///< Of the reference.
  const CallEvent* call = nullptr;  ///< In that log, for an input or an output.
  Alignment alignment = Alignment::kDeclared;
  bool decisive = true;       ///< It is no inner activation.
  bool contested = false;     ///< Its values fit another cut than the one that its neighbours have.
  bool per_batch = false;     ///< It has no dimension for the samples, though the batches differ.
  bool unclipped = false;     ///< A gradient as it was before clipping.
  bool is_copy = false;       ///< An updated weight that no optimizer holds, such as an average or a master's copy.
  std::vector<Source> parts;  ///< If `per_batch`: one rank's value for each different set of samples.

  std::vector<Piece> pieces;
  tensor::Distance total;  ///< With the worst of each set of copies.
  std::optional<tensor::Distance>
      summed;  ///< When the copies differ and their sum or mean is much nearer than they are.
  bool covered = false;

  /// Folds it into an equal piece of another rank, if there is one.
  void add(Composite value, int rank, Spans spans, bool unmoved = false);
  /// A weight from before any step. A model that is first called later may have been trained or copied.
  [[nodiscard]] bool is_start() const { return phase == report::Phase::kInit && round == 0; }
  /// What an input or an output has in common with the same one of other steps.
  using Series = std::tuple<report::Phase, int, std::string, std::string, tensor::Shape>;
  [[nodiscard]] Series series() const { return {phase, model, name, slot, expected.shape}; }
  /// Sets the pieces' distances and all that follows from them.
  void measure();
  /// The pieces, grouped by the elements that they hold.
  [[nodiscard]] std::vector<std::vector<const Piece*>> copies() const;
};

/// `size` over the norm of the target's reference.
double relative(double size, const Target& target);

/// The gradient that reached an output, or null. It is kept for a model's outputs and for scalars.
const TensorEvent* output_gradient(const RankLog& log, const TensorEvent& output);

/// How far that gradient of a piece on `rank` is from the reference's, if both were kept.
std::optional<tensor::Distance> output_gradient_distance(const Target& target, const Piece& piece, int rank);

/// The nearer to `expected` of the sum and the mean of `copies`. Its weight tells which.
Piece combine(const std::vector<const Piece*>& copies, const tensor::TensorView& expected);

/// The part of the error that is left once the best common factor is taken out, squared.
double unexplained_by_scale2(const tensor::Distance& distance);
double factor_of(const tensor::Distance& distance);

}  // namespace rankwise::check
