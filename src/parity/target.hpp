#pragma once

#include <optional>
#include <string>
#include <vector>

#include "parity/spans.hpp"
#include "report/report.hpp"
#include "trace/reader.hpp"

namespace rankwise {

/// One recorded tensor. The run must outlive it.
struct Source {
  const Run* run = nullptr;
  const RankLog* log = nullptr;
  const TensorEvent* event = nullptr;

  [[nodiscard]] Tensor open() const { return run->open(*event); }
};

/// A recorded tensor, or a weighted sum of several. With no terms it is zero, as for a gradient that is None.
struct Composite {
  std::vector<Source> terms;
  Shape shape;
  double weight = 1;

  /// A partial DTensor brings the other ranks' terms with it. Nothing when one of them is missing.
  static std::optional<Composite> whole(const Source& source);
  static Composite of(const Source& source) { return {.terms = {source}, .shape = source.event->shape}; }

  [[nodiscard]] Tensor open() const;
  /// Equal for equal values.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] DType dtype() const { return terms.empty() ? DType::kF32 : terms.front().event->dtype; }
};

/// What some ranks hold of a target, bit for bit the same on each.
struct Piece {
  Composite value;
  std::vector<int> ranks;
  Spans spans;
  Distance distance;
};

/// One tensor of the reference, with all that corresponds to it in the actual run.
struct Target {
  Composite expected;
  std::optional<Composite> before;  ///< The reference's value of the same thing one step earlier.
  Phase phase = Phase::kInit;
  int round = 0;
  int step = 0;
  double order = 0;  ///< Of execution, within its round and phase.
  std::string name;
  std::string slot;
  int model = -1;
  const RankLog* log = nullptr;     ///< Of the reference.
  const CallEvent* call = nullptr;  ///< In that log, for an input or an output.
  bool certain = true;              ///< The alignment does not rest on the values being right.
  bool decisive = true;             ///< It may raise the alarm: it is no inner activation.
  bool guessed = false;             ///< Nothing confirmed which shard is which.

  std::vector<Piece> pieces;
  Distance total;                  ///< With the worst of each set of copies.
  std::optional<Distance> summed;  ///< When the copies differ and their sum or mean is much nearer than they are.
  bool covered = false;

  /// Folds it into an equal piece of another rank, if there is one.
  void add(Composite value, int rank, Spans spans);
  /// Sets the pieces' distances and all that follows from them.
  void measure();
  /// The pieces, grouped by the elements that they hold.
  [[nodiscard]] std::vector<std::vector<const Piece*>> copies() const;
};

/// The nearer to `expected` of the sum and the mean of `copies`. Its weight tells which.
Piece combine(const std::vector<const Piece*>& copies, const TensorView& expected);

/// The part of the error that is left once the best common factor is taken out, squared.
double unexplained_by_scale2(const Distance& distance);
double factor_of(const Distance& distance);

}  // namespace rankwise
