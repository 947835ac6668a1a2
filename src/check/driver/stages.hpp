#pragma once

#include "check/driver/runs.hpp"

// The stages of a check. Their order is listed at the ends of layout.cpp, prepare.cpp, neutralise.cpp and decide.cpp.
// Any stage that records a run may throw EarlyVerdict.
namespace rankwise::check {

/// Records both sides, as often as it takes to exercise the program and to remove the differences that are no fault.
/// If only the ranks can run the program, there is no reference, and the result says why.
std::optional<std::string> record_comparable_runs(CheckRuns& runs);

/// Judges comparable runs, and makes the further runs that can change the verdict or name its cause.
Judgement decide(CheckRuns& runs);

/// The state that the stages of decide() pass on.
struct Decision {
  Judgement judgement;
  std::vector<Run> compiled_reference;  ///< The reference before it was made eager, if it has yet to be judged.
  bool has_tried_unclipped = false;
  bool is_final = false;  ///< The verdict is settled, so the remaining stages are skipped.

  /// Makes `report` the final verdict, in place of the whole judgement.
  void settle(report::Report report) { *this = {.judgement = {.report = std::move(report)}, .is_final = true}; }
};

// layout.cpp
/// The whole check of `options.actual`, whatever `options.layouts` are.
report::Report check_layout(const CheckOptions& options, Runner& runner, SharedRuns* shared);

/// Whether a fault in the actual run's collectives came before the first wrong tensor, and so counts as its cause. A
/// race never does: a repeat that waits for every collective decides that.
bool is_caused_by_collectives(const CheckRuns& runs, const Judgement& judgement);

// decide.cpp

/// Makes one noise run for the sensitivity, and more as long as they can change the verdict. Judges again after each.
void measure_noise(CheckRuns& runs, Decision& decision);

// fetch.cpp
/// Records again, whole, the parameters and the state whose sketches cannot be aligned.
void align_sketches(CheckRuns& runs);
/// Records the ranks again unless their initial or updated weights are stored whole, for the reference to take. Returns
/// false, with a note on `purpose`, if they do not fit the disk.
bool record_ranks_whole(CheckRuns& runs, Phase phase, const char* purpose);
/// Makes later recordings store whole what alignment or the verdict has lacked. Returns whether there is any.
bool keep_undecided_whole(CheckRuns& runs, const Judgement& judgement);
/// Repeats both sides to fetch the first suspect whole, with what else the judgement lacked, and judges again.
void fetch_suspects(CheckRuns& runs, Decision& decision);

// buffer_tests.cpp

/// Tells buffers that differ and steer the training from those that are rightly each rank's own, by further runs.
void test_buffers(CheckRuns& runs, Decision& decision);

/// With no reference: warns of kept models, and of buffers that training reads, whose copies drift apart.
void warn_of_unequal_state(CheckRuns& runs, report::Report& report);

// training_loop.cpp

/// Adds the faults that one process may share, and the numbers that the ranks report wrongly.
void check_training_loop(CheckRuns& runs, report::Report& report);

// resume.cpp

/// Makes the unbroken run the reference, and the second start the actual run.
CheckOptions with_resumed_run(CheckOptions options);

/// The whole of a check with --resume.
report::Report check_resuming(CheckRuns& runs);

// neutralise.cpp

/// Removes the differences that are no fault, recording either side again as needed.
void neutralise(CheckRuns& runs);

/// In a check of more than `steps_without`, makes each step of the reference begin from the ranks' weights. Returns
/// whether it was recorded again.
bool restart_each_step(CheckRuns& runs, int steps_without);

// joined_reference.cpp

/// Gives the reference what is rightly the ranks' own. If it fails with that, it is recorded again without.
void replay_ranks_data(CheckRuns& runs);

// advice.cpp

/// Names the option or the setting that would help: for a judged program, and for one that ended before any model call.
void add_advice(const CheckRuns& runs, report::Report& report);
void advise_on_early_end(const CheckRuns& runs, report::Report& report);
/// For a finding whose cause is replaced or narrowed down, so that its advice no longer holds.
void remove_advice(report::Finding& finding);

// repeat.cpp

/// If noise runs gave no verdict or a suspiciously large noise, tests whether the reference differs from itself.
void check_reference_repeats(CheckRuns& runs, Decision& decision);

/// Repeats the actual run of a mismatch, to see whether its cause is a race, nondeterminism or the compiler.
void repeat_mismatch(CheckRuns& runs, Decision& decision);

// compiler_stage.cpp

/// For a mismatch that is gone when the ranks compile nothing: adds the stage of the compiler, and the region.
void name_compiler_stage(CheckRuns& runs, report::Finding& finding);

// zoom.cpp

/// Repeats both sides of a mismatch with their operators judged, and names a faulty kernel, or else the first operator
/// whose result differs.
void zoom_in(CheckRuns& runs, Judgement& judgement);

// stream_races.cpp

/// Recording waits for the device, and so hides races between its streams. If the program has side streams, this runs
/// it with some streams delayed and with no such waiting, and reports a result that changes.
std::optional<report::Report> find_stream_race(CheckRuns& runs);

// rules_stage.cpp

/// The next two throw EarlyVerdict for a fault that would spoil any comparison.
void require_initialised(CheckRuns& runs, const std::vector<Run>& recorded, Side side);
void require_shared_inputs(CheckRuns& runs);

/// The verdict of the rules alone. `reason` says why there is no reference.
report::Report judge_by_rules(CheckRuns& runs, const std::string& reason);

/// Lets the rules decide where the reference cannot, and see what neutralising has hidden.
void apply_rules(CheckRuns& runs, Decision& decision);

void add_data_warnings(const CheckRuns& runs, report::Report& report);

// reweighting.cpp

/// A mean of means is often accepted, and would hide every later fault. If it is the first finding, this runs the ranks
/// with their losses weighted rightly, and adds what then differs. It replaces the actual run, so it must come last.
void look_past_weighting(CheckRuns& runs, const Judgement& judgement, report::Report& report);

// hidden_scale.cpp

/// Whether the first wrong gradient's step is right when nothing is clipped. It is if the ranks fold their division by
/// the world size into the clipping factor.
bool agree_without_clipping(CheckRuns& runs, const Judgement& judgement);

/// Looks for a wrong factor behind clipping that the recorder cannot see: in the backward pass, a compiled kernel or
/// NumPy. If a run that passes shows a sign of it, both sides take one step with a loss so small that nothing is
/// clipped.
void check_hidden_scale(CheckRuns& runs, Decision& decision);

}  // namespace rankwise::check
