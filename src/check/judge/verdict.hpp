#pragma once

#include <variant>

#include "check/judge/auxiliary_loss.hpp"
#include "check/judge/state.hpp"
#include "check/judge/updates.hpp"

// Decides the verdict on a comparison, and for a mismatch which fault came first. check/explain says why.
namespace rankwise::check {

struct JudgeOptions {
  bool exact = false;        ///< Any differing bit is a mismatch.
  bool same_program = true;  ///< The runs should have the same modules and take the same steps.
  bool same_device = true;
  bool may_mix_samples = true;  ///< It has not been ruled out that joining batches changes the inputs made from them.
  bool guessed_layout = false;  ///< The reference was given the ranks' weights, by a layout that is a guess.
  bool ignores_unclipped = false;  ///< The program's clipping also rescales, so gradients before it may differ.
  std::string join_failure;        ///< Why the ranks' batches could not be joined, if they should have been.
  bool ignores_state = false;
  std::map<std::string, bool> is_buffer_read;  ///< As StateContext::is_read.
};

/// The fault is in the values of Judgement::origins.
struct WrongValues {};
/// The ranks' copies of the origin disagree, and the reference is no equal of the ranks.
struct UnequalCopies {};
struct MissedUpdate {
  std::vector<int> ranks;
};
using Fault = std::variant<WrongValues, UnequalCopies, WrongAuxiliaryLoss, MissedUpdate, SampleMismatch, SkippedStep,
                           OtherRate, std::vector<SavedGap>>;

/// Points into the comparison that was judged.
struct Judgement {
  report::Report report;                   ///< Has no findings or warnings until explain() adds them.
  const Comparison* comparison = nullptr;  ///< Null if no comparison has decided.
  Fault fault;                             ///< Meaningful only for a mismatch.
  std::vector<JudgedPair> origins;  ///< The tensors at which the fault began, if it is in tensors. All have one phase.
  std::optional<JudgedPair> harmless_error;  ///< In a pass: an output that is wrong and has had no effect.
  bool is_hidden_by_clipping = false;        ///< The gradients of the faulty step are right after clipping.
  bool begins_in_clipping = false;           ///< They are right before clipping, and wrong after it.
  bool has_unseen_clipping = false;          ///< Both runs must have clipped, and only one was seen to.
  std::string why_no_reference;  ///< If set, the reference is no equal of the ranks, and only the rules can judge them.
  /// Up to the fault, if there is one, some tensor is over its limit by so little that more noise may bring it under.
  bool has_near_miss = false;
  bool has_other_samples = false;          ///< That is so from the first inputs on, whatever the noise.
  std::set<std::string> untested_buffers;  ///< As in StateJudgement.
  std::optional<double> typical_sensitivity;

  [[nodiscard]] const TensorPair* first() const { return origins.empty() ? nullptr : origins.front().pair; }
};

Judgement judge(const Comparison& comparison, const Noise& noise, const JudgeOptions& options);

inline bool is_mismatch(const report::Report& report) { return report.verdict == Verdict::kMismatch; }
inline bool is_pass(const report::Report& report) { return report::exit_status(report.verdict) == 0; }

}  // namespace rankwise::check
