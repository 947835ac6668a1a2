#pragma once

#include "check/replay/joined_tensor.hpp"

// Runs inside the reference, and answers its questions from the ranks' trace: which rank had which samples of a pass,
// and what the ranks drew where the reference draws.
namespace rankwise::check {

struct ReplayedDraw {
  std::optional<tensor::Tensor> values;  ///< Nothing if the reference keeps its own.
  bool is_proved = false;                ///< Each number is known to be with the sample that had it on its rank.
  std::vector<std::string> facts;        ///< For the reference to note, with the site as their detail.
};

/// Not thread-safe.
class Replay {
 public:
  /// `file` holds the result of plan_replay(), with the key kReplayedDraws.
  explicit Replay(const std::filesystem::path& file);

  /// Finds the ranks' passes that had the samples of `inputs`, by slot.
  void begin_pass(const CallEvent& root, const std::map<std::string, tensor::TensorView>& inputs);

  /// The rows that the ranks normalised together in `module` in this pass, each set with whether it was the first
  /// rank's. Empty if they are not known, or if the ranks share their statistics.
  [[nodiscard]] std::vector<std::pair<IndexMap, bool>> normalisation_groups(const std::string& module,
                                                                            std::int64_t rows) const;

  /// The ranks' draws in place of the reference's `own`, between model calls and inside one. The result has another
  /// shape only if `may_grow`.
  ReplayedDraw draw(const std::string& site, const tensor::TensorView& own, bool may_grow, int rank);
  ReplayedDraw draw_in_pass(const std::string& site, const tensor::TensorView& own);

 private:
  using Draws = std::vector<const TensorEvent*>;
  struct RankPass {
    const RankLog* log = nullptr;
    const CallEvent* root = nullptr;
    int data_group = 0;
    std::vector<const TensorEvent*> inputs;
    std::map<std::string, Draws> draws;
    std::vector<std::string> normalising;
    bool is_taken = false;
  };
  struct Source {
    const RankPass* pass = nullptr;
    IndexMap samples;
  };

  [[nodiscard]] std::optional<std::pair<SampleLocation, std::int64_t>> locate(
      const RankPass& pass, const std::map<std::string, tensor::TensorView>& inputs) const;
  /// The rows of these samples, in a dimension where every sample has `each` rows.
  [[nodiscard]] IndexMap rows_of(const IndexMap& samples, std::int64_t each) const;
  [[nodiscard]] std::vector<tensor::Tensor> parts_at(const std::string& site, std::int64_t occurrence, int rank,
                                                     bool with_repeats) const;

  std::vector<Run> runs_;
  std::vector<RankPass> passes_;                       ///< By turn on their rank, then by rank.
  std::map<std::string, std::vector<Draws>> streams_;  ///< By site: what each data group drew between model calls.
  std::map<std::string, std::pair<int, int>> turns_;   ///< By site: the reference's turns, and the draws in a pass.
  std::vector<int> reference_groups_;
  bool grows_ = false;
  size_t growing_dim_ = 0;
  bool has_views_first_ = false;
  bool is_first_rank_only_ = false;
  bool needs_sources_ = false;

  std::map<std::string, std::int64_t> occurrences_;
  // Of the current pass.
  std::map<std::string, size_t> occurrences_in_pass_;
  std::vector<Source> sources_;
  std::int64_t samples_ = 0;
  bool is_left_padded_ = false;
  bool is_padded_ = false;
  bool is_in_rank_order_ = true;
};

}  // namespace rankwise::check
