#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rankwise {

/// One pass of one microbatch through one stage of a pipeline.
struct Action {
  enum class Kind : std::uint8_t {
    kForward,
    kBackward,
    kBackwardInput,   ///< The part of a backward pass that the stage before is waiting for.
    kBackwardWeight,  ///< The rest, which may come much later.
  };

  Kind kind = Kind::kForward;
  int stage = 0;
  int microbatch = 0;  ///< The index among the microbatches that go through this pipeline.

  bool operator==(const Action&) const = default;
};

/// What each rank of a pipeline does, in order. No schedule changes a bit of the result.
class Schedule {
 public:
  /// Throws std::invalid_argument, naming the action, unless the lists can run to their end. Each stage lies on one
  /// rank, and makes each pass of each microbatch once, taking the microbatches in order.
  explicit Schedule(std::vector<std::vector<Action>> actions_by_rank);

  /// All forward passes, then all backward passes.
  static Schedule gpipe(int ranks, int microbatches);
  /// As fast as GPipe, but a rank keeps the activations of at most `ranks` microbatches.
  static Schedule one_f_one_b(int ranks, int microbatches);
  /// 1F1B with the stages assigned round-robin, which divides the idle time by `stages_per_rank`.
  static Schedule interleaved(int ranks, int microbatches, int stages_per_rank);
  /// ZB-H1 of Qi et al. (2023): 1F1B whose weight parts are delayed to fill two thirds of the idle time.
  static Schedule zero_bubble(int ranks, int microbatches);

  [[nodiscard]] int ranks() const { return static_cast<int>(actions_.size()); }
  [[nodiscard]] int stages() const { return static_cast<int>(rank_of_.size()); }
  [[nodiscard]] int microbatches() const { return microbatches_; }
  [[nodiscard]] int rank_of(int stage) const { return rank_of_.at(stage); }
  [[nodiscard]] const std::vector<Action>& actions(int rank) const { return actions_.at(rank); }

  // The next two count a forward pass, an input part and a weight part as equally long, and messages as instant.
  /// A line for each rank. "2F0" is the forward pass of microbatch 0 through stage 2; the other kinds are B, I and W.
  [[nodiscard]] std::string timeline() const;
  /// The share of the ranks' time that is spent waiting.
  [[nodiscard]] double idle_share() const;

 private:
  std::vector<std::vector<Action>> actions_;
  std::vector<int> rank_of_;
  int microbatches_ = 0;
};

}  // namespace rankwise
